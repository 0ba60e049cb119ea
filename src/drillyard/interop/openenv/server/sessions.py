"""The server's open sessions, and its limits on their number and idle time."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any
from uuid import uuid4

from drillyard.interop.openenv.server.catalogue import Catalogue
from drillyard.interop.openenv.server.session import ServerSession
from drillyard.interop.openenv.wire import Refused, Reset

# HTTP clients never say goodbye, so on a full server an episode that has been left this long gives way.
ABANDONED_SECONDS = 60.0


class SessionPool:
    """A session is known by a key, and is held by a WebSocket or else kept for HTTP requests that name it."""

    def __init__(self, catalogue: Catalogue, capacity: int, idle_seconds: float) -> None:
        self.catalogue, self.capacity, self.idle_seconds = catalogue, capacity, idle_seconds
        self.latest: str | None = None
        """The key of the last episode reset over HTTP."""
        self.hang_ups: dict[str, Callable[[], Awaitable[None]]] = {}
        """For each session that a WebSocket holds, how to end that."""
        self._sessions: dict[str, ServerSession] = {}

    def __len__(self) -> int:
        return len(self._sessions)

    def __contains__(self, key: object) -> bool:
        return key in self._sessions

    async def take(self, key: str | None = None) -> str:
        """Make a session, unless `key` has one already."""
        while key not in self._sessions:
            if len(self._sessions) < self.capacity:
                key = key or str(uuid4())
                self._sessions[key] = ServerSession(self.catalogue)
            else:
                await self.release(self._least_wanted())
        assert key is not None
        return key

    def find(self, key: object) -> ServerSession:
        if not isinstance(key, str) or key not in self._sessions:
            trouble = "There is no episode" if key is None else f"Episode {key!r:.60} is unknown or has expired"
            raise Refused(f"{trouble}. Send a reset first.", "SESSION_ERROR")
        return self._sessions[key]

    async def score_once(self, action: dict[str, Any]) -> dict[str, Any]:
        """One action as a whole episode, on the task last reset over HTTP or else on the first."""
        last = self._sessions[self.latest].task if self.latest in self._sessions else None
        session = self.find(key := await self.take())
        try:
            await session.reset(
                Reset(split=last.split, task_id=last.id, seed=last.seed, max_turns=1)
                if last
                else Reset(seed=0, max_turns=1)
            )
            return await session.step(action)
        finally:
            await self.release(key)

    async def release(self, key: str) -> None:
        hang_up = self.hang_ups.pop(key, None)
        if (session := self._sessions.pop(key, None)) is not None:
            await session.close()
        if hang_up is not None:
            await hang_up()

    async def release_all(self) -> None:
        await asyncio.gather(*map(self.release, list(self._sessions)))

    async def sweep(self) -> None:
        """Release idle sessions, for ever."""
        while True:
            await asyncio.sleep(min(self.idle_seconds / 4, 5.0))
            idle = [key for key, session in self._sessions.items() if session.idle_seconds() > self.idle_seconds]
            await asyncio.gather(*map(self.release, idle))

    def _least_wanted(self) -> str:
        spare = {
            key: (session.done, session.idle_seconds())
            for key, session in self._sessions.items()
            if key not in self.hang_ups and session.idle_seconds() > (0 if session.done else ABANDONED_SECONDS)
        }
        if not spare:
            raise Refused(f"All {self.capacity} sessions are in use. Try again soon.", "CAPACITY_REACHED")
        return max(spare, key=spare.__getitem__)
