"""The base of every table in a recipe, and its error messages."""

from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from drillyard.core.errors import suggest

# Of a stage, an environment or a judge. It may become part of a file's name.
NAME = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,39}$"


class Settings(BaseModel):
    """Frozen, and an unknown key is an error that suggests the nearest."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key, value in values.items():
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}")
                kind = cls.model_fields[key].annotation
                if isinstance(value, bool) and {int, float} & {kind, *get_args(kind)}:
                    raise ValueError(f"{key} must be a number (got {str(value).lower()})")
        return values


def explain(error: ValidationError) -> str:
    """The first problem, as `table.key: what is wrong`."""
    problem = error.errors()[0]
    path = problem["loc"]
    where = ".".join(map(str, path[:2] + path[3:] if path[:1] == ("phases",) else path))  # Less the phase's kind.
    if problem["type"] == "missing":
        return f"{where} is required"
    if problem["type"] == "value_error":
        what = str(problem["ctx"]["error"])
    else:
        what = f"{problem['msg']} (got {problem['input']!r:.60})"
    return f"{where}: {what}" if where else what
