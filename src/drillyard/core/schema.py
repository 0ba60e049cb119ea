"""Reading the JSON schema of a tool's arguments."""

from collections.abc import Mapping
from typing import Any


def arguments_of(parameters: Mapping[str, Any] | None) -> dict[str, dict[str, Any]]:
    """Each argument's schema, with what a `$ref` at its top points to, such as the values of an `Enum`."""
    parameters = parameters or {}

    def resolved(schema: Any) -> dict[str, Any]:
        if not isinstance(schema, Mapping):
            return {}
        named = parameters.get("$defs", {}).get(str(schema.get("$ref", "")).removeprefix("#/$defs/"))
        options = {key: [resolved(option) for option in schema[key]] for key in ("anyOf", "oneOf") if key in schema}
        return dict(named) if isinstance(named, Mapping) else dict(schema) | options

    return {name: resolved(schema) for name, schema in parameters.get("properties", {}).items()}
