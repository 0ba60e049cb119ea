"""The tools that a row offers, and whether a logged call fits them. A fault raises `ValueError`."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from referencing import Registry

from drillyard.core.episode import Message, ToolSchema
from drillyard.core.errors import suggest
from drillyard.core.schema import arguments_of, takes_null

_TYPES = {"string": (str,), "integer": (int,), "number": (int, float), "boolean": (bool,)}
_TYPES |= {"array": (list,), "object": (dict,)}
_PLAIN_KEYWORDS = {"type", "enum", "items", "properties", "required", "additionalProperties"}
_PLAIN_KEYWORDS |= {"description", "title", "default", "examples", "format", "nullable", "minimum", "maximum"}
# With one of these, an object may have keys that its `properties` do not name.
_OPENERS = {"patternProperties", "oneOf", "anyOf", "allOf", "$ref"}


def tools_of(value: Any, seen: dict[str, ToolSchema] | None = None) -> list[ToolSchema]:
    """In transformers' form. With the same `seen`, the rows of a file share one object for each distinct tool."""
    listed, seen = decoded(value) or [], {} if seen is None else seen
    if not isinstance(listed, list):
        raise ValueError(f"`tools` must be a list of function schemas, not {value!r:.40}")
    tools = []
    for given in listed:
        if (text := repr(given)) not in seen:
            seen[text] = _tool(_without_padding(given) if "None" in text else given)
        tools.append(seen[text])
    by_name: dict[str, ToolSchema] = {}
    for tool in tools:
        if by_name.setdefault(name := tool["function"]["name"], tool) != tool:
            raise ValueError(f"`tools` has two different tools called {name!r:.60}")
    return list(by_name.values())


def check_calls(messages: Sequence[Message], tools: Sequence[ToolSchema]) -> None:
    """Those that will be taught."""
    schemas = _by_name(tools)
    for call in (call["function"] for m in messages if m.get("weight") != 0 for call in m.get("tool_calls", ())):
        if (name := call["name"]) not in schemas:
            raise ValueError(f"there is no tool {name!r:.60}. {suggest(name, schemas) if schemas else 'Give `tools`.'}")
        if not isinstance(arguments := call["arguments"], dict):
            raise ValueError(f"the arguments of {name} are not a valid JSON object")
        schema = schemas[name]
        known = schema.get("properties", {})
        closed = (
            schema.get("additionalProperties", "properties" not in schema) is False and not schema.keys() & _OPENERS
        )
        for key in arguments:
            if closed and key not in known:
                raise ValueError(f"{name} has no argument {key!r:.60}. {suggest(key, known)}")
        nulls = {key for key, value in arguments.items() if value is None and takes_null(arguments_of(schema).get(key))}
        if nulls:  # `jsonschema` does not know OpenAPI's word for that.
            schema = schema | {"properties": known | dict.fromkeys(nulls, True)}
        if not plainly_fits(schema, arguments) and (fault := _fault(schema, arguments)):
            raise ValueError(f"the call of {name} does not fit its schema: {fault:.200}")


def drop_padding(messages: Sequence[Message], tools: Sequence[ToolSchema]) -> None:
    """A table gives every call the arguments of all, set to None. Remove each null that its tool does not take."""
    for call in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        if isinstance(arguments := call["arguments"], dict) and None in arguments.values():
            fields = arguments_of(_by_name(tools).get(call["name"]))
            call["arguments"] = {k: v for k, v in arguments.items() if v is not None or takes_null(fields.get(k))}


def plainly_fits(schema: Any, value: Any) -> bool:
    """True only where `jsonschema` would agree, in a twentieth of its time. False means that it has to be asked."""
    if not (isinstance(schema, dict) and schema.keys() <= _PLAIN_KEYWORDS):
        return False
    if type(value) not in _TYPES.get(str(schema.get("type")), ()):
        return False
    if "enum" in schema and not (
        isinstance(value, str) and isinstance(schema["enum"], list) and value in schema["enum"]
    ):
        return False
    if isinstance(value, int | float):
        low, high = schema.get("minimum", value), schema.get("maximum", value)
        return isinstance(low, int | float) and isinstance(high, int | float) and low <= value <= high
    if isinstance(value, list):
        return "items" not in schema or all(plainly_fits(schema["items"], item) for item in value)
    if isinstance(value, dict):
        fields, required = schema.get("properties", {}), schema.get("required", [])
        complete = isinstance(fields, dict) and isinstance(required, list) and all(str(k) in value for k in required)
        return complete and all(plainly_fits(fields.get(key), item) for key, item in value.items())
    return True


def decoded(value: Any) -> Any:
    """Data sets often store a list or an object as a JSON string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _by_name(tools: Sequence[ToolSchema]) -> dict[str, Any]:
    return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}


def _tool(given: Any) -> ToolSchema:
    given = decoded(given)
    function = (given.get("function") or given) if isinstance(given, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
        raise ValueError(f"`tools` must be a list of function schemas, each with a name, not {given!r:.60}")
    function = {key: value for key, value in function.items() if key not in ("type", "cache_control")}
    if schema := function.pop("input_schema", None) or function.pop("inputSchema", None) or function.get("parameters"):
        function["parameters"] = schema = _without_required_marks(decoded(schema))
        if not (isinstance(schema, dict) and isinstance(schema.get("properties", {}), dict)):
            raise ValueError(f"the parameters of {function['name']:.60} are not a JSON schema: {schema!r:.60}")
    return {"type": "function", "function": function}


def _without_padding(value: Any) -> Any:
    """A table gives every tool the keys of all, set to None."""
    if not isinstance(value, dict):
        return value
    return {k: _without_padding(item) for k, item in value.items() if item is not None or k in ("default", "const")}


def _without_required_marks(value: Any) -> Any:
    """Loose schemas put `"required": true` on an argument, where JSON Schema has a list."""
    if not isinstance(value, dict):
        return value
    kept = (item for item in value.items() if item[0] != "required" or not isinstance(item[1], bool))
    return {key: item if key in ("default", "const") else _without_required_marks(item) for key, item in kept}


def _fault(schema: Mapping[str, Any], value: Any) -> str | None:
    with suppress(Exception):  # Logs hold loose schemas, such as {"type": "str"}, which say nothing of the value.
        error = best_match(Draft202012Validator(schema, registry=Registry()).iter_errors(value))
        return error and error.message
    return None
