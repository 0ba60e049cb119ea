"""A session for callers that cannot start an episode again, because its player is someone else's program."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from drillyard.core.episode import Message, Score, Task, Turn
from drillyard.core.errors import RunError
from drillyard.envs.base import Response
from drillyard.envs.configured import EnvFactory
from drillyard.envs.session import Session

T = TypeVar("T")


class ReplayingSession(Session):
    """A call that turns out to need the main thread is broken off, and may leave its environment half changed.

    So that environment is replaced by a new one, which is brought to the same point by the turns so far.
    """

    def __init__(self, make_env: EnvFactory, task: Task) -> None:
        super().__init__(make_env, task)
        self._done: list[Callable[[], Awaitable[object]]] = []

    async def start(self) -> tuple[Message, ...]:
        return await self._whole(super().start)

    async def take(self, turn: Turn) -> Response:
        return await self._whole(partial(super().take, turn))

    async def reward_so_far(self) -> float:
        return await self._whole(super().reward_so_far)

    async def score(self) -> Score:
        return await self._whole(super().score)

    async def _whole(self, step: Callable[[], Awaitable[T]]) -> T:
        shown = list(self.transcript)
        try:
            result = await step()
        except Exception:
            if not self._worker.broke_off:
                raise
        if self._worker.broke_off:
            await self._replay(shown)
            result = await step()
        self._done.append(step)
        return result

    async def _replay(self, shown: list[Message]) -> None:
        with suppress(Exception):  # A failure to tidy up changes no verdict.
            await self.close()
        self._begin()
        for step in self._done:
            await step()
        if self.transcript != shown:
            raise RunError("it sets an alarm, so it was played again, and went another way. Set main_thread = True")
