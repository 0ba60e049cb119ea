"""A log: a file of conversations, each with its tools and any other columns."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drillyard.core.episode import Message, ToolSchema
from drillyard.core.errors import InputError
from drillyard.envs.cell_messages import is_response, parsed, turns_of
from drillyard.envs.conversations import role_of
from drillyard.envs.layouts import CONVERSATION, QUESTION, REPLY, SYSTEM, Entry, entries
from drillyard.envs.rows import field, plain_name
from drillyard.envs.schemas import check_calls, decoded, drop_padding


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """`origin` is its file and line. `columns` are the rest of its row."""

    origin: str
    messages: Sequence[Message]
    tools: Sequence[ToolSchema]
    columns: Mapping[str, Any]


def read_log(path: Path, tools: Sequence[ToolSchema] = ()) -> list[Conversation]:
    """A row that names no tools gets `tools`. Equal tools are one object, which must not be changed."""
    with _no_garbage_collection():
        found = [_conversation(entry, tools) for entry in entries("The log", path, "train")]
    if not found:
        raise InputError(f"{path} holds no conversations.")
    for column in ("label", "kto_tag", "weight"):
        _check_labels(found, column)
    return found


def is_readable(row: dict[str, Any]) -> bool:
    """Whether `read_log` would take this as a line of a log."""
    try:
        _conversation(Entry("The row", row, Path(), {}, from_table=False), ())
    except InputError:
        return False
    return True


def _conversation(entry: Entry, tools: Sequence[ToolSchema]) -> Conversation:
    with entry.named_faults():
        entry.open_request()
        whole = entry.take(*CONVERSATION)
        if not isinstance(whole := decoded(whole), list | None):
            raise ValueError(f"expected `messages`, a list in which each has a role, not {whole!r:.40}")
        turns = whole or turns_of(entry.question(), "user")
        if not turns:
            raise ValueError(f"expected `messages`, or a `prompt` and a `completion`. It has {_filled(entry)}")
        messages = entry.conversation([*turns, *_reply(entry, turns)])
        taught = [message for message in messages if message["role"] == "assistant" and message.get("weight") != 0]
        if not taught:
            raise ValueError(
                f"there is no assistant message with a weight above 0, so no token to train on. It has {_filled(entry)}"
            )
        if not all(message["content"] or "tool_calls" in message for message in taught):
            raise ValueError("an assistant message has neither text nor a call")
        # Beside a whole conversation, a column such as `query` or `answer` is a note about it.
        meant = ("prompt", "input", "instructions", *SYSTEM) if whole else (*QUESTION, *SYSTEM)
        if column := entry.unshown(messages, (*meant, "completion")):
            raise ValueError(f"the text of {column!r} is not in the conversation. Put it there, or rename the column")
        drop_padding(messages, offered := entry.tools(tools))
        try:
            check_calls(messages, offered)
        except ValueError as error:
            advice = ' To keep an earlier turn only as context, give it "weight": 0' if taught[1:] else ""
            raise ValueError(f"{error}{'' if str(error).endswith(('.', '?')) else '.'}{advice}") from None
        columns = entry.rest()
        if entry.from_table:
            columns |= {name: decoded(cell) for name, cell in columns.items() if str(cell).startswith(("[", "{"))}
        if kwargs := entry.template_kwargs():
            columns["chat_template_kwargs"] = kwargs
    return Conversation(origin=entry.origin, messages=messages, tools=offered, columns=columns)


def _reply(entry: Entry, turns: Sequence[Any]) -> list[Any]:
    """What answers `turns`, where the row has that in a column of its own."""
    named = [plain_name(column) for column, cell in entry.rest().items() if is_response(cell)]
    answered = role_of(turns[-1]) == "assistant"
    column = entry.column(*named, *(() if answered else REPLY))
    reply = turns_of(entry.take(plain_name(column)), "assistant") if column else []
    if not answered and (calls := parsed(entry.take("toolcalls"))):
        *reply, last = reply or [{"role": "assistant"}]
        reply.append({"tool_calls": calls} | last)
    return [] if answered and reply == turns[-1:] else reply


def _filled(entry: Entry) -> str:
    return f"the columns {', '.join(c for c in entry.row if entry.column(plain_name(c))) or 'all empty':.200}"


def _check_labels(found: Sequence[Conversation], column: str) -> None:
    """In unpaired preference data, a false `column` marks a bad reply. Elsewhere it is a class: do not guess."""
    labels = [str(field(conversation.columns, column)).strip().lower() for conversation in found]
    rest = set(labels) - {"true", "false", "1", "1.0", "none"}
    bad = {"false", *(rest if rest <= {"0", "0.0"} or rest <= {"-1", "-1.0"} else ())}
    for conversation, label in zip(found, labels, strict=True):
        if label in bad:
            raise InputError(
                f"{conversation.origin}: {column!r} is {label}, which marks a reply that must not be imitated. "
                "Remove such rows, or rename the column if it means something else."
            )


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A large log is millions of objects with no cycle. Searching them for garbage would take half of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
