"""A log: a file of conversations, each with its tools and any other columns."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from drillyard.core.episode import Message, ToolSchema
from drillyard.core.errors import InputError
from drillyard.core.textfile import read_text
from drillyard.envs.conversations import messages_of
from drillyard.envs.rows import json_values
from drillyard.envs.schemas import check_calls, tools_of

_CONVERSATION_COLUMNS = {"messages", "conversations", "conversation", "prompt", "completion", "response"}
_CONVERSATION_COLUMNS |= {"system", "system_prompt", "tools", "functions"}


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """`origin` is its file and line. `columns` are the rest of its row."""

    origin: str
    messages: Sequence[Message]
    tools: Sequence[ToolSchema]
    columns: Mapping[str, Any]


@contextmanager
def _no_collections() -> Iterator[None]:
    """A large log is millions of objects with no cycle. Searching them for garbage would take half of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_no_collections()
def read_log(path: Path, tools: Sequence[ToolSchema] = ()) -> list[Conversation]:
    """A row is `{"messages": [...]}`, or the bare list. One that names no tools gets `tools`."""
    rows = json_values(path, read_text(path))
    first = list(islice(rows, 1))
    if first and isinstance(first[0][1], dict) and first[0][1].keys() & {"role", "from"}:
        first = [(first[0][0], [row for _, row in (*first, *rows)])]  # The file is one conversation.
    found, seen = [], dict[str, ToolSchema]()
    for line, row in chain(first, rows):
        origin, fields = f"{path}, line {line}", row if isinstance(row, dict) else {"messages": row}
        try:
            messages, own = messages_of(fields), fields.get("functions") or fields.get("tools")
            offered = tools if own is None else tools_of(own, seen)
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
