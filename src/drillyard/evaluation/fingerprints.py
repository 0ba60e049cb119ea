"""Fingerprints: short hashes of what a task or a conversation shows a model, whatever its id or seed."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from operator import attrgetter
from random import Random
from typing import Any, NamedTuple

from drillyard.core.episode import Episode, Message, Reply, Task, ToolCall, text_of
from drillyard.envs.base import defines, random_arguments
from drillyard.envs.session import Session
from drillyard.envs.tools import Tool
from drillyard.evaluation.audit.probes import MOST_TURNS, Limited, Replaying, Watching
from drillyard.interop.datasets import canonical
from drillyard.interop.sources import Source
from drillyard.rollout.loop import Play, Rollout
from drillyard.rollout.policy import Player, Policy
from drillyard.rollout.scripted import ScriptedPolicy

_MOST_TOOLS, _MOST_WORDS = 6, 16
_RANDOM_TURNS = 6


class Prompt(NamedTuple):
    """The fingerprints of the first `length` messages: of their text without the system prompt, and with it."""

    length: int
    text: str
    with_system: str


def prompts_of(messages: Sequence[Message]) -> Iterator[Prompt]:
    """What came before each of the assistant's messages, and then the whole. Case and spacing do not count."""
    text = system = ""
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            yield Prompt(place, text, _hash(text, system))
        words = " ".join(text_of(message).casefold().split())
        if message["role"] in ("system", "developer"):
            system += words
        else:
            text = _hash(text, message["role"], words)
    yield Prompt(len(messages), text, _hash(text, system))


def prompt_of(opening: str | Sequence[Message]) -> Prompt:
    *_, whole = prompts_of(as_messages(opening))
    return whole


def key_for(prompts: Iterable[Prompt]) -> Callable[[Prompt], str]:
    """Which fingerprint to compare by. A system prompt counts only where two of `prompts` differ in nothing else."""
    distinct = {prompt.with_system: prompt.text for prompt in prompts}
    return attrgetter("with_system" if len(set(distinct.values())) < len(distinct) else "text")


def as_messages(prompt: str | Sequence[Message], role: str = "user") -> Sequence[Message]:
    return [{"role": role, "content": prompt}] if isinstance(prompt, str) else prompt


def row_prompt(row: Mapping[str, Any]) -> Prompt:
    system = [{"role": "system", "content": row["system"]}] if isinstance(row.get("system"), str) else []
    return prompt_of([*system, *as_messages(row["prompt"])])


class Fingerprints:
    """Those of one environment's tasks, each worked out when first needed. Unless it may `play`, it only resets."""

    def __init__(self, source: Source, *, play: bool = True, concurrency: int = 64) -> None:
        self.source = source
        self.may_play = (play or source.built_in) and not source.only_prompts
        self._concurrency = concurrency
        self._openings: dict[str, Prompt | None] = {}
        self._tool_counts: dict[str, int] = {}
        self._plays: dict[str, str] = {}

    def openings(self, tasks: Sequence[Task]) -> list[Prompt | None]:
        """None for a task that does not start."""
        new = [task for task in tasks if task.id not in self._openings]
        if self.source.only_prompts:
            self._openings |= {task.id: row_prompt(task.data) for task in new}
        else:
            for episode in self.episodes(Watching(), [(task, 0) for task in new]):
                self._openings[episode.task.id] = prompt_of(episode.opening) if episode.opening else None
                self._tool_counts[episode.task.id] = len(episode.tools)
        return [self._openings[task.id] for task in tasks]

    def plays(self, tasks: Sequence[Task]) -> list[str | None]:
        """What tells apart tasks that open alike: the oracle's episode, or else those of fixed probes.

        Rewards do not count, since noise in one would make every task seem new.
        """
        if not self.may_play:
            return [None] * len(tasks)
        if self.source.built_in:  # Their data says which problem a task is, or else their seed does.
            return [task.data.get("prompt_hash") or canonical([task.seed, task.data]) for task in tasks]
        self.openings(new := list({task.id: task for task in tasks if task.id not in self._plays}.values()))
        if defines(self.source.probe, "oracle"):
            episodes = self.episodes(Limited(ScriptedPolicy("oracle"), MOST_TURNS), [(task, 0) for task in new])
        else:
            episodes = self.episodes(Limited(ScriptedPolicy("random"), _RANDOM_TURNS), [(task, 0) for task in new])
            tries = [(task, tool) for task in new for tool in range(min(self._tool_counts[task.id], _MOST_TOOLS))]
            episodes += self.episodes(_TryingWords(), tries)
        seen: dict[str, list[object]] = defaultdict(list)
        for episode in episodes:
            seen[episode.task.id] += [[t.reply.message(), [*map(text_of, t.results)]] for t in episode.turns]
        self._plays |= {task.id: _hash(canonical(seen[task.id])) for task in new}
        return [self._plays[task.id] for task in tasks]

    def episodes(self, policy: Policy, plays: Sequence[Play]) -> list[Episode]:
        make_env = self.source.make_env.without_models()
        return Rollout(make_env=make_env, policy=policy, concurrency=self._concurrency).episodes(plays) if plays else []


@dataclass(frozen=True)
class _TryingWords:
    """Calls one tool, which the seed picks, with each word of the opening. That gets through most look-ups."""

    def join(self, session: Session, seed: int) -> Player:
        tools = list(session.tools.values())
        shown = " ".join(text_of(message)[:2000] for message in session.transcript if message["role"] != "system")
        words = list(dict.fromkeys(re.findall(r"[\w#@.-]*\w", shown)))[:_MOST_WORDS] or [""]
        calls = [_call(tools[seed % len(tools)], word, number) for number, word in enumerate(words)] if tools else []
        distinct = tuple({repr(call): call for call in calls}.values())
        return Replaying([[Reply(calls=distinct)]]).join(session, 0)


def _call(tool: Tool, word: str, number: int) -> ToolCall:
    arguments = random_arguments(tool, Random(number))
    for name, value in arguments.items():
        if "enum" not in canonical(tool.parameters.get("properties", {}).get(name)):
            swaps = {str: word, int: int(word) if word.isdecimal() and len(word) < 10 else number}
            arguments[name] = swaps.get(type(value), value)
    return ToolCall(name=tool.name, arguments=arguments)


def _hash(*parts: str) -> str:
    return blake2b("\0".join(parts).encode(errors="replace"), digest_size=8).hexdigest()
