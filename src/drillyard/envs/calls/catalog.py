"""From logs to tasks: one for each of the assistant's turns, with whole conversations held out."""

import hashlib
import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drillyard.core.call_shapes import attempts_a_call
from drillyard.core.episode import Message, Split, Task, text_of
from drillyard.core.errors import InputError, suggest
from drillyard.core.held_out import conversation_names, held_out_count
from drillyard.core.schema import arguments_of
from drillyard.core.textfile import stamp
from drillyard.envs.calls.grading import Expected
from drillyard.envs.logs import Conversation, read_log
from drillyard.envs.rows import field, plain_name
from drillyard.envs.skips import report_skips

_LOADING = threading.Lock()
_LOADED: dict[tuple[Path | None, Path | None], tuple[object, "Catalog"]] = {}


@dataclass(frozen=True, kw_only=True, slots=True)
class LoggedTurn:
    """The assistant's message at `place` in a conversation.

    Hashes name it: `opening` of the tools and the system prompt, `prompt` of the tools and all messages before it,
    and `key` of those and itself. `said` is `key` without tools or system messages, which may change from one request
    of a conversation to the next, as when they hold the time.
    """

    conversation: Conversation
    place: int
    expected: Sequence[Expected]
    opening: str
    prompt: str
    key: str
    said: str

    @property
    def message(self) -> Message:
        return self.conversation.messages[self.place]


@dataclass(frozen=True, kw_only=True)
class Catalog:
    tasks: Mapping[Split, Sequence[Task]]
    turns: Mapping[str, LoggedTurn]
    """By the task's id."""


def load_catalog(data: Path | None, eval_data: Path | None, *, current: bool) -> Catalog:
    """The files are read once. One that has changed since is read again only if the catalog must be `current`.

    So a run keeps its tasks, even while a server appends to the log.
    """
    with _LOADING:
        files, stamps = (data, eval_data), [stamp(path) for path in (data, eval_data) if path]
        if files not in _LOADED or (current and _LOADED[files][0] != stamps):
            _LOADED[files] = stamps, _load(data, eval_data)
        return _LOADED[files][1]


def _load(data: Path | None, eval_data: Path | None) -> Catalog:
    train = _conversations(data) if data else {}
    held_out = _conversations(eval_data) if eval_data else _take_held_out(train, data)
    tasks: dict[Split, list[Task]] = {"train": [], "eval": []}
    turns: dict[str, LoggedTurn] = {}
    unseen = {name for held in held_out.values() for turn in held for name in (turn.prompt, turn.said)}
    splits: dict[Split, dict[str, list[LoggedTurn]]] = {"eval": held_out, "train": train}
    for split, conversations in splits.items():
        skips, seen = [], set[str]()
        for cluster, turn in ((name, turn) for name, held in conversations.items() for turn in held):
            if reason := _unusable(turn, seen, unseen if split == "train" else set()):
                skips.append((reason, turn.conversation.origin))
            else:
                task = _task(turn, split, cluster)
                tasks[split].append(task)
                turns[task.id] = turn
            seen.add(turn.key)
        what = "training turns" if split == "train" else "held-out turns"
        report_skips("calls", skips, len(skips) + len(tasks[split]), what)
    return Catalog(tasks=tasks, turns=turns)


def _unusable(turn: LoggedTurn, seen: set[str], held_out: set[str]) -> str | None:
    if turn.key in seen:
        return "it repeats a turn of an earlier line"
    if turn.prompt in held_out or turn.said in held_out:
        return "the same request is held out"
    if turn.place == 0:
        return "the assistant speaks first, so there is nothing to answer"
    names = [tool["function"]["name"] for tool in turn.conversation.tools]
    if not turn.expected and attempts_a_call(text_of(turn.message), names):
        return "the reply makes no call, but its text is shaped like one"
    return None


