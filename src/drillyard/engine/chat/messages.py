"""Messages as environments and data sets write them, in the one shape that chat templates are given."""

import contextlib
from collections.abc import Mapping
from typing import Any

from drillyard.core.episode import Message, text_of
from drillyard.core.errors import InputError
from drillyard.engine.chat.values import from_json


def normalize(message: Message) -> Message:
    """Content becomes text and arguments an object. Keys with no value go, since templates test for their presence."""
    try:
        return _normalize(message)
    except (AttributeError, KeyError, TypeError):
        raise InputError(
            f"A message needs a role, text as content, and a name in each tool call, not {message!r:.120}"
        ) from None


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _normalize(message: Message) -> Message:
    role = message["role"]
    clean: Message = {"role": "system" if role == "developer" else role, "content": text_of(message)}
    clean |= {key: message[key] for key in ("name", "tool_call_id", "reasoning_content") if message.get(key)}
    if calls := message.get("tool_calls"):
        clean["tool_calls"] = [_call(call) for call in calls]
    return clean


def _call(call: Mapping[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = from_json(arguments)
    clean = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {**clean, "id": call["id"]} if call.get("id") else clean
