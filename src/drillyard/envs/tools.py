"""`@tool`: a typed method becomes a schema for the model and a check on what the model sends."""

import inspect
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache
from typing import Any, TypeVar, get_type_hints, overload

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from drillyard.core.episode import ToolSchema
from drillyard.core.errors import InputError, describe

F = TypeVar("F", bound=Callable[..., Any])

_MARK = "__drillyard_tool__"


class BadCall(Exception):
    """A call that cannot run. The model reads the message, so it is short."""


@dataclass(frozen=True, kw_only=True)
class Tool:
    """`cast` turns named arguments into `run`'s keywords or raises `BadCall`.

    `run` may be sync or async. It raises `BadCall` itself where the arguments are checked by a server.
    """

    name: str
    description: str
    parameters: Mapping[str, Any]
    run: Callable[..., Any]
    cast: Callable[[dict[str, Any]], dict[str, Any]] = dict
    timeout: float | None = None

    def schema(self) -> ToolSchema:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def check(self, arguments: Any) -> dict[str, Any]:
        """Keywords for `run`. Arguments that came as a JSON string are decoded, once."""
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments)
            except (ValueError, RecursionError):
                raise BadCall("arguments are not valid JSON") from None
        if not isinstance(arguments, dict):
            raise BadCall("arguments must be an object")
        return self.cast(arguments)


@overload
def tool(method: F, /) -> F: ...
@overload
def tool(*, timeout: float | None = None) -> Callable[[F], F]: ...
def tool(method: F | None = None, /, *, timeout: float | None = None) -> F | Callable[[F], F]:
    """Offer a method of an `Env` to the model. Its type hints and docstring become the schema.

    What it returns is shown to the model: text as it is, anything else as JSON. `timeout` is in seconds and replaces
    the environment's.
    """

    def mark(function: F) -> F:
        setattr(function, _MARK, timeout)
        return function

    return mark if method is None else mark(method)


def marked_tools(env: object) -> dict[str, Tool]:
    """The `@tool` methods of `env` in the order they were written. An override of a tool is still a tool."""
    return {name: bind(env, name, timeout) for name, timeout in _marks(type(env)).items()}


def bind(owner: object, name: str, timeout: float | None = None) -> Tool:
    """The method `name` of `owner` as a tool."""
    cls: type = type(owner)
    return replace(_unbound(cls, name), run=getattr(owner, name), timeout=timeout)


def _marks(cls: type) -> dict[str, float | None]:
    members = (item for base in reversed(cls.__mro__) for item in vars(base).items())
    return {name: getattr(value, _MARK) for name, value in members if callable(value) and hasattr(value, _MARK)}


class _LeanSchema(GenerateJsonSchema):
    """Titles repeat the names, and every token of a schema is paid for."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@cache
def _unbound(cls: type, name: str) -> Tool:
    function = getattr(cls, name)
    doc = docstring_parser.parse(inspect.getdoc(function) or "")
    notes: dict[str, Any] = {note.arg_name: {"description": note.description} for note in doc.params}
    skip_self = inspect.isfunction(inspect.getattr_static(cls, name))
    parameters = [
        parameter
        for parameter in list(inspect.signature(function).parameters.values())[skip_self:]
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    try:
        hints = get_type_hints(function, include_extras=True)
        # Aliases, because an argument may be called `json`, `schema` or anything else that pydantic reserves.
        members: dict[str, Any] = {
            f"argument_{p.name}": (
                hints.get(p.name, str),
                Field(... if p.default is p.empty else p.default, alias=p.name, **notes.get(p.name, {})),
            )
            for p in parameters
        }
        model = create_model(name, __config__=ConfigDict(extra="forbid", coerce_numbers_to_str=True), **members)
        schema = model.model_json_schema(schema_generator=_LeanSchema)
    except Exception as error:
        raise InputError(
            f"The arguments of tool {cls.__name__}.{name} need type hints that JSON can hold. {describe(error)}"
        ) from error

    def cast(arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            checked = model.model_validate(arguments)
        except ValidationError as error:
            raise BadCall(_complaint(error)) from None
        keywords = {p.name: getattr(checked, f"argument_{p.name}") for p in parameters if p.name in arguments}
        for key, value in keywords.items():
            if not _is_finite(value):  # It could reach the reward, and an excluded episode costs the model nothing.
                raise BadCall(f"{key}: Input should be a finite number")
        return keywords

    lean = {"type": "object"} | {key: schema[key] for key in ("properties", "required", "$defs") if key in schema}
    return Tool(name=name, description=(doc.description or "").strip(), parameters=lean, run=function, cast=cast)


def _is_finite(value: Any) -> bool:
    """Whether no NaN or infinity is in it, at any depth. Pydantic's own setting skips `Any` and nested models."""
    pending = [value]
    while pending:
        match item := pending.pop():
            case float() if not math.isfinite(item):
                return False
            case dict():
                pending += item.items()
            case list() | tuple() | set() | frozenset():
                pending += item
            case BaseModel():
                pending += [getattr(item, name) for name in item.model_fields_set]
            case _ if is_dataclass(item):
                pending += [held for f in fields(item) if (held := getattr(item, f.name, None)) is not f.default]
    return True


def _complaint(error: ValidationError) -> str:
    problem = error.errors()[0]
    name = str(problem["loc"][0])[:40] if problem["loc"] else "arguments"
    if problem["type"] == "missing":
        return f"missing argument {name}"
    if problem["type"] == "extra_forbidden":
        return f"unknown argument {name}"
    return f"{name}: {problem['msg']}"
