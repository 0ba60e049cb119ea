"""`@tool`: a typed method becomes a schema for the model and a check on what the model sends."""

import inspect
import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache
from typing import Annotated, Any, TypeVar, get_type_hints, overload

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from drillyard.core.episode import Reply, ToolCall, ToolSchema
from drillyard.core.errors import InputError, describe
from drillyard.envs.schemas import check_calls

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
    given: Mapping[str, Any] | None = None
    """The function's schema as its author wrote it. The model sees just that, as it will once it is served."""

    def schema(self) -> ToolSchema:
        function = self.given or {"name": self.name, "description": self.description, "parameters": self.parameters}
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
def tool(function: F, /) -> F: ...
@overload
def tool(*, timeout: float | None = None) -> Callable[[F], F]: ...
def tool(function: F | None = None, /, *, timeout: float | None = None) -> F | Callable[[F], F]:
    """Offer a method of an `Env` to the model. Its type hints and docstring become the schema.

    What it returns is shown to the model: text as it is, anything else as JSON. `timeout` is in seconds and replaces
    the environment's.
    """

    def mark(marked: F) -> F:
        setattr(marked, _MARK, timeout)
        return marked

    return mark if function is None else mark(function)


def marked_tools(env: object) -> dict[str, Tool]:
    """The `@tool` methods of `env` in the order they were written. An override of a tool is still a tool."""
    cls: type = type(env)
    return {name: bind(env, name, timeout) for name, timeout in _marks(cls).items()}


def bind(owner: object, name: str, timeout: float | None = None) -> Tool:
    """The method `name` of `owner` as a tool."""
    cls: type = type(owner)
    return replace(_unbound(cls, name), run=method(owner, name), timeout=timeout)


def from_schema(function: Mapping[str, Any], run: Callable[..., Any]) -> Tool:
    """A tool from a function's JSON schema. `run` is given the keyword `arguments`, which fit that schema."""
    parameters = function.get("parameters") or {"type": "object", "properties": {}}

    def cast(arguments: dict[str, Any]) -> dict[str, Any]:
        if not _is_finite(arguments):
            raise BadCall("a number is not finite")
        try:
            check_calls([Reply(calls=(ToolCall(name=name, arguments=arguments),)).message()], [{"function": function}])
        except ValueError as error:
            raise BadCall(str(error)) from None
        return {"arguments": arguments}

    name, description = function["name"], function.get("description") or ""
    return Tool(name=name, description=description, parameters=parameters, run=run, cast=cast, given=function)


def method(owner: object, name: str) -> Any:
    """The method `name`, even where `owner` keeps a value under that name too, as in `self.answer = 7`."""
    if callable(found := getattr(owner, name)) or not hasattr(type(owner), name):
        return found
    member = inspect.getattr_static(type(owner), name)
    return member.__get__(owner) if inspect.isfunction(member) else found


def is_tool(cls: type, name: str) -> bool:
    return name in _marks(cls)


@cache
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
    doc = docstring_parser.parse(_docstring(function))
    notes = {note.arg_name: note.description for note in doc.params}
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
            f"argument_{p.name}": _member(p, hints.get(p.name, str), notes.get(p.name)) for p in parameters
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
        passed = (p for p in parameters if p.name in arguments or isinstance(p.default, FieldInfo))
        keywords = {p.name: getattr(checked, f"argument_{p.name}") for p in passed}
        for key, value in keywords.items():
            if not _is_finite(value):  # It could reach the reward, and an excluded episode costs the model nothing.
                raise BadCall(f"{key}: Input should be a finite number")
        return keywords

    lean = {"type": "object"} | {key: schema[key] for key in ("properties", "required", "$defs") if key in schema}
    return Tool(name=name, description=(doc.description or "").strip(), parameters=lean, run=function, cast=cast)


def _docstring(function: Any) -> str:
    """The parser takes the indent off all but the first line, which would undo a section that opens the text."""
    text = inspect.getdoc(function) or ""
    if re.match(r"(Args|Arguments|Parameters|Params):\n\S", text):
        text = re.sub(r"\n(?![A-Z]\w+:\n)", "\n    ", text)
    return f"\n{text}"


def _member(parameter: inspect.Parameter, hint: Any, note: str | None) -> tuple[Any, Any]:
    """A description may also be a `Field` as the default, or text in `Annotated`."""
    note = note or next((item for item in getattr(hint, "__metadata__", ()) if isinstance(item, str)), None)
    options: dict[str, Any] = {"alias": parameter.name} | ({"description": note} if note else {})
    if isinstance(parameter.default, FieldInfo):
        return Annotated[hint, parameter.default], Field(**options)
    return hint, Field(... if parameter.default is parameter.empty else parameter.default, **options)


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
