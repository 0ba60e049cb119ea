"""A recipe as typed settings, and what makes two recipes the same run."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from inspect import isfunction
from math import ceil
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import Field, field_validator, model_validator

from drillyard.core.overrides import merge
from drillyard.core.settings import NAME, Settings
from drillyard.engine.model.settings import ComputeSettings, LoraSettings
from drillyard.engine.samplers.vllm.settings import VllmSettings
from drillyard.envs.layouts import entries
from drillyard.evaluation.audit.findings import Check
from drillyard.evaluation.settings import EvalSettings
from drillyard.interop.judges import JudgeSettings, UserSettings
from drillyard.interop.mixture import Mixture
from drillyard.interop.sources import BUILT_IN, Source, class_of
from drillyard.interop.trl.inputs import TrlInputs, names_model, rows_digest, stored_name
from drillyard.interop.trl.rewards import TrainerState
from drillyard.pipeline.digests import changed, code_digests, text_digest, weights_digest
from drillyard.runs.checkpoints import CheckpointSettings
from drillyard.training.settings import DpoSettings, GrpoSettings, WarmupSettings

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
    "eval.also",
    "eval.by",
    "grpo.stop_early",
    "publish_env_args",
    "report_to",
    "vllm.",
    "waive",
    "warmup.stop_early",
)

_ENV_KEYS = ("env", "env_args", "train_dataset", "eval_dataset", "reward_funcs", "reward_weights", "solved_at")
ROW_KEYS = ("train_dataset", "data", "eval_data")

_NAME = Field(pattern=NAME, description="Default: `phase-1`, `phase-2`, ...")


def _one_or_many(value: Any) -> Any:
    return () if value is None else value if isinstance(value, list | tuple) else (value,)


class Phase(GrpoSettings):
    """A GRPO stage. Keys it leaves out come from `[grpo]`."""

    name: str = _NAME
    kind: Literal["grpo"] = Field("grpo", description="With `dpo`, the phase takes the keys of `[dpo]` instead.")
    env_args: dict[str, Any] = Field({}, description="Laid over the recipe's, for this phase's training tasks.")
    train_dataset: Any = Field(None, description="This phase's rows. Any that repeat a held-out row are left out.")


class DpoPhase(DpoSettings):
    """A DPO stage. Keys it leaves out come from `[dpo]`."""

    name: str = _NAME
    kind: Literal["dpo"] = "dpo"
    env_args: dict[str, Any] = Field({})


class EnvTable(Settings):
    """One of several environments. Its other keys mean what they do at the top of a recipe."""

    name: str = Field(pattern=NAME, description="Default: the end of `env`.")
    weight: float = Field(1.0, ge=0, description="Its share of the training tasks. With 0 it is only evaluated.")
    env: Any = None
    env_args: dict[str, Any] = Field({})
    train_dataset: Any = None
    eval_dataset: Any = None
    reward_funcs: tuple[Any, ...] = ()
    reward_weights: tuple[float, ...] | None = None
    solved_at: float | None = None

    _listed = field_validator("reward_funcs", mode="before")(_one_or_many)

    @model_validator(mode="before")
    @classmethod
    def _named(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        named = values.get("env") or "data"
        return {"name": re.split(r"[^\w-]", getattr(named, "__name__", str(named)).rstrip("/"))[-1]} | values


class Recipe(Settings):
    model: str = Field(min_length=1, description="A name on the Hugging Face Hub, or a model, adapter or run folder.")
    env: Any = Field(
        None,
        description="A built-in's name, `file.py:Name`, `module:Name` or a URL. In Python, also the object.",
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
    tool_format: Literal["auto", "auto-compact", "compact", "hermes"] = Field(
        "auto",
        description="How tool calls are written. `auto` is the model's own syntax, or else `hermes`; "
        "`auto-compact` is its own, or else `compact`.",
    )
    response_template: bool = Field(True, description="With no grammar, the tokenizer may read a syntax new to us.")
    concurrency: int = Field(64, ge=1, description="Episodes in play at once.")
    check: bool = Field(True, description="Audit the environment first, and refuse a broken one.")
    waive: tuple[Check, ...] = Field((), description="The names of checks that may fail, such as `repeatable`.")
    solved_at: float | None = Field(None, description="An episode counts as solved if its reward is at least this.")
    report_to: str | tuple[str, ...] = Field((), description="Trackers: `trackio`, `tensorboard`, `wandb`.")
    publish_env_args: tuple[str, ...] = Field(
        (), description="The `env_args` whose text may be shown in the report, the model card and trackers."
    )
    lora: LoraSettings = LoraSettings()
    compute: ComputeSettings = ComputeSettings()
    vllm: VllmSettings = VllmSettings()
    warmup: WarmupSettings = WarmupSettings()
    grpo: GrpoSettings = GrpoSettings()
    dpo: DpoSettings = DpoSettings()
    phases: tuple[Annotated[Phase | DpoPhase, Field(discriminator="kind")], ...] = ()
    envs: tuple[EnvTable, ...] = ()
    judges: tuple[JudgeSettings, ...] = ()
    user: UserSettings | None = None
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()

    @model_validator(mode="before")
    @classmethod
    def _inherit(cls, values: Any) -> Any:
        tables, phases = {kind: values.get(kind, {}) for kind in ("grpo", "dpo")}, values.get("phases")
        if isinstance(phases, list | tuple) and all(isinstance(p, dict) for p in (*phases, *tables.values())):
            if values.get("train_dataset") is None and phases:
                values = values | {"train_dataset": phases[0].get("train_dataset")}
            named = [{"name": f"phase-{number}", "kind": "grpo"} | phase for number, phase in enumerate(phases, 1)]
            return values | {"phases": [tables.get(str(phase["kind"]), {}) | phase for phase in named]}
        return values

    @field_validator("warmup")
    @classmethod
    def _one_pass(cls, warmup: WarmupSettings) -> WarmupSettings:
        """With data and no number of steps, as many as see each conversation once."""
        if not warmup.data or "steps" in warmup.model_fields_set:
            return warmup
        rows = sum(1 for _ in entries("warmup.data", Path(warmup.data), "train"))
        return warmup.model_copy(update={"steps": max(1, ceil(rows / warmup.episodes_per_step))})

    _listed = field_validator("reward_funcs", "waive", "publish_env_args", mode="before")(_one_or_many)

    @model_validator(mode="after")
    def _consistent(self) -> "Recipe":
        if not (isinstance(self.env, str | type | None) or isfunction(self.env)):
            raise ValueError(f"env must be a name or a class, or an agent's function (got {self.env!r:.60})")
        phases = self.training_phases()
        has_data = [isinstance(phase, DpoPhase) and phase.data is not None for phase in phases]
        offline = all(has_data) and bool(phases or (self.warmup.data and self.warmup.steps))
        if self.envs:
            self._check_envs()
        elif self.env is None and not self._has_graded_rows() and (self.plays or not offline):
            raise ValueError(
                "env is required, or else both train_dataset and reward_funcs, or dpo.data with dpo.steps, "
                "or warmup.data"
            )
        if self.dpo.data is not None and not any(isinstance(phase, DpoPhase) for phase in phases):
            raise ValueError("dpo.data has no use unless dpo.steps is above 0")
        if not self.plays and self.warmup.steps and not self.warmup.data:
            raise ValueError("with no env, a warm-up needs warmup.data")
        if self.eval_dataset is not None and self.train_dataset is None:
            raise ValueError("eval_dataset needs a train_dataset")
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward_funcs):
            raise ValueError(f"reward_weights needs one weight for each of the {len(self.reward_funcs)} reward_funcs")
        if self.vllm.lag and not all(phase.vllm_importance_sampling_correction for phase in self.grpo_phases()):
            raise ValueError("vllm.lag needs grpo.vllm_importance_sampling_correction, which corrects for it")
        names = ["baseline", "warmup", *(phase.name.lower() for phase in self.phases)]
        names += [phase.name for phase in phases if not any(phase is own for own in self.phases)]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"phases: the name {repeated!r} is taken by another stage")
        return self

    def has_reward_model(self) -> bool:
        return any(map(names_model, self.reward_funcs))

    def _has_graded_rows(self) -> bool:
        return self.train_dataset is not None and bool(self.reward_funcs or self.judges)

    def _check_envs(self) -> None:
        for table in (self, *self.phases):
            if own := [key for key in _ENV_KEYS if getattr(table, key, None) not in (None, {}, ())]:
                raise ValueError(f"with [[envs]], {own[0]} belongs in each of them")
        if len({table.name for table in self.envs}) < len(self.envs):
            raise ValueError("envs: two have the same name. Give each a `name` of its own")
        if not any(table.weight for table in self.envs):
            raise ValueError("envs: at least one needs a weight above 0")
        for name, member in self.members().items():
            try:
                member._consistent()  # type: ignore[operator]
            except ValueError as error:
                raise ValueError(f"envs: {name}: {error}") from None

    def members(self) -> "dict[str, Recipe]":
        """For each of `envs`, the recipe that has it alone."""
        return {t.name: self.model_copy(update={k: getattr(t, k) for k in _ENV_KEYS} | {"envs": ()}) for t in self.envs}

    @property
    def plays(self) -> bool:
        """Whether there is anything to play. If not, the run learns from conversations or pairs alone."""
        return self.env is not None or self.train_dataset is not None or bool(self.reward_funcs or self.envs)

    def training_phases(self) -> list[Phase | DpoPhase]:
        """Those after the warm-up. `[dpo]` comes first, unless it holds the defaults of phases."""
        dpo = [] if any(phase.kind == "dpo" for phase in self.phases) else [DpoPhase(name="dpo", **dict(self.dpo))]
        grpo = [Phase(name="grpo", **dict(self.grpo))] if self.plays else []
        return [phase for phase in (*dpo, *(self.phases or grpo)) if phase.steps]

    def grpo_phases(self) -> list[Phase]:
        return [phase for phase in self.training_phases() if isinstance(phase, Phase)]

    def source(self) -> Source:
        if self.envs:
            members = {name: member.source() for name, member in self.members().items()}
            return Mixture(members, {table.name: table.weight for table in self.envs})
        return Source(self.env, self.env_args, self._trl(), self.solved_at, bool(self.judges))

    def phase_source(self, phase: Phase | DpoPhase, evaluated: Source) -> Source:
        """`evaluated` is the recipe's own source."""
        trl = self._trl()
        if (
            isinstance(phase, Phase)
            and phase.train_dataset is not None
            and phase.train_dataset is not self.train_dataset
        ):
            held_out = evaluated.tasks("eval") if self.eval.episodes else ()
            trl = replace(trl, train_dataset=phase.train_dataset, evaluated_on=held_out)
        elif not phase.env_args:
            return evaluated
        arguments = merge(self.env_args, phase.env_args, arguments=True)
        return Source(self.env, arguments, trl, self.solved_at, bool(self.judges))

    def to_toml(self) -> str:
        values = self.model_dump(exclude={"train_dataset", "eval_dataset", "reward_funcs", "phases", "dpo", "envs"})
        members = self.members()
        values["envs"] = [dict(table) | members[table.name]._trl().names() for table in self.envs]
        stages = {"dpo": _with_names(self.dpo), "phases": [_with_names(phase) for phase in self.phases]}
        return tomli_w.dumps(_storable(values | stages | self._trl().names()))

    def with_digests(self) -> "Recipe":
        """Those of the code, data and weights as they are now."""
        trl = self._trl()
        found = trl.digests() | {
            **code_digests(class_of(self.env), *trl.functions()),
            "warmup.data": (data := self.warmup.data) and (text_digest(data) or rows_digest("warmup.data", data)),
            "model": weights_digest(self.model),
        }
        for prefix, table in {"dpo": self.dpo, **{f"phases.{n}": p for n, p in enumerate(self.phases)}}.items():
            found |= {
                f"{prefix}.{key}": rows_digest(key, rows) for key, rows in table if key in ROW_KEYS and rows is not None
            }
        helpers = [*(table.model for table in (*self.judges, self.user) if table), *self.reward_funcs]
        found |= {f"the model {name}": weights_digest(name) for name in helpers if isinstance(name, str)}
        for name, member in self.members().items():
            found |= {
                f"{name}'s {key}": value for key, value in member.with_digests().digests.items() if key != "model"
            }
        if self.env in BUILT_IN:  # Another may write to the files that it is given: see `provenance`.
            found |= {f"env_args.{key}": text_digest(value) for key, value in self.env_args.items()}
        return self.model_copy(update={"digests": {key: value for key, value in found.items() if value}})

    def settings(self) -> dict[str, Any]:
        """By dotted key."""
        return dict(flatten(tomllib.loads(self.to_toml())))

    def extends(self, earlier: "Recipe") -> bool:
        """Whether its stages are `earlier`'s, with more steps in the last or more stages after it."""
        stages = ([table for table in (r.warmup, *r.training_phases()) if table.steps] for r in (earlier, self))
        old, new = ([_with_names(table) | {"stop_early": False} for table in own] for own in stages)
        if not old or len(new) < len(old) or new == old:
            return False
        last = new[len(old) - 1]
        return last["steps"] >= old[-1]["steps"] and [*new[: len(old) - 1], last | {"steps": old[-1]["steps"]}] == old

    def changed_settings(self, earlier: "Recipe", *, finished: bool = False) -> dict[str, str]:
        """By key, each setting that would make this another run. One that is `finished` may be extended."""
        old, new, free = earlier.settings(), self.settings(), tuple[str, ...](_FREE_KEYS)
        if finished and self.extends(earlier):
            free += ("warmup.steps", "grpo.steps", "dpo.", "phases.")
        keys = (key for key in old | new if old.get(key) != new.get(key) and not key.startswith(free))
        return {key: f"{key}: {old.get(key)!r} -> {new.get(key)!r}" for key in keys}

    def changes_from(self, earlier: "Recipe", *, finished: bool = False) -> list[str]:
        """`changed_settings`, and each change to the code, data or weights that they name."""
        settings, new = self.changed_settings(earlier, finished=finished), self.settings()
        edited = [key for key in changed(earlier.digests, self.with_digests().digests) if key not in settings]
        contents = (f"the content of {key}{f' ({new[key]})' if key in new else ''} changed" for key in edited)
        return [*settings.values(), *contents]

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


def _with_names(table: Settings) -> dict[str, Any]:
    return {key: stored_name(value) if key in ROW_KEYS and value is not None else value for key, value in table}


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


def flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten(item, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), value
