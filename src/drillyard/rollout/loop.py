"""The only episode loop. Training, evaluation and demonstrations all play through it."""

import asyncio
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, SupportsIndex, TypeVar

from drillyard.core.background import wait_for
from drillyard.core.episode import Episode, Group, Message, Outcome, Stop, Task, Turn
from drillyard.core.errors import InputError, describe
from drillyard.core.seeds import derive
from drillyard.envs.base import WrapperEnv, tools_of
from drillyard.envs.configured import EnvFactory, configured
from drillyard.envs.requests import Refusal, Requester, options_of
from drillyard.envs.session import Session
from drillyard.rollout.policy import Player, Policy

T = TypeVar("T")

# A task, and the seed of its player.
Play = tuple[Task, int]


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """A policy in an environment. With no `max_turns`, the environment's own limit holds."""

    make_env: EnvFactory
    policy: Policy
    max_turns: int | None = None
    concurrency: int = 64

    def groups(self, tasks: Sequence[Task], size: int, seed: int) -> list[Group]:
        """`size` episodes of each task."""
        plays = [(task, derive(seed, slot, member)) for slot, task in enumerate(tasks) for member in range(size)]
        episodes = self.episodes(plays, group_size=size)
        return [
            Group(task=task, episodes=tuple(group)) for task, group in zip(tasks, _runs(episodes, size), strict=True)
        ]

    def episodes(
        self, plays: Sequence[Play], on_episode: Callable[[Episode], None] = lambda _: None, group_size: int = 1
    ) -> list[Episode]:
        """An episode for each play, played concurrently and returned in order. Each run of `group_size` is a group."""
        return wait_for(self._play_all(plays, on_episode, group_size))

    async def play(self, plays: Sequence[Play]) -> list[Episode]:
        """Episodes that are graded together, which is usually one.

        A model's mistake is scored. An environment's failure is recorded, with no score. Anything else raises.
        """
        main_thread = configured(self.make_env, plays[0][0]).main_thread
        before, episodes = main_thread.needed, await self._play(plays)
        # A call that turned out to need the main thread was broken off and repeated, so these start afresh.
        return episodes if main_thread.needed == before else await self._play(plays)

    async def _play(self, plays: Sequence[Play]) -> list[Episode]:
        sessions = [Session(self.make_env, task) for task, _ in plays]
        try:
            episodes = await _all(self._act(session, *play) for session, play in zip(sessions, plays, strict=True))
            ended = [session for session, episode in zip(sessions, episodes, strict=True) if episode.error is None]
            if ended[1:]:
                try:
                    await _env(ended[0].grade(ended))
                except Stop as stop:
                    warnings.warn(f"A group's episodes are graded one at a time: {stop}.", stacklevel=1)
            return await _all(map(_scored, sessions, episodes))
        finally:
            await _close(sessions)

    async def _act(self, session: Session, task: Task, seed: int) -> Episode:
        opening: list[Message] = []
        turns: list[Turn] = []
        error = None
        try:
            opening += await _env(session.start())
            outcome = await self._take_turns(session, opening, turns, seed)
            if isinstance(session.env, WrapperEnv):
                session.env.review(turns)
        except Stop as stop:
            outcome, error = stop.outcome, str(stop)
        tools = session.schemas()
        return Episode(task=task, outcome=outcome, opening=tuple(opening), tools=tools, turns=tuple(turns), error=error)

    async def _take_turns(self, session: Session, opening: list[Message], turns: list[Turn], seed: int) -> Outcome:
        player, heard = self.policy.join(session, seed), tuple(opening)
        if not isinstance(limit := self.max_turns or session.env.max_turns, SupportsIndex):
            raise InputError(f"{type(session.env).__name__}.max_turns must be a whole number, not {limit!r:.40}.")
        out_of_tokens = False
        for left in reversed(range(limit)):
            options = options_of(session.env)
            try:
                turn = await player.act(heard)
            except Stop as stop:
                refused = isinstance(stop, Refusal) or (stop.outcome == Outcome.PROMPT_TOO_LONG and not turns)
                if refused and isinstance(session.env, Requester):
                    heard = await _refuse(session, session.env, stop, opening, turns)
                    if not (turns or (heard and left)):
                        raise  # The model never got to play.
                    if not heard:
                        return Outcome.FINISHED
                    player = self._branch(session, seed, len(turns))
                    continue
                if stop.outcome in (Outcome.OUT_OF_TURNS, Outcome.OUT_OF_TOKENS):
                    return stop.outcome
                if turns and stop.outcome == Outcome.PROMPT_TOO_LONG:  # That of a later branch.
                    return Outcome.OUT_OF_TOKENS
                raise
            turns.append(turn)  # Kept even if the environment now fails, to show what caused it.
            response = await _env(session.take(turn))
            heard = response.messages
            reward = await _env(session.reward_so_far()) - sum(earlier.reward for earlier in turns)
            turns[-1] = replace(
                turn, results=heard, well_formed=response.well_formed, reward=reward, restart=response.restarts
            )
            if response.restarts:
                player = self._branch(session, seed, len(turns))
            out_of_tokens |= turn.cut and not (options and options.limited(turn))
            if session.env.done or (out_of_tokens and options is None):
                return Outcome.OUT_OF_TOKENS if out_of_tokens else Outcome.FINISHED
        return Outcome.OUT_OF_TURNS

    def _branch(self, session: Session, seed: int, turns: int) -> Player:
        """A player for a conversation that starts afresh. A request with a seed gets the same answer in any branch."""
        seeded = (options := options_of(session.env)) and options.seed is not None
        return self.policy.join(session, seed if seeded else derive(seed, "branch", turns))

    async def _play_all(self, plays: Sequence[Play], on_episode: Callable[[Episode], None], size: int) -> list[Episode]:
        slots, queue = asyncio.Semaphore(self.concurrency), asyncio.Lock()

        async def limited(together: Sequence[Play]) -> list[Episode]:
            async with AsyncExitStack() as held:
                async with queue:  # Or two groups might each hold half of what they need.
                    for _ in together[: self.concurrency]:
                        await held.enter_async_context(slots)
                return await self.play(together)

        async def group(members: Sequence[Play]) -> list[Episode]:
            env = configured(self.make_env, members[0][0])
            together = 1 if not env.compares else size if env.stateless else self.concurrency
            episodes = list(chain(*await _all(map(limited, _runs(members, together)))))
            for judge in env.judges:
                judged = await judge.grade(episodes)
                episodes = [replace(e, score=e.score and env.thresholded(e.score)) for e in judged]
            for episode in episodes:
                on_episode(episode)
            return episodes

        return list(chain(*await _all(map(group, _runs(plays, size)))))


