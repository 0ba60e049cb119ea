"""The only episode loop. Training, evaluation and demonstrations all play through it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import SupportsIndex, TypeVar

from drillyard.core.background import wait_for
from drillyard.core.episode import Episode, Group, Message, Outcome, Stop, Task, Turn
from drillyard.core.errors import InputError, describe
from drillyard.core.seeds import derive
from drillyard.envs.base import Adapter
from drillyard.envs.session import EnvFactory, Session
from drillyard.rollout.policy import Policy

T = TypeVar("T")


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
        episodes = self.episodes(plays)
        return [Group(task=task, episodes=tuple(episodes[i * size : (i + 1) * size])) for i, task in enumerate(tasks)]

    def episodes(
        self, plays: Sequence[tuple[Task, int]], on_episode: Callable[[Episode], None] = lambda _: None
    ) -> list[Episode]:
        """An episode for each (task, player's seed), played concurrently and returned in order."""
        return wait_for(self._play_all(plays, on_episode))

    async def play(self, task: Task, seed: int) -> Episode:
        """A model's mistake is scored. An environment's failure is recorded, with no score. Anything else raises."""
        session = Session(self.make_env, task)
        opening: tuple[Message, ...] = ()
        turns: list[Turn] = []
        score = error = None
        try:
            opening = await _env(session.start())
            outcome = await self._take_turns(session, opening, turns, seed)
            if isinstance(session.env, Adapter):
                session.env.review(turns)
            score = await _env(session.score())
        except Stop as stop:
            outcome, error = stop.outcome, str(stop)
        finally:
            await _close(session)
        tools = session.schemas()
        return Episode(
            task=task, outcome=outcome, opening=opening, tools=tools, turns=tuple(turns), score=score, error=error
        )

    async def _take_turns(self, session: Session, heard: tuple[Message, ...], turns: list[Turn], seed: int) -> Outcome:
        player = self.policy.join(session, seed)
        if not isinstance(limit := self.max_turns or session.env.max_turns, SupportsIndex):
            raise InputError(f"{type(session.env).__name__}.max_turns must be a whole number, not {limit!r:.40}.")
        for _ in range(limit):
            try:
                turn = await player.act(heard)
            except Stop as stop:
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
                player = self.policy.join(session, derive(seed, "branch", len(turns)))
            if turn.cut:
                return Outcome.OUT_OF_TOKENS
            if session.env.done:
                return Outcome.FINISHED
        return Outcome.OUT_OF_TURNS

    async def _play_all(
        self, plays: Sequence[tuple[Task, int]], on_episode: Callable[[Episode], None]
    ) -> list[Episode]:
        slots = asyncio.Semaphore(self.concurrency)

        async def limited(task: Task, seed: int) -> Episode:
            async with slots:
                episode = await self.play(task, seed)
            on_episode(episode)
            return episode

        try:
            async with asyncio.TaskGroup() as group:
                running = [group.create_task(limited(task, seed)) for task, seed in plays]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [episode.result() for episode in running]


async def _close(session: Session) -> None:
    """To its end, even if another episode's failure cancels this one meanwhile."""

    async def quietly() -> None:
        with suppress(Exception):  # The verdict is in; a failure to tidy up does not change it.
            await session.close()

    closing = asyncio.create_task(quietly())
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
