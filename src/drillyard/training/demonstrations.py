"""Conversations for warm-up to imitate: played by a teacher, or read from a JSONL file."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drillyard.core.episode import Episode, Message, ToolSchema
from drillyard.core.errors import InputError
from drillyard.core.textfile import read_jsonl

_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True, kw_only=True)
class Demonstration:
    """`origin` names it in an error."""

    origin: str
    messages: Sequence[Message]
    tools: Sequence[ToolSchema]
    template_kwargs: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, episode: Episode) -> "Demonstration":
        task = episode.task
        return cls(
            origin=f"task {task.id}",
            messages=episode.messages(),
            tools=episode.tools,
            template_kwargs=task.data.get("chat_template_kwargs"),
        )


def read_demonstrations(path: Path, tools: Sequence[ToolSchema], system: str) -> list[Demonstration]:
    """A line is `{"messages": [...]}`, or the bare list. One without `tools` or a system prompt gets those given."""
    found = []
    for origin, row in read_jsonl(path):
        fields = row if isinstance(row, dict) else {"messages": row}
        messages = fields.get("messages")
        if not isinstance(messages, list) or not all(isinstance(m, dict) and m.get("role") in _ROLES for m in messages):
            raise InputError(f"{origin}: expected `messages`, a list in which each has a role: {', '.join(_ROLES)}.")
        if not any(message["role"] == "assistant" for message in messages):
            raise InputError(f"{origin}: there is no assistant message, so no token to train on.")
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        found.append(
            Demonstration(
                origin=origin,
                messages=messages,
                tools=tools if fields.get("tools") is None else _tools(origin, fields["tools"]),
                template_kwargs=fields.get("chat_template_kwargs"),
            )
        )
    if not found:
        raise InputError(f"{path} holds no demonstrations.")
    return found


def _tools(origin: str, value: Any) -> list[ToolSchema]:
    try:  # Data sets often store the list as a JSON string.
        listed = json.loads(value) if isinstance(value, str) else value
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in listed]
    except (ValueError, TypeError) as error:
        raise InputError(f"{origin}: `tools` must be a list of function schemas.") from error