async def _refuse(
    session: Session, env: Requester, why: Stop, opening: list[Message], turns: list[Turn]
) -> tuple[Message, ...]:
    """A request that is refused is no turn. The next, if there is one, takes its place in the episode's record."""
    heard = await _env(session.call("the agent", env.refuse, why))
    session.tools = tools_of(env)
    if turns:
        turns[-1] = replace(turns[-1], results=heard, restart=bool(heard))
    elif heard:
        opening[:] = heard
    return heard


async def _scored(session: Session, episode: Episode) -> Episode:
    try:
        return replace(episode, score=await _env(session.score())) if episode.error is None else episode
    except Stop as stop:
        return replace(episode, outcome=stop.outcome, error=str(stop))


def _runs(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


async def _all(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """At once. The first to fail cancels the rest."""
    if len(work := list(work)) == 1:
        return [await work[0]]
    try:
        async with asyncio.TaskGroup() as group:
            running = list(map(group.create_task, work))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [each.result() for each in running]


async def _close(sessions: Sequence[Session]) -> None:
    """To the end, even if another episode's failure cancels these meanwhile. Their own failure changes no verdict."""
    closing = asyncio.gather(*(session.close() for session in sessions), return_exceptions=True)
    try:
        await asyncio.shield(closing)
    finally:
        await closing


async def _env(step: Awaitable[T]) -> T:
    """Await the environment, and mark an exception as its failure."""
    try:
        return await step
    except Exception as error:
        raise Stop(Outcome.ENV_ERROR, describe(error)) from error
