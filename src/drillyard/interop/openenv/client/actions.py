"""Another server's actions: their schema as the model is shown it, and whose fault it is when one is refused."""

import re
from collections.abc import Mapping
from typing import Any

from drillyard.interop.openenv.client.connection import Refusal

# A server reports a bad move and its own failure under one code, so only the words tell them apart.
_BLAME = re.compile(r"\b(action|move|illegal)\b|index out of", re.IGNORECASE)


def lean_schema(action: Mapping[str, Any]) -> dict[str, Any]:
    """Without titles, and without the `metadata` that every OpenEnv action inherits."""
    fields = {
        name: {key: value for key, value in field.items() if key != "title"}
        for name, field in action.get("properties", {}).items()
        if name != "metadata"
    }
    kept = {key: action[key] for key in ("required", "anyOf", "oneOf", "$defs") if key in action}
    return {"type": "object", "properties": fields} | kept


def text_field(action: Mapping[str, Any]) -> str:
    """The name of the action's only field, if that is free text."""
    fields = lean_schema(action)["properties"]
    texts = [name for name, field in fields.items() if field.get("type") == "string" and "enum" not in field]
    return texts[0] if len(fields) == len(texts) == 1 else ""


def complaint(refusal: Refusal, action: Mapping[str, Any], schema: Mapping[str, Any]) -> str | None:
    """What was wrong with the action. None if it was not the action: a server also validates its observations."""
    if refusal.code == "SESSION_ERROR" and "serializ" in str(refusal).lower():
        return "the action is not valid"  # OpenEnv fails to send the words of an action's own validator.
    if refusal.code == "EXECUTION_ERROR":
        values = (str(value) for value in action.values() if isinstance(value, str | int) and str(value).strip())
        echoed = any(re.search(rf"(?<![\w.]){re.escape(value)}(?!\w)", str(refusal)) for value in values)
        return f"the action is not valid: {refusal}"[:300] if echoed or _BLAME.search(str(refusal)) else None
    if refusal.code != "VALIDATION_ERROR":
        return None
    if not refusal.details:
        return str(refusal)[:300]
    problem = refusal.details[0]
    name = next(iter(problem.get("loc", ())), None)
    if name is None or name in action or name in schema.get("required", ()):
        return f"{name or 'arguments'}: {problem.get('msg')}"[:300]
    return None
