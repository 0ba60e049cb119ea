"""A recipe's lists of tables: `[[phases]]` and `[[envs]]`."""

import re
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from drillyard.core.settings import NAME, Settings
from drillyard.interop.trl.inputs import stored_name
from drillyard.training.settings import DistillSettings, DpoSettings, GrpoSettings

ENV_KEYS = ("env", "env_args", "train_dataset", "eval_dataset", "reward_funcs", "reward_weights", "solved_at")
ROW_KEYS = ("train_dataset", "data", "eval_data")

_NAME = Field(pattern=NAME, description="Default: `phase-1`, `phase-2`, ...")


def one_or_many(value: Any) -> Any:
    return () if value is None else value if isinstance(value, list | tuple) else (value,)


class Phase(GrpoSettings):
    """A GRPO stage. Keys it leaves out come from `[grpo]`."""

    name: str = _NAME
    kind: Literal["grpo"] = Field(
        "grpo", description="With `distill` or `dpo`, the phase takes that table's keys instead."
    )
    env_args: dict[str, Any] = Field({}, description="Laid over the recipe's, for this phase's training tasks.")
    train_dataset: Any = Field(None, description="This phase's rows. Any that repeat a held-out row are left out.")


class DpoPhase(DpoSettings):
    """A DPO stage. Keys it leaves out come from `[dpo]`."""

    name: str = _NAME
    kind: Literal["dpo"] = "dpo"
    env_args: dict[str, Any] = Field({})


class DistillPhase(DistillSettings):
    """A distillation stage. Keys it leaves out come from `[distill]`."""

    name: str = _NAME
    kind: Literal["distill"] = "distill"
    env_args: dict[str, Any] = Field({})


AnyPhase = Phase | DistillPhase | DpoPhase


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

    _listed = field_validator("reward_funcs", mode="before")(one_or_many)

    @model_validator(mode="before")
    @classmethod
    def _named(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        named = values.get("env") or "data"
        return {"name": re.split(r"[^\w-]", getattr(named, "__name__", str(named)).rstrip("/"))[-1]} | values


def with_rows_named(table: Settings) -> dict[str, Any]:
    """Its values, with a name in place of any rows that were given as an object."""
    return {key: stored_name(value) if key in ROW_KEYS and value is not None else value for key, value in table}
