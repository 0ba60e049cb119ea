"""`train_dataset` and `eval_dataset` as checked rows, each with its `prompt` ready for the model."""

import json
import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from drillyard.core.episode import Message
from drillyard.core.errors import InputError, suggest
from drillyard.envs.cell_messages import turns_of
from drillyard.envs.cell_types import Rows, type_cells
from drillyard.envs.conversations import role_of
from drillyard.envs.layouts import CONVERSATION, QUESTION, SYSTEM, Entry, entries
from drillyard.envs.rows import plain_name
from drillyard.envs.schemas import drop_padding

Row = dict[str, Any]


def load_data_sets(
    sources: Mapping[str, Any], *, need_prompt: bool, offers_tools: bool = True, beside: Sequence[Row] = ()
) -> dict[str, list[Row]]:
    """Rows by the recipe's key. Each has every column of its source, and a column has the type it has `beside` them.

    Unless they `need_prompt`, the user's own code makes the task of the columns, so only `prompt` is read as one.
    """
    found = {key: _read(key, source, need_prompt, offers_tools) for key, source in sources.items()}
    kept = ("prompt", "system", "chat_template_kwargs", "images", *(("tools",) if offers_tools else ()))
    beside = [dict(row) for row in beside]
    _spell_alike([*(row for rows, _ in found.values() for _, row in rows), *beside], kept)
    cells = [row for rows, from_table in found.values() if from_table for row in rows]
    typed: list[Rows] = [rows for rows, from_table in found.values() if not from_table]
    type_cells(cells, [*typed, [("a held-out row", row) for row in beside]], kept)
    columns = {key: dict.fromkeys(column for _, row in rows for column in row) for key, (rows, _) in found.items()}
    return {key: [columns[key] | row for _, row in rows] for key, (rows, _) in found.items()}


def canonical(value: Any) -> str:
    """The same text for equal values, in every process."""

    def other(item: Any) -> Any:
        return sorted(map(canonical, item)) if isinstance(item, set | frozenset) else _without_address(repr(item))

    try:
        return json.dumps(value, sort_keys=True, default=other)
    except TypeError:  # Keys that JSON cannot hold or sort.
        return _without_address(repr(value))


def _spell_alike(rows: Sequence[Row], kept: Sequence[str]) -> None:
    """Rename each column, in place, to its first spelling. Two that some row has side by side are two columns."""
    layouts = dict.fromkeys(map(tuple, rows))
    apart = {name for columns in layouts for name, count in Counter(map(plain_name, columns)).items() if count > 1}
    first: dict[str, str] = {}
    spelling = {column: first.setdefault(plain_name(column), column) for columns in layouts for column in columns}
    for old, new in spelling.items():
        for row in rows if old not in (new, *kept) and plain_name(old) not in apart else ():
            if old in row:
                row[new] = row.pop(old)


def _without_address(text: str) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)


def _read(key: str, source: Any, need_prompt: bool, offers_tools: bool) -> tuple[Rows, bool]:
    """The rows, and whether they came from a CSV."""
    found = list(entries(key, source, "train" if key == "train_dataset" else "test"))
    if not found:
        raise InputError(f"{key} has no rows." + (f" Check {source}." if isinstance(source, str) else ""))
    has_prompts = any(entry.column("prompt") for entry in found)
    rows, hidden = [], dict[str, str]()
    for entry in found:
        with entry.named_faults():
            if need_prompt:
                entry.open_request()
            given = entry.take("prompt") if has_prompts or not need_prompt else _other_prompt(key, entry)
            shown = _shown(entry, given, need_prompt)
            tools = entry.tools() if offers_tools else ()
            drop_padding(shown, tools)
            row = {column: None if entry.from_table and not cell else cell for column, cell in entry.row.items()}
            if (column := entry.column("prompt", filled=False)) or shown:
                blank = row.pop(column or "", None)
                row = {"prompt": _as_given(given, shown) if shown else blank if isinstance(blank, str) else None} | row
            if need_prompt and isinstance(row["prompt"], str) and (shown[1:] or "system" in row):
                row["system"] = shown[0]["content"] if shown[1:] else None
            if tools or (offers_tools and "tools" in row):
                row["tools"] = tools or None
            if kwargs := entry.template_kwargs():
                row["chat_template_kwargs"] = kwargs
            if need_prompt and (column := entry.unshown(shown, ("context", "choices", "options", *QUESTION, *SYSTEM))):
                hidden.setdefault(column, entry.origin)
        rows.append((entry.origin, row))
    for column, origin in hidden.items():
        logging.getLogger("drillyard").warning(
            f"{origin}: the text of {column!r} is not in the prompt. Rewards get it, and the model does not see it."
        )
    return rows, found[0].from_table


def _other_prompt(key: str, entry: Entry) -> Any:
    """In a data set with no `prompt`: a conversation up to the assistant's last turn, or a question."""
    if not entry.column(*CONVERSATION, *QUESTION, filled=False):
        hint = suggest("prompt", entry.row)
        raise ValueError(f"{key} has no column 'prompt'. {hint} Rename the one that holds the prompts")
    if (whole := entry.take(*CONVERSATION)) is None:
        return entry.question()
    turns = turns_of(whole, "user")
    while turns and role_of(turns[-1]) == "assistant":
        turns = turns[:-1]
    return turns


def _shown(entry: Entry, given: Any, need_prompt: bool) -> list[Message]:
    """All that the model is to see. Empty where a class or an agent will make the prompt."""
    if not (isinstance(given, str | list | dict) and given) and (need_prompt or given is not None):
        if not entry.pictures():
            raise ValueError(f"'prompt' must be text, or a list of messages with a role, not {given or ''!r:.60}")
        given = ""
    if given is None and not entry.pictures():
        return []
    shown = entry.conversation(turns_of(given or "", "user"), alone=not need_prompt)
    if shown[-1]["role"] == "assistant":
        raise ValueError("'prompt' ends with an assistant message. End it with the one to be answered")
    return shown


def _as_given(given: Any, shown: Sequence[Message]) -> str | list[Message]:
    """Reward functions get a prompt in the form that their author knows: text, or messages with text or with parts."""
    if isinstance(given, str | None) and [m["role"] for m in shown] in (["user"], ["system", "user"]):
        return shown[-1]["content"]

    def parts(text: str) -> list[dict[str, str]]:
        return [{"type": "text", "text": piece} for piece in re.split(r"(<image:\w+>)", text) if piece]

    turns = turns_of(given or "", "user")
    parted = {role_of(turn) for turn in turns if isinstance(turn.get("content"), list)} & {"system", "user"}
    return [m | {"content": parts(m["content"])} if m["role"] in parted else m for m in shown]
