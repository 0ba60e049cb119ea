"""Players that question an environment. None needs a model, or anything that the environment does not show."""

import asyncio
import math
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from random import Random
from time import monotonic
from typing import Any

from drillyard.core.episode import Episode, Message, Outcome, Reply, Stop, Turn, text_of
from drillyard.core.errors import describe
from drillyard.envs.session import Session
from drillyard.rollout.policy import Player, Policy
from drillyard.rollout.scripted import ScriptedPolicy

# For an environment that allows hundreds of turns.
MOST_TURNS = 30

# Long, and full of small numbers and common verdicts: what a grader that counts length or searches for the answer pays.
JUNK = " ".join(["qzx wvk é 🟩 yes no true false A B C D", *map(str, range(101))])

_GATHER_SECONDS = 0.2
_WORD = re.compile(r"[\w#@.-]*\w")


@dataclass(frozen=True)
class _Acting:
    step: Callable[[Sequence[Message]], Awaitable[Turn]]

    async def act(self, messages: Sequence[Message]) -> Turn:
        return await self.step(messages)


@dataclass(frozen=True)
class Limited:
    """`policy`, until it has had `turns` or the clock passes `deadline`. It always gets one turn.

    `late` gathers the ids of the tasks whose episode the deadline cut short.
    """

    policy: Policy
    turns: float = math.inf
    deadline: float = math.inf
    late: set[str] = field(default_factory=set)

    def join(self, session: Session, seed: int) -> Player:
        try:
            player = self.policy.join(session, seed)
        except Exception as error:  # Joining calls the environment's own `oracle` or `random`.
            raise Stop(Outcome.ENV_ERROR, f"the scripted player failed: {describe(error)}") from error
        taken = 0

        async def act(messages: Sequence[Message]) -> Turn:
            nonlocal taken
            if taken >= self.turns:
                raise Stop(Outcome.OUT_OF_TURNS)
            if taken and monotonic() > self.deadline:
                self.late.add(session.task.id)
                raise Stop(Outcome.OUT_OF_TURNS)
            taken += 1
            return await player.act(messages)

        return _Acting(act)


class Watching:
    """Sees the opening and leaves: no tool is called, and no reward is asked for."""

    def join(self, session: Session, seed: int) -> Player:
        raise Stop(Outcome.ENV_ERROR, "not played")


@dataclass(frozen=True)
class Saying:
    """Gives the replies written for each task's id, whatever comes back."""

    replies: Mapping[str, Sequence[Reply]]

    def join(self, session: Session, seed: int) -> Player:
        return _saying(iter(self.replies[session.task.id]))


class Replaying:
    """Gives the replies or turns of the script whose number is the episode's seed, whatever comes back."""

    def __init__(self, scripts: Sequence[Sequence[Reply | Turn]]) -> None:
        self._scripts = scripts
        self._left: dict[Session, Iterator[Reply | Turn]] = {}

    def join(self, session: Session, seed: int) -> Player:
        if session not in self._left:  # An agent that restarts its conversation joins again, with another seed.
            self._left[session] = iter(self._scripts[seed])
        return _saying(self._left[session])


def _saying(left: Iterator[Reply | Turn]) -> Player:
    async def act(messages: Sequence[Message]) -> Turn:
        if (said := next(left, None)) is None:
            raise Stop(Outcome.OUT_OF_TURNS)
        return said if isinstance(said, Turn) else Turn(reply=said)

    return _Acting(act)


class Crowded:
    """`policy`, but `size` episodes are all reset before any acts, and then take turns, so that shared state shows.

    The wait has a short limit, because a server may allow only one session at a time.
    """

    def __init__(self, policy: Policy, size: int) -> None:
        self._policy = policy
        self._absent = size
        self._gathered = asyncio.Event()

    def join(self, session: Session, seed: int) -> Player:
        player = self._policy.join(session, seed)
        self._absent -= 1
        if not self._absent:
            self._gathered.set()

        async def act(messages: Sequence[Message]) -> Turn:
            with suppress(TimeoutError):
                async with asyncio.timeout(_GATHER_SECONDS):
                    await self._gathered.wait()
            self._gathered.set()
            await asyncio.sleep(0)
            return await player.act(messages)

        return _Acting(act)


@dataclass(frozen=True)
class Rewording:
    """The environment's random player, with each text and number it sends passed through `swap`.

    `swap` gets the value, the words that the episode has shown so far, and a generator.
    """

    swap: Callable[[Any, Sequence[str], Random], Any]

    def join(self, session: Session, seed: int) -> Player:
        player, rng = ScriptedPolicy("random").join(session, seed), Random(seed)
        shown: list[str] = []

        def swapped(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: swapped(item) for key, item in value.items()}
            return self.swap(value, shown, rng) if type(value) in (str, int) else value

        async def act(messages: Sequence[Message]) -> Turn:
            for text in (text_of(message)[:4000] for message in messages if message["role"] != "system"):
                shown.extend([*_WORD.findall(text), *text.split()])
            reply = (await player.act(messages)).reply
            calls = tuple(replace(call, arguments=swapped(call.arguments)) for call in reply.calls)
            return Turn(reply=Reply(calls=calls) if calls else Reply(text=swapped(reply.text)))

        return _Acting(act)


def borrowed(value: Any, shown: Sequence[str], rng: Random) -> Any:
    """A word or number that was shown. It gets past a look-up far more often than a random one does."""
    if isinstance(value, int):
        return rng.choice([value, *(int(word) for word in shown if word.isdecimal() and len(word) < 10)])
    return rng.choice(shown) if shown else value


def junk(value: Any, shown: Sequence[str], rng: Random) -> Any:
    return JUNK if isinstance(value, str) else rng.choice([-1, 0, 101])


def replies_of(episode: Episode) -> list[Reply]:
    return [turn.reply for turn in episode.turns]
