"""Pairs of a chosen and a rejected reply: from rows in TRL's layouts, or from the episodes of a run."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

from drillyard.core.episode import Message, Reply, ToolCall, ToolSchema
from drillyard.core.errors import InputError, suggest
from drillyard.core.images import digests_in, mark
from drillyard.core.seeds import derive
from drillyard.envs.conversations import messages_of
from drillyard.envs.schemas import tools_of
from drillyard.interop.datasets import canonical, named_rows, numbered, place_images
from drillyard.interop.trl.splits import HELD_OUT_SHARE, MOST_HELD_OUT
from drillyard.runs.folder import RunFolder
from drillyard.runs.records import Record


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
        rows = named_rows(key, source, split, typed=False) if isinstance(source, str) else numbered(key, source)
        pairs = [_pair(origin, row, source, tools) for origin, row in rows]
    if not pairs:
        raise InputError(f"{key} has no pairs. A run has one for each training group whose rewards differ.")
    return pairs


def split_pairs(pairs: Sequence[Pair], held_out: Sequence[Pair], seed: int) -> tuple[list[Pair], list[Pair]]:
    """To train on, and to evaluate. No prompt is on both sides. With none `held_out`, a tenth of the prompts are."""
    if not held_out:
        prompts = sorted({canonical(pair.prompt) for pair in pairs}, key=lambda key: derive(seed, "held out", key))
        chosen = set(prompts[: min(max(1, round(HELD_OUT_SHARE * len(prompts))), MOST_HELD_OUT)])
        held_out = [pair for pair in pairs if canonical(pair.prompt) in chosen]
    held = {canonical(pair.prompt) for pair in held_out}
    if not (train := [pair for pair in pairs if canonical(pair.prompt) not in held]):
        raise InputError("dpo.data has no prompt but those that are held out. Add pairs, or set eval.episodes = 0.")
    return train, list(held_out)


def _pair(origin: str, row: dict[str, Any], source: Any, tools: Sequence[ToolSchema]) -> Pair:
    for column in ("chosen", "rejected"):
        if column not in row:
            raise InputError(f"{origin}: there is no column {column!r}. {suggest(column, row)}")
    if row.get("prompt"):
        place_images(origin, row, source)
    else:
        sides = {column: dict(row) for column in ("chosen", "rejected")}
        for column, side in sides.items():
            place_images(origin, side, source, column)
            row[column] = side[column]
    prompt, chosen, rejected = (row.get(column) or "" for column in ("prompt", "chosen", "rejected"))
    if all(isinstance(part, str) for part in (prompt, chosen, rejected)) and not digests_in(prompt + chosen):
        if not prompt:
            prompt = chosen[: _shared(chosen, rejected)].removesuffix(" ")
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
        if not prompt and chosen and rejected:
            raise InputError(f"{origin}: chosen and rejected share no prompt. Name the column that holds it `prompt`.")
        return Pair(origin=origin, prompt=prompt, chosen=chosen, rejected=rejected)
    try:
        lead = _messages(prompt, "user")
        # Some data sets repeat the prompt at the head of each conversation.
        whole = [_messages(side, "assistant") for side in (chosen, rejected)]
        first, second = (side if side and side[0]["role"] != "assistant" else lead + side for side in whole)
        offered = tools if row.get("tools") is None else tools_of(row["tools"])
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin}: {error}.") from None
    start = len(lead) if lead and lead == first[: len(lead)] == second[: len(lead)] else _shared(first, second)
    if not start:
        raise InputError(f"{origin}: chosen and rejected share no prompt. Give a `prompt`, or begin both with it.")
    parts: dict[str, Any] = {"prompt": first[:start], "chosen": first[start:], "rejected": second[start:]}
    return Pair(origin=origin, tools=offered, template_kwargs=row.get("chat_template_kwargs"), **parts)


def _messages(value: Any, role: str) -> list[Message]:
    listed = [{"role": role, "content": value}] if isinstance(value, str) else value
    listed = [listed] if isinstance(listed, dict) else listed
    return messages_of({"messages": listed}, may_be_empty=True) if value else []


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
