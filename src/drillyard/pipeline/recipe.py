"""A recipe as typed settings: what it may hold, and the environments and stages that it names."""

import os
from collections.abc import Mapping
from dataclasses import replace
from inspect import isfunction
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import Field, field_validator, model_validator

from drillyard.core.overrides import merge
from drillyard.core.settings import Settings
from drillyard.engine.model.settings import ComputeSettings, LoraSettings
from drillyard.engine.samplers.vllm.settings import VllmSettings
from drillyard.evaluation.audit.findings import Check
from drillyard.evaluation.settings import EvalSettings
from drillyard.interop.judges import JudgeSettings, UserSettings
from drillyard.interop.mixture import Mixture
from drillyard.interop.sources import Source
from drillyard.interop.trl.inputs import TrlInputs, names_model
from drillyard.interop.trl.rewards import TrainerState
from drillyard.pipeline.tables import (
    ENV_KEYS,
    AnyPhase,
    DistillPhase,
    DpoPhase,
    EnvTable,
    Phase,
    one_or_many,
    with_rows_named,
)
from drillyard.runs.checkpoints import CheckpointSettings
from drillyard.training.settings import DistillSettings, DpoSettings, GrpoSettings, OptimizerSettings, WarmupSettings


class Recipe(Settings):
    model: str = Field(min_length=1, description="A name on the Hugging Face Hub, or a model, adapter or run folder.")
    env: Any = Field(
        None,
        description="A built-in's name, `file.py:Name`, `module:Name`, a URL, `mcp` or `verifiers:NAME`. "
        "In Python, also the object.",
    )
    seed: int = Field(0, description="Fixes the tasks, the samples and the adapter's first weights.")
    env_args: dict[str, Any] = Field({}, description="Keyword arguments of the environment.")
    train_dataset: Any = Field(
        None, description="A JSONL, JSON, CSV or Parquet file, or a Hub name. In Python, also rows. Can replace `env`."
    )
    eval_dataset: Any = Field(None, description="Held-out rows. Default: a tenth of `train_dataset`.")
    reward_funcs: tuple[Any, ...] = Field((), description="`file.py:name` or `module:name`. In Python, also functions.")
    reward_weights: tuple[float, ...] | None = Field(None, description="One for each of `reward_funcs`. Default: 1.")
    chat_template: str | None = Field(None, description="A Jinja file that replaces the model's chat template.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Template arguments, such as `enable_thinking`.")
    tool_format: Literal["auto", "auto-compact", "compact", "hermes", "native"] = Field(
        "auto",
        description="The syntax in which the model writes tool calls.",
    )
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
    distill: DistillSettings = DistillSettings()
    grpo: GrpoSettings = GrpoSettings()
    dpo: DpoSettings = DpoSettings()
    phases: tuple[Annotated[AnyPhase, Field(discriminator="kind")], ...] = ()
    envs: tuple[EnvTable, ...] = ()
    judges: tuple[JudgeSettings, ...] = ()
    user: UserSettings | None = None
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()

    @model_validator(mode="before")
    @classmethod
    def _inherit(cls, values: Any) -> Any:
        tables, phases = {kind: values.get(kind, {}) for kind in ("grpo", "distill", "dpo")}, values.get("phases")
        if isinstance(phases, list | tuple) and all(isinstance(p, dict) for p in (*phases, *tables.values())):
            if values.get("train_dataset") is None and phases:
                values = values | {"train_dataset": phases[0].get("train_dataset")}
            named = [{"name": f"phase-{number}", "kind": "grpo"} | phase for number, phase in enumerate(phases, 1)]
            return values | {"phases": [tables.get(str(phase["kind"]), {}) | phase for phase in named]}
        return values

    _listed = field_validator("reward_funcs", "waive", "publish_env_args", mode="before")(one_or_many)

    @model_validator(mode="after")
    def _consistent(self) -> "Recipe":
        if not (isinstance(self.env, str | type | None) or isfunction(self.env)):
            raise ValueError(f"env must be a name or a class, or an agent's function (got {self.env!r:.60})")
        phases = self.training_phases()
        has_data = [isinstance(phase, DpoPhase) and phase.data is not None for phase in phases]
        offline = all(has_data) and bool(phases or (self.warmup.data and self.warms_up))
        if self.envs:
            self._check_envs()
        elif self.env is None and not self._has_graded_rows() and (self.plays or not offline):
            raise ValueError(
                "env is required, or else both train_dataset and reward_funcs, or dpo.data with dpo.steps, "
                "or warmup.data"
            )
        if self.dpo.data is not None and not any(isinstance(phase, DpoPhase) for phase in phases):
            raise ValueError("dpo.data has no use unless dpo.steps is above 0")
        if any(isinstance(phase, DistillPhase) and not phase.teacher for phase in phases):
            raise ValueError("distill.teacher is required: a model, a run folder or a vLLM server's URL")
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
            if own := [key for key in ENV_KEYS if getattr(table, key, None) not in (None, {}, ())]:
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
        return {t.name: self.model_copy(update={k: getattr(t, k) for k in ENV_KEYS} | {"envs": ()}) for t in self.envs}

    @property
    def plays(self) -> bool:
        """Whether there is anything to play. If not, the run learns from conversations or pairs alone."""
        return self.env is not None or self.train_dataset is not None or bool(self.reward_funcs or self.envs)

    @property
    def warms_up(self) -> bool:
        """Whether it has a warm-up, as far as it says itself."""
        return bool(self.warmup.steps or (self.warmup.data and "steps" not in self.warmup.model_fields_set))

    def stages(self) -> dict[str, OptimizerSettings]:
        """The settings of those that train, in order and by name."""
        phases = {phase.name: phase for phase in self.training_phases()}
        return {"warmup": self.warmup, **phases} if self.warmup.steps else {**phases}

    def training_phases(self) -> list[AnyPhase]:
        """Those after the warm-up. `[distill]` and `[dpo]` come first, each unless it holds the defaults of phases."""
        tables: list[AnyPhase] = [
            DistillPhase(name="distill", **dict(self.distill)),
            DpoPhase(name="dpo", **dict(self.dpo)),
        ]
        first = [table for table in tables if not any(phase.kind == table.kind for phase in self.phases)]
        grpo = [Phase(name="grpo", **dict(self.grpo))] if self.plays else []
        return [phase for phase in (*first, *(self.phases or grpo)) if phase.steps]

    def grpo_phases(self) -> list[Phase]:
        return [phase for phase in self.training_phases() if isinstance(phase, Phase)]

    def source(self) -> Source:
        if self.envs:
            members = {name: member.source() for name, member in self.members().items()}
            return Mixture(members, {table.name: table.weight for table in self.envs})
        return Source(self.env, self.env_args, self.trl_inputs(), self.solved_at, bool(self.judges))

    def phase_source(self, phase: AnyPhase, evaluated: Source) -> Source:
        """`evaluated` is the recipe's own source."""
        trl = self.trl_inputs()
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
        values["envs"] = [dict(table) | members[table.name].trl_inputs().names() for table in self.envs]
        values |= {key: _stored_stage(table) for key, table in self if isinstance(table, OptimizerSettings)}
        values["phases"] = [_stored_stage(phase) for phase in self.phases]
        return tomli_w.dumps(_storable(values | self.trl_inputs().names()))

    def trl_inputs(self) -> TrlInputs:
        return TrlInputs(
            train_dataset=self.train_dataset,
            eval_dataset=self.eval_dataset,
            reward_funcs=self.reward_funcs,
            reward_weights=self.reward_weights,
            seed=self.seed,
            compute=self.compute,
            holds_out=bool(self.eval.episodes),
            state=TrainerState(max_steps=sum(phase.steps for phase in self.grpo_phases())),
        )


def _stored_stage(stage: OptimizerSettings) -> dict[str, Any]:
    """A stage that still has `epochs` has not been counted, and its `steps` are only a placeholder."""
    return with_rows_named(stage) | ({"steps": None} if stage.epochs else {})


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
