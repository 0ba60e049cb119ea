"""The one reader of rows as conversations. Every key that takes data passes through `entries` and `Entry`.

Columns are found whatever their case, spaces and underscores.
"""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

from drillyard.core.episode import Message, ToolSchema, text_of
from drillyard.core.errors import InputError, RunError
from drillyard.envs.cell_messages import as_object, parsed, turns_of
from drillyard.envs.conversations import is_message, messages_of, role_of
from drillyard.envs.pictures import marks_of, with_pictures
from drillyard.envs.rows import is_blank, is_table, plain_name
from drillyard.envs.schemas import tools_of
from drillyard.envs.tables import rows_of

CONVERSATION = ("messages", "conversations", "conversation")
QUESTION = ("prompt", "question", "instruction", "query", "problem", "input")
SYSTEM = ("system", "systemprompt", "systemmessage")
REPLY = ("completion", "response", "output", "reply", "answer")

_WRITTEN_OUT = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|value|type|text)["']""")


def entries(key: str, source: Any, split: str) -> "Iterator[Entry]":
    """`source` is a file, a Hub name with `split` as its default, or rows. A row may be a bare list of messages."""
    rows = rows_of(key, source, split)
    first = list(islice(rows, 1))
    if first and role_of(row := first[0][1]) and row.keys() & {"content", "value"} and "prompt" not in row:
        first = [(first[0][0], [row for _, row in chain(first, rows)])]  # The file is one conversation.
    tools: dict[str, ToolSchema] = {}
    named = Path(source) if isinstance(source, str | Path) else Path()
    folder, from_table = named.parent, is_table(named)
    for origin, row in chain(first, rows):
        if not (isinstance(row, dict) or (isinstance(row, list) and row and all(map(is_message, row)))):
            raise InputError(f"{origin}: a row must be a dict with named columns, not {row!r:.40}.")
        yield Entry(origin, row if isinstance(row, dict) else {"messages": row}, folder, tools, from_table=from_table)


def report_unread(key: str, rests: Iterable[Mapping[str, Any]]) -> None:
    """Name the columns that were not read, for data that has no reward function to take them."""
    known = (*QUESTION, *SYSTEM, "chattemplatekwargs")  # `unshown` and `template_kwargs` have seen to these.
    filled = dict.fromkeys(column for rest in rests for column, cell in rest.items() if not is_blank(cell))
    if unread := [repr(column) for column in filled if plain_name(column) not in known]:
        logging.getLogger("drillyard").warning(f"{key}: these columns are not trained on: {', '.join(unread):.200}.")


