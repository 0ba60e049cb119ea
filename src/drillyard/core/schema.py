"""Reading the JSON schema of a tool's arguments."""

from collections.abc import Mapping
from typing import Any

_TYPES = {"string", "integer", "number", "boolean", "array", "object"}


def arguments_of(parameters: Mapping[str, Any] | None) -> dict[str, dict[str, Any]]:
    """Each argument's schema, with what a `$ref` at its top points to, such as the values of an `Enum`."""
    parameters = parameters or {}

    def resolved(schema: Any) -> dict[str, Any]:
        if not isinstance(schema, Mapping):
            return {}
        if len(schema.get("allOf", ())) == 1:  # How pydantic 1 puts a description beside a `$ref`.
            schema = {**schema["allOf"][0], **{key: value for key, value in schema.items() if key != "allOf"}}
        folder, _, name = str(schema.get("$ref", "")).removeprefix("#/").partition("/")
        if folder in ("$defs", "definitions") and isinstance(named := parameters.get(folder, {}).get(name), Mapping):
            return {**named, **{key: value for key, value in schema.items() if key != "$ref"}}
        options = {key: [resolved(option) for option in schema[key]] for key in ("anyOf", "oneOf") if key in schema}
        return dict(schema) | options

    return {name: resolved(schema) for name, schema in parameters.get("properties", {}).items()}


def takes_null(schema: Mapping[str, Any] | None) -> bool:
    """Whether one of `arguments_of` says so, in JSON Schema's words or OpenAPI's, or says nothing against it."""
    if schema is None:
        return False
    kinds = schema.get("type") or []
    kinds = list(map(str, kinds if isinstance(kinds, list) else [kinds]))
    if schema.get("nullable") is True or "null" in kinds:
        return True
    if (kinds and _TYPES.issuperset(kinds)) or schema.keys() & {"$ref", "allOf", "not"}:
        return False
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return any(map(takes_null, options))
    values = schema.get("enum")
    return schema.get("const") is None and (not isinstance(values, list) or None in values)
