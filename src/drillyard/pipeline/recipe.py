"""A recipe: TOML, with overrides, to typed settings and back."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

import tomli_w
from pydantic import Field, ValidationError, field_validator, model_validator

from drillyard.core.errors import InputError, suggest
from drillyard.core.overrides import merge
from drillyard.core.settings import Settings, explain
from drillyard.core.textfile import read_text, user_path
from drillyard.engine.model.settings import ComputeSettings, LoraSettings
from drillyard.engine.samplers.vllm.settings import VllmSettings
from drillyard.evaluation.audit.findings import Check
from drillyard.evaluation.settings import EvalSettings
from drillyard.interop.sources import BUILT_IN, Source, class_of
from drillyard.interop.trl.inputs import TrlInputs
from drillyard.interop.trl.rewards import TrainerState
from drillyard.pipeline.digests import changed, code_digest, text_digest, weights_digest
from drillyard.rollout.scripted import SCRIPTED
from drillyard.runs.checkpoints import CheckpointSettings
from drillyard.runs.folder import RunFolder
from drillyard.training.settings import SELF, GrpoSettings, WarmupSettings

# Keys that change how a run is computed or stored, not what it is. A resumed run may change them.
_FREE_KEYS = (
    "check",
    "checkpoint.",
    "compute.device",
    "compute.fsdp",
    "compute.gradient_checkpointing",
    "compute.head_chunk",
    "compute.path",
    "compute.token_budget",
    "concurrency",
    "digests.",
    "report_to",
    "vllm.",
    "waive",
)

# By key, the defaults of runs that were stored before it existed.
_FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "grpo.grammar": {"grpo.steps": 10, "grpo.grammar": False},
    "response_template": {"response_template": False},
    "lora.decoder_only": {"lora.decoder_only": False},
}


class Phase(GrpoSettings):
    """A GRPO stage. Keys it leaves out come from `[grpo]`."""

    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,39}$", description="Default: `phase-1`, `phase-2`, ...")
    env_args: dict[str, Any] = Field({}, description="Laid over the recipe's, for this phase's training tasks.")
    train_dataset: Any = Field(None, description="This phase's rows. Any that repeat a held-out row are left out.")


class Recipe(Settings):
    model: str = Field(min_length=1, description="A name on the Hugging Face Hub, or a model, adapter or run folder.")
    env: Any = Field(
        None, description="A built-in's name, `file.py:Name`, `package.module:Name` or a URL. In Python, also a class."
    )
    seed: int = Field(0, description="Fixes the tasks, the samples and the adapter's first weights.")
    env_args: dict[str, Any] = Field({}, description="Keyword arguments of the environment.")
    train_dataset: Any = Field(
        None, description="A JSONL, JSON, CSV or Parquet file, or a Hub name. In Python, also rows. Can replace `env`."
    )
    eval_dataset: Any = Field(None, description="Held-out rows. Default: a tenth of `train_dataset`.")
    reward_funcs: tuple[Any, ...] = Field((), description="`file.py:name` or `module:name`. In Python, also functions.")
    reward_weights: tuple[float, ...] | None = Field(None, description="One for each of `reward_funcs`. Default: 1.")
    digests: dict[str, str] = Field({}, description="Written by a run, to notice changed code, data or weights.")
    chat_template: str | None = Field(None, description="A Jinja file that replaces the model's chat template.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Template arguments, such as `enable_thinking`.")
    tool_format: Literal["auto", "compact"] = Field("auto", description="`compact` forces the short fallback syntax.")
    response_template: bool = Field(True, description="With no grammar, the tokenizer may read a syntax new to us.")
    concurrency: int = Field(64, ge=1, description="Episodes in play at once.")
    check: bool = Field(True, description="Audit the environment first, and refuse a broken one.")
    waive: tuple[Check, ...] = Field((), description="The names of checks that may fail, such as `repeatable`.")
    solved_at: float | None = Field(None, description="An episode counts as solved if its reward is at least this.")
    report_to: str | tuple[str, ...] = Field((), description="Trackers: `trackio`, `tensorboard`, `wandb`.")
    lora: LoraSettings = LoraSettings()
    compute: ComputeSettings = ComputeSettings()
    vllm: VllmSettings = VllmSettings()
    warmup: WarmupSettings = WarmupSettings()
    grpo: GrpoSettings = GrpoSettings()
    phases: tuple[Phase, ...] = ()
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()

    @model_validator(mode="before")
    @classmethod
    def _inherit(cls, values: Any) -> Any:
        grpo, phases = values.get("grpo", {}), values.get("phases")
        if isinstance(grpo, dict) and isinstance(phases, list | tuple) and all(isinstance(p, dict) for p in phases):
            if values.get("train_dataset") is None and phases:
                values = values | {"train_dataset": phases[0].get("train_dataset")}
            return values | {"phases": [{"name": f"phase-{n}"} | grpo | p for n, p in enumerate(phases, 1)]}
        return values

    @field_validator("reward_funcs", "waive", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return () if value is None else value if isinstance(value, list | tuple) else (value,)

    @model_validator(mode="after")
    def _consistent(self) -> "Recipe":
        if not isinstance(self.env, str | type | None):
            raise ValueError(f"env must be a name or a class (got {self.env!r:.60})")
        if self.env is None and (self.train_dataset is None or not self.reward_funcs):
            raise ValueError("env is required, or else both train_dataset and reward_funcs")
        if self.eval_dataset is not None and self.train_dataset is None:
            raise ValueError("eval_dataset needs a train_dataset")
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward_funcs):
            raise ValueError(f"reward_weights needs one weight for each of the {len(self.reward_funcs)} reward_funcs")
        names = ["baseline", "warmup", *(phase.name.lower() for phase in self.phases)]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"phases: the name {repeated!r} is taken by another stage")
        return self

    def grpo_phases(self) -> list[Phase]:
        phases = self.phases or [Phase(name="grpo", **self.grpo.model_dump())]
        return [phase for phase in phases if phase.steps]

    def source(self) -> Source:
        return Source(self.env, self.env_args, self._trl(), self.solved_at)

    def phase_source(self, phase: Phase, evaluated: Source) -> Source:
        """`evaluated` is the recipe's own source."""
        trl = self._trl()
        if phase.train_dataset is not None and phase.train_dataset is not self.train_dataset:
            held_out = evaluated.tasks("eval") if self.eval.episodes else ()
            trl = replace(trl, train_dataset=phase.train_dataset, evaluated_on=held_out)
        elif not phase.env_args:
            return evaluated
        return Source(self.env, merge(self.env_args, phase.env_args, arguments=True), trl, self.solved_at)

    def to_toml(self) -> str:
        values = self.model_dump(exclude={"train_dataset", "eval_dataset", "reward_funcs", "phases"})
        phases = [p.model_dump(exclude={"train_dataset"}) | self._rows_of(p).names() for p in self.phases]
        return tomli_w.dumps(_storable(values | {"phases": phases} | self._trl().names()))

    def with_digests(self) -> "Recipe":
        """Those of the code, data and weights as they are now."""
        trl = self._trl()
        found = trl.digests() | {
            "env": code_digest(class_of(self.env)),
            "reward_funcs' files": code_digest(*trl.functions()),
            "warmup.data": text_digest(self.warmup.data),
            "model": weights_digest(self.model),
        }
        for number, phase in enumerate(self.phases):
            found |= {f"phases.{number}.{key}": value for key, value in self._rows_of(phase).digests().items()}
        if self.env in BUILT_IN:  # Another environment may write to the files that it is given.
            found |= {f"env_args.{key}": text_digest(value) for key, value in self.env_args.items()}
        return self.model_copy(update={"digests": {key: value for key, value in found.items() if value}})

    def changes_from(self, earlier: "Recipe") -> list[str]:
        """Each difference that would make this another run."""
        old, new = (dict(_flatten(tomllib.loads(recipe.to_toml()))) for recipe in (earlier, self))
        keys = [key for key in old | new if old.get(key) != new.get(key) and not key.startswith(_FREE_KEYS)]
        edited = [key for key in changed(earlier.digests, self.with_digests().digests) if key not in keys]
        settings = [f"{key}: {old.get(key)!r} -> {new.get(key)!r}" for key in keys]
        return settings + [f"the content of {key}{f' ({new[key]})' if key in new else ''} changed" for key in edited]

    def _rows_of(self, phase: Phase) -> TrlInputs:
        return TrlInputs(train_dataset=phase.train_dataset)

    def _trl(self) -> TrlInputs:
        return TrlInputs(
            train_dataset=self.train_dataset,
            eval_dataset=self.eval_dataset,
            reward_funcs=self.reward_funcs,
            reward_weights=self.reward_weights,
            seed=self.seed,
            holds_out=bool(self.eval.episodes),
            state=TrainerState(max_steps=sum(phase.steps for phase in self.grpo_phases())),
        )


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in Path(str(files("drillyard.pipeline") / "recipes")).glob("*.toml")}


