"""Pairs of a chosen and a rejected reply: from rows in TRL's layouts, or from the episodes of a run."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

from drillyard.core.episode import Message, Reply, ToolCall, ToolSchema
from drillyard.core.errors import InputError, suggest
from drillyard.core.held_out import choose_held_out
from drillyard.core.images import mark
from drillyard.envs.cell_messages import turns_of
from drillyard.envs.conversations import messages_of, role_of
from drillyard.envs.layouts import CONVERSATION, QUESTION, SYSTEM, Entry, entries, report_unread
from drillyard.envs.schemas import drop_padding
from drillyard.interop.datasets import canonical
from drillyard.runs.folder import RunFolder
from drillyard.runs.records import Record

_CHOSEN, _REJECTED = ("chosen", "preferredoutput"), ("rejected", "nonpreferredoutput")
_NOTES = re.compile(r"(.*[ _-])?(id|source|category|split|subset|model|system|history)", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Pair:
    """All three parts are messages, or all are text, which is continued with no chat template."""

    origin: str
    prompt: str | Sequence[Message]
    chosen: str | Sequence[Message]
    rejected: str | Sequence[Message]
    tools: Sequence[ToolSchema] = ()
    template_kwargs: Mapping[str, Any] | None = None


def read_pairs(key: str, source: Any, tools: Sequence[ToolSchema]) -> list[Pair]:
    """Conversations that have no `tools` of their own get those given."""
    if isinstance(source, str) and (run := RunFolder(Path(source))).exists():
        pairs = list(_stored_pairs(run, tools))
    else:
        split = "test" if key.endswith("eval_data") else "train"
        rows, pairs = list(entries(key, source, split)), []
        has_prompts = any(entry.column(*QUESTION, *CONVERSATION, filled=False) for entry in rows)
        for entry in rows:
            with entry.named_faults():
                pairs.append(_pair(entry, tools, has_prompts=has_prompts))
        report_unread(key, (entry.rest() for entry in rows))
    if not pairs:
        raise InputError(f"{key} has no pairs. A run has one for each training group whose rewards differ.")
    return pairs


def split_pairs(pairs: Sequence[Pair], held_out: Sequence[Pair], seed: int) -> tuple[list[Pair], list[Pair]]:
    """To train on, and to evaluate. No prompt is on both sides. With none `held_out`, a tenth of the prompts are."""
    if not held_out:
        chosen = choose_held_out((canonical(pair.prompt) for pair in pairs), seed)
        held_out = [pair for pair in pairs if canonical(pair.prompt) in chosen]
    held = {canonical(pair.prompt) for pair in held_out}
    if not (train := [pair for pair in pairs if canonical(pair.prompt) not in held]):
        raise InputError("dpo.data has no prompt but those that are held out. Add pairs, or set eval.episodes = 0.")
    return train, list(held_out)


def _pair(entry: Entry, tools: Sequence[ToolSchema], *, has_prompts: bool) -> Pair:
    """If the data set `has_prompts`, a pair of texts must have one too."""
    entry.open_request()
    for names in (_CHOSEN, _REJECTED):
        if not entry.column(*names, filled=False):
            raise ValueError(f"there is no column {names[0]!r}. {suggest(names[0], entry.row)}")
    cells = [entry.take(*names) for names in (_CHOSEN, _REJECTED)]
    sides = [turns_of(cell, "assistant") for cell in cells]
    repeats = [bool(side) and role_of(side[0]) != "assistant" for side in sides]  # A side may begin with the prompt.
    prompt = None if all(repeats) else entry.question() or entry.take(*CONVERSATION)
    if prompt is None and not any(repeats) and not entry.pictures():
        if has_prompts:
            raise ValueError(f"{entry.column(*QUESTION, *CONVERSATION, filled=False) or 'prompt'!r} is empty")
        if column := _other_text(entry):
            raise ValueError(f"there is no `prompt`. If {column!r} holds it, rename that column; if not, remove it")
    opening = turns_of(prompt, "user") or (turns_of("", "user") if entry.pictures() else [])
    if opening and role_of(opening[-1]) == "assistant" and not all(repeats):
        raise ValueError("the prompt ends with an assistant message. End it with the one to be answered")
    first, second = (entry.conversation(s if whole else opening + s) for s, whole in zip(sides, repeats, strict=True))
    if column := entry.unshown(first if prompt or repeats[0] else second):
        raise ValueError(f"the text of {column!r} is not in the prompt. Put it there, or rename the column")
    offered = entry.tools(tools)
    if _is_raw_text(entry) and all(isinstance(part, str | None) for part in (prompt, *cells)):
        return _text_pair(entry.origin, prompt, *(cell or "" for cell in cells))
    for side in (first, second):  # A rejected reply may hold a wrong call, but no table's padding.
        drop_padding(side, offered)
    start = _shared(first, second)
    if not any(repeats):
        start = len(first) - len(messages_of(sides[0], entry.folder))
    if not start or (prompt is None and all(message["role"] == "system" for message in first[:start])):
        raise ValueError("chosen and rejected share no prompt. Give a `prompt`, or begin both with it")
    parts: dict[str, Any] = {"prompt": first[:start], "chosen": first[start:], "rejected": second[start:]}
    return Pair(origin=entry.origin, tools=offered, template_kwargs=entry.template_kwargs(), **parts)


def _is_raw_text(entry: Entry) -> bool:
    """TRL's own layout is continued as it is. With any column that is part of a chat, it is one."""
    chat_columns = (*SYSTEM, "history", "chathistory", *(() if entry.column("prompt") else QUESTION))
    return not (entry.column(*chat_columns, filled=False) or entry.column("tools", "functions") or entry.pictures())


