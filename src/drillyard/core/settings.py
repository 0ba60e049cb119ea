"""The base of every table in a recipe, and its error messages."""

from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from drillyard.core.errors import suggest
from drillyard.core.trl_keys import trl_advice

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
                    raise ValueError(f"unknown key {key!r}. {cls._advice(str(key))}")
                kinds = _kinds(cls.model_fields[key].annotation)
                given = value if isinstance(value, list | tuple) else [value]
                if {int, float} & kinds and bool not in kinds and any(isinstance(item, bool) for item in given):
                    raise ValueError(f"{key} must be a number (got {str(value).lower()})")
        return values

    @classmethod
    def _advice(cls, key: str) -> str:
        of_another_model = "max_tokens" in cls.model_fields  # A judge's `top_p` is not `grpo.top_p`.
        return (not of_another_model and trl_advice(key, cls.model_fields)) or suggest(key, cls.model_fields)


def _kinds(annotation: Any) -> set[type]:
    """The types in it at any depth, with those of a `Literal`'s values."""
    if get_origin(annotation) is Literal:
        return set(map(type, get_args(annotation)))
    inner = {kind for argument in get_args(annotation) for kind in _kinds(argument)}
    return inner | {annotation} if isinstance(annotation, type) else inner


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