def stored_recipe(run: RunFolder, overrides: Mapping[str, Any] = {}) -> Recipe:
    return load_recipe(run.recipe_file, overrides, run)


def load_recipe(
    source: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any] = {}, run: RunFolder | None = None
) -> Recipe:
    """`source` is a built-in's name, a TOML file or its content. An override's key may be dotted, `grpo.steps`.

    Keys that neither gives have the defaults with which `run` began.
    """
    if isinstance(source, Mapping):
        values, label = merge({}, source), "Recipe"
    else:
        values, label = _read(os.fspath(source)), f"Recipe {os.fspath(source)}"
    if run and run.exists():
        for key in _FORMER_DEFAULTS.keys() - dict(_flatten(_read(str(run.recipe_file)))):
            values = merge(merge({}, _FORMER_DEFAULTS[key]), values)
    values = merge(values, overrides)
    _anchor_paths(values, Path.cwd())
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{label}: {explain(error)}") from None


def _read(name: str) -> dict[str, Any]:
    known = built_in_recipes()
    path = known.get(name) or user_path(name)
    if not path.is_file():
        raise InputError(f"No recipe {name!r}: it is neither a file nor a built-in. {suggest(name, known)}")
    try:
        values = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        deep = isinstance(error, RecursionError)
        raise InputError(f"Recipe {name} is not valid TOML: {'it is nested too deeply' if deep else error}") from None
    _anchor_paths(values, path.parent)
    return values