def _text_pair(origin: str, prompt: str | None, chosen: str, rejected: str) -> Pair:
    if prompt is None:
        prompt = chosen[: _shared(chosen, rejected)].removesuffix(" ")
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    if not prompt and chosen and rejected:
        raise ValueError("chosen and rejected share no prompt. Name the column that holds it `prompt`")
    return Pair(origin=origin, prompt=prompt, chosen=chosen, rejected=rejected)


def _other_text(entry: Entry) -> str | None:
    """A column that may hold the question, which the words that both sides begin with would silently replace."""
    texts = (column for column, cell in entry.rest().items() if isinstance(cell, str) and cell.strip())
    return next((c for c in texts if not (_NOTES.fullmatch(c) or re.fullmatch(r"[\d.-]+", entry.row[c]))), None)


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


def _stored_pairs(run: RunFolder, tools: Sequence[ToolSchema]) -> Iterator[Pair]:
    for file in run.images.glob("*.png"):
        mark(file, files=True)
    for stage in dict.fromkeys(row["stage"] for row in run.metrics()):
        groups = defaultdict(list)
        for record in run.episodes(stage, "train"):
            if record["reward"] is not None:
                groups[record["step"], record["group"]].append(record)
        for (step, _), records in groups.items():
            worst, best = (pick(records, key=lambda record: record["reward"]) for pick in (min, max))
            if best["reward"] > worst["reward"]:
                sides: dict[str, Any] = {"chosen": list(_played(best)), "rejected": list(_played(worst))}
                yield Pair(origin=f"{run.path}, {stage} step {step}", prompt=best["opening"], tools=tools, **sides)


def _played(record: Record) -> Iterator[Message]:
    for turn in record["turns"]:
        calls = tuple(ToolCall(**call) for call in turn["calls"])
        unreadable = any(call.error or not isinstance(call.arguments, dict) for call in calls)
        yield (Reply(text=turn["raw"]) if unreadable else Reply(text=turn["text"], calls=calls)).message()
        yield from ({"role": "tool" if calls else "user", "content": result} for result in turn["results"])
