"""Conversations for warm-up to imitate: played by a teacher, or read from a JSONL file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drillyard.core.episode import Episode, Message, ToolSchema
from drillyard.core.errors import InputError
from drillyard.core.textfile import read_text
from drillyard.envs.rows import json_values
from drillyard.training.conversations import check_calls, messages_of, tools_of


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
    """A row is `{"messages": [...]}`, or the bare list. One without `tools` or a system prompt gets those given."""
    rows = list(json_values(path, read_text(path)))
    if rows and all(isinstance(row, dict) and row.keys() & {"role", "from"} for _, row in rows):
        rows = [(rows[0][0], [row for _, row in rows])]  # The file is one conversation.
    found = []
    for line, row in rows:
        origin, fields = f"{path}, line {line}", row if isinstance(row, dict) else {"messages": row}
        try:
            messages, own = messages_of(fields), fields.get("functions") or fields.get("tools")
            offered = tools if own is None else tools_of(own)
            check_calls(messages, offered)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{origin}: {str(error).rstrip('.')}{'' if str(error).endswith('?') else '.'}") from None
        if not any(message["role"] == "assistant" and message.get("weight") != 0 for message in messages):
            raise InputError(f"{origin}: there is no assistant message with a weight above 0, so no token to train on.")
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        kwargs = fields.get("chat_template_kwargs")
        found.append(Demonstration(origin=origin, messages=messages, tools=offered, template_kwargs=kwargs))
    if not found:
        raise InputError(f"{path} holds no demonstrations.")
    return found