def _anchor_paths(values: dict[str, Any], folder: Path) -> None:
    """Make absolute the paths that exist under `folder`, so that the stored recipe works from anywhere."""

    def anchored(name: Any) -> Any:
        with suppress(TypeError, ValueError, OSError):  # Not a path at all, which validation will say.
            if name and (path := folder / user_path(name)).exists():
                return str(path.resolve())
        return name

    def anchored_code(name: Any) -> Any:
        if isinstance(name, list | tuple):
            return [anchored_code(item) for item in name]
        file, _, attribute = name.rpartition(":") if isinstance(name, str) else ("", "", "")
        return f"{anchored(file)}:{attribute}" if file.endswith(".py") else name

    paths = [(values, key) for key in ("model", "chat_template", "train_dataset", "eval_dataset")]
    paths += [(phase, "train_dataset") for phase in phases] if isinstance(phases := values.get("phases"), list) else []
    warmup = values.get("warmup")
    if isinstance(warmup, dict) and warmup.get("teacher") not in (*SCRIPTED, SELF):
        paths.append((warmup, "teacher"))
    for table, key in (*paths, (warmup, "data")):
        if isinstance(table, dict) and key in table:
            table[key] = anchored(table[key])
    values.update({key: anchored_code(values[key]) for key in ("env", "reward_funcs") if key in values})


def _storable(value: Any) -> Any:
    """TOML has no None, and no Python objects: those are stored by name."""
    if isinstance(value, Mapping):
        return {str(key): _storable(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    if isinstance(value, str | int | float | os.PathLike):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"


def _flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(item, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), value