def _task(turn: LoggedTurn, split: Split, cluster: str) -> Task:
    columns = {name: value for name, value in turn.conversation.columns.items() if plain_name(name) != "accepted"}
    expects = ("no call", "one call", "several calls")[min(len(turn.expected), 2)]
    data = {"expects": expects} | columns | {"shared_prefix": turn.opening, "prompt_hash": turn.prompt}
    line = turn.conversation.origin.rpartition(" ")[2]
    return Task(id=f"{line}-{turn.key[:12]}", split=split, cluster=cluster, data=data)


def _conversations(path: Path) -> dict[str, list[LoggedTurn]]:
    """The turns that are taught, by the name of their conversation."""
    hashed_tools: dict[int, str] = {}
    lines = [turns for conversation in read_log(path) if (turns := list(_turns(conversation, hashed_tools)))]
    names = conversation_names([[turn.said for turn in turns] for turns in lines], [turns[-1].key for turns in lines])
    conversations: dict[str, list[LoggedTurn]] = {}
    for name, turns in zip(names, lines, strict=True):
        conversations.setdefault(name, []).extend(turn for turn in turns if turn.message.get("weight") != 0)
    return conversations


def _take_held_out(conversations: dict[str, list[LoggedTurn]], path: Path | None) -> dict[str, list[LoggedTurn]]:
    """Names are hashes of content, so the choice does not depend on the order of the lines."""
    if len(conversations) < 2:
        raise InputError(f"{path} has one conversation, so none can be held out. Add more, or give eval_data.")
    return {name: conversations.pop(name) for name in sorted(conversations)[: held_out_count(len(conversations))]}


def _turns(conversation: Conversation, hashed_tools: dict[int, str]) -> Iterator[LoggedTurn]:
    """`hashed_tools` remembers each schema by its identity, since the lines of a log share them."""
    for tool in conversation.tools:
        if id(tool) not in hashed_tools:
            hashed_tools[id(tool)] = _hash(json.dumps(tool, sort_keys=True))
    key = opening = _hash(json.dumps([hashed_tools[id(tool)] for tool in conversation.tools]))
    said, expected = "", iter(_expected(conversation))
    for place, message in enumerate(conversation.messages):
        calls = [call["function"] for call in message.get("tool_calls", ())]
        content = json.dumps([message["role"], text_of(message), calls], sort_keys=True)
        prompt, key = key, _hash(key + content)
        if message["role"] != "system":
            said = _hash(said + content)
        elif place == 0:
            opening = key
        if message["role"] == "assistant":
            own = [next(expected) for _ in calls]
            yield LoggedTurn(
                conversation=conversation, place=place, expected=own, opening=opening, prompt=prompt, key=key, said=said
            )


def _expected(conversation: Conversation) -> list[Expected]:
    """The column `accepted` has an object for each of the conversation's calls, in order."""
    calls = [call["function"] for message in conversation.messages for call in message.get("tool_calls", ())]
    accepted = field(conversation.columns, "accepted") or [{}] * len(calls)
    if not (isinstance(accepted, list) and len(accepted) == len(calls) and all(map(_lists_values, accepted))):
        raise InputError(
            f"{conversation.origin}: `accepted` must list an object for each of the {len(calls)} calls, in order, "
            'such as [{"city": ["NYC", "New York"]}].'
        )
    for call, others in zip(calls, accepted, strict=True):
        if others:
            schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in conversation.tools}
            known = {*arguments_of(schemas.get(call["name"])), *call["arguments"]}
            if unknown := min(others.keys() - known, default=None):
                raise InputError(
                    f"{conversation.origin}: `accepted` names {unknown!r:.60}, which {call['name']} does not take. "
                    f"{suggest(unknown, known)}"
                )
    return [
        Expected(name=call["name"], arguments=call["arguments"], accepted=others)
        for call, others in zip(calls, accepted, strict=True)
    ]


def _lists_values(entry: Any) -> bool:
    return isinstance(entry, dict) and all(isinstance(values, list) for values in entry.values())


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()
