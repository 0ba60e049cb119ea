"""A log: a file of conversations, each with its tools and any other columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drillyard.core.episode import Message, ToolSchema
from drillyard.core.errors import InputError
from drillyard.core.textfile import read_text
from drillyard.envs.conversations import check_calls, messages_of, tools_of
from drillyard.envs.rows import json_values

_CONVERSATION_COLUMNS = {"messages", "conversations", "conversation", "prompt", "completion", "response"}
_CONVERSATION_COLUMNS |= {"system", "system_prompt", "tools", "functions"}


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """`origin` is its file and line. `columns` are the rest of its row."""

    origin: str
    messages: Sequence[Message]
    tools: Sequence[ToolSchema]
    columns: Mapping[str, Any]


def read_log(path: Path, tools: Sequence[ToolSchema] = ()) -> list[Conversation]:
    """A row is `{"messages": [...]}`, or the bare list. One that names no tools gets `tools`."""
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
        columns = {name: value for name, value in fields.items() if name not in _CONVERSATION_COLUMNS}
        found.append(Conversation(origin=origin, messages=messages, tools=offered, columns=columns))
    if not found:
        raise InputError(f"{path} holds no demonstrations.")
    return found
