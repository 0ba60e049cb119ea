"""What one cell of a row holds: text, messages or an API's response, as objects or written out."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from drillyard.envs.conversations import is_message
from drillyard.envs.schemas import decoded


def turns_of(cell: Any, role: str) -> list[Any]:
    """A cell as messages. It holds messages, an API's response, or what `role` said."""
    if is_response(cell):
        cell = parsed(cell)
    match cell:
        case None:
            return []
        case {"body": dict(inner)} | {"choices": list(inner)} | {"output": list(inner)} | {"message": dict(inner)}:
            return turns_of(inner, role)
        case [{"finish_reason": "length"}] | {"stop_reason": "max_tokens"}:
            raise ValueError("the response was cut off by its limit on tokens. Remove the row")
        case [{"message": dict(inner)}]:
            return turns_of(inner, role)
        case [{"message": dict()}, *_]:
            raise ValueError(f"the response has {len(cell)} choices. Keep one")
        case dict() if is_message(cell) or cell.keys() & {"content", "tool_calls"}:
            return [cell if is_message(cell) else {"role": role} | cell]
        case list() if any(map(is_message, cell)):
            return cell
        case [str(), str(), *_] if all(isinstance(item, str) for item in cell):
            raise ValueError(f"{cell!r:.60} is a list of texts, where one is expected. Give each a row, or keep one")
        case int() | float() if role == "assistant":
            cell = json.dumps(cell)
    return [{"role": role, "content": cell}]


def is_response(cell: Any) -> bool:
    """Whether it is an API's whole response, as an object or as JSON text."""
    match as_object(cell):
        case {"choices": [{"message": _}, *_]} | {"role": "assistant"} | {"object": "response"}:
            return True
        case [{"message": {"role": "assistant"}}, *_]:  # Its `choices` alone.
            return True
        case {"body": inner}:
            return is_response(inner)
    return False


def as_object(cell: Any) -> Any:
    """`parsed`, for a cell that matters only if it is an object."""
    return parsed(cell) if isinstance(cell, str) and cell.startswith("{") else cell


def parsed(cell: Any) -> Any:
    """A list or an object from JSON, or from how pandas prints one. A line break there is always between two items."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    if (found := decoded(cell)) is not cell:
        return found
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(re.sub(r"\}\s*\n\s*\{|(?<=')\} \{(?=')", "}, {", cell.strip()))
    return cell