class Entry:
    """One row. It notes which columns were read, so that no other is lost unseen. Use it inside `named_faults`."""

    def __init__(
        self, origin: str, row: dict[str, Any], folder: Path, tools: dict[str, ToolSchema], *, from_table: bool
    ) -> None:
        self.origin, self.row, self.from_table = origin, row, from_table
        self.folder, self._shared_tools, self._read = folder, tools, set[str]()
        self._columns = {plain_name(column): column for column in sorted(row)}  # `prompt` wins over `Prompt`.

    @contextmanager
    def named_faults(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, RunError, RecursionError) as error:
            why = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
            raise InputError(f"{self.origin}: {why}{'' if why.endswith(('.', '?')) else '.'}") from None

    def column(self, *names: str, filled: bool = True) -> str | None:
        """The first of `names` that the row fills in, or just has, as the row spells it."""
        columns = (self._columns[name] for name in names if name in self._columns)
        return next((column for column in columns if not (filled and is_blank(self.row[column]))), None)

    def take(self, *names: str) -> Any:
        """The cell of the first of `names` that is filled in, or None. Messages written as text are decoded."""
        if (column := self.column(*names)) is None:
            return None
        self._read.add(column)
        cell = self.row[column]
        if not (isinstance(cell, str) and _WRITTEN_OUT.match(cell)):
            return cell
        found = parsed(cell)
        if self.from_table and isinstance(found, str) and "role" in cell and cell.rstrip().endswith("]"):
            raise ValueError(f"{column!r} looks like messages, but cannot be read. Save the rows as JSONL")
        items = found if isinstance(found, list) else [found]
        is_parts = self.from_table and all(isinstance(p, dict) and p.get("type") in ("text", "image") for p in items)
        return found if is_parts or all(map(role_of, items)) else cell

    def rest(self) -> dict[str, Any]:
        """The columns that were not read."""
        return {column: cell for column, cell in self.row.items() if column not in self._read}

    def open_request(self) -> None:
        """Where a column holds a whole request to an API, its fields become columns."""
        for column, cell in () if self.column(*CONVERSATION, "prompt") else self.row.items():
            request = as_object(cell)
            request = request.get("body", request) if isinstance(request, dict) else None
            if isinstance(request, dict) and ("messages" in request or {"model", "input"} <= request.keys()):
                self.row = request | {name: cell for name, cell in self.row.items() if name != column}
                self._columns = {plain_name(name): name for name in sorted(self.row)}
                return

    def question(self) -> Any:
        """Text, messages or None. Text is followed by any `input` or `context` that it does not hold already."""
        question = self.take(*QUESTION)
        for name in ("input", "context"):
            if isinstance(question, str) and (column := self.column(name)) and column not in self._read:
                more = self.row[column] if isinstance(self.row[column], str) else json.dumps(self.take(name))
                question += "" if more.strip() in question else f"\n\n{more}"
                self._read.add(column)
        return question

    def tools(self, default: Sequence[ToolSchema] = ()) -> Sequence[ToolSchema]:
        """A row that names none gets `default`."""
        column = self.column("functions")  # In a data set of code, it may hold names or source text.
        listed = parsed(self.row[column]) if column else None
        is_schemas = isinstance(listed, list) and all(isinstance(item, dict) for item in listed)
        given = self.take("tools", *(["functions"] if is_schemas else []))
        if given is None:
            return () if any(self.row.get(name) == [] for name in ("tools", "functions")) else default
        return tools_of(parsed(given), self._shared_tools)

    def template_kwargs(self) -> Any:
        column = self.column("chattemplatekwargs")
        if not isinstance(given := column and parsed(self.row[column]), dict | None):
            raise ValueError(f"{column!r} must be an object, not {given!r:.40}")
        return given

    def pictures(self) -> list[str]:
        """The marks of the row's images. They take the place of the pixels in the row."""
        if (column := self.column("images", "image")) is None:
            return []
        if column not in self._read and (marks := marks_of(parsed(self.row[column]), self.folder)):
            self.row = self.row | {column: marks if marks[1:] or plain_name(column) == "images" else marks[0]}
            self._read.add(column)
        cell = self.row[column] if column in self._read else []
        return cell if isinstance(cell, list) else [cell]

    def conversation(self, turns: Sequence[Any], *, alone: bool = False) -> list[Message]:
        """`turns` with the row's pictures and, unless they stand `alone`, after its `system` and `history`."""
        own = 1 if turns and role_of(turns[0]) == "system" else 0
        if not alone:
            system = None if own else self.take(*SYSTEM, *(("instructions",) if "input" in self._read else ()))
            opening = [{"role": "system", "content": system}] if system else turns[:own]
            history, turns = self._history(), turns[own:]
            turns = [*opening, *([] if history == turns[: len(history)] and turns[len(history) :] else history), *turns]
        marks, expected = self.pictures(), self.column("images", "image") is not None
        messages = with_pictures(messages_of(turns, self.folder), marks, expected=expected)
        asked = list(takewhile(lambda message: message["role"] != "assistant", messages))
        if asked and not alone and not any(message["content"].strip() for message in asked):
            raise ValueError("the prompt is empty")
        return messages

    def unshown(self, messages: Sequence[Message], names: Sequence[str] = (*QUESTION, *SYSTEM)) -> str | None:
        """A column among `names` whose text is nowhere in `messages`."""
        for column, cell in self.rest().items():
            if plain_name(column) in names and not is_blank(cell):
                cell = parsed(cell) if _WRITTEN_OUT.match(str(cell)) else cell
                items = cell if isinstance(cell, list) else [cell]
                texts = map(text_of, messages_of(items, self.folder)) if all(map(role_of, items)) else items
                shown = "\n".join(map(text_of, messages))
                if any(piece.strip() not in shown for text in texts for piece in re.split("<image:?>", str(text))):
                    return column
        return None

    def _history(self) -> list[Any]:
        """Messages, or pairs of a question and its answer."""
        given = parsed(self.take("history", "chathistory")) or []
        if isinstance(given, list) and all(map(is_message, given)):
            return given
        if not (isinstance(given, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in given)):
            raise ValueError(f"`history` must be messages or [question, answer] pairs, not {given!r:.40}. Rename it")
        return [turn for asked, said in given for turn in (*turns_of(asked, "user"), *turns_of(said, "assistant"))]
