"""What environments behind a URL have in common."""

import math
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from time import monotonic
from typing import Any

from drillyard.core.errors import RunError
from drillyard.envs.base import WrapperEnv
from drillyard.envs.tools import Tool
from drillyard.interop.openenv.address import Address
from drillyard.interop.openenv.client.connection import Connection, Refusal, run

_QUICK_RESET_SECONDS = 2.0
_MOST_RESETS = 20


class RemoteEnv(WrapperEnv):
    """One episode, whose steps are all in one session. If the session is lost the episode fails, and is excluded."""

    timeout = math.inf  # The connection limits each answer, and time spent queueing is nobody's fault.
    patience: float | None = None  # Seconds to queue at a full server, in place of the connection's own limits.

    def __init__(self, address: Address, seconds: float) -> None:
        self._address, self._connection = address, Connection(address, seconds)
        self._resets_quickly = False
        self._before_next_step: Callable[[], Awaitable[None]] | None = None
        self.tools: dict[str, Tool] = {}

    @property
    def has_few_sessions(self) -> bool:
        """Whether any episode so far has had to queue for one."""
        return self._connection.scarce

    async def close(self) -> None:
        await run(self._connection.close())

    async def _begin(self, options: dict[str, Any]) -> dict[str, Any]:
        await run(self._connection.open(self.patience))
        started, answer = monotonic(), await self._reset(options)
        self._resets_quickly = monotonic() - started < _QUICK_RESET_SECONDS
        return answer

    async def _reset(self, options: dict[str, Any]) -> dict[str, Any]:
        return await run(self._connection.ask("reset", options))

    def _should_share(self) -> bool:
        """Whether more resets are worth a free session. A caller that sets `patience` cannot wait in a step."""
        return self.has_few_sessions and self._resets_quickly and self.patience is None

    async def _release_until_first_step(self, options: dict[str, Any], same: Callable[[dict[str, Any]], bool]) -> None:
        """Free the session while the model writes its first valid action, so that other episodes share its batches.

        No step has been taken, so any reset whose answer is the `same` as the first is as good as that one.
        """

        async def take_another() -> None:
            self._connection = Connection(self._address, self._connection.seconds)
            try:
                await run(self._connection.open())
                for _ in range(_MOST_RESETS):
                    if same(await self._reset(options)):
                        return
            except Refusal as refusal:  # It must not pass for a refusal of the model's action.
                raise RunError(f"the server failed to reset: {refusal}") from None
            raise RunError("the server's reset does not give the same task for the same seed")

        await self.close()
        self._before_next_step = take_another

    async def _ask(self, action: dict[str, Any]) -> dict[str, Any]:
        if (prepare := self._before_next_step) is not None:
            self._before_next_step = None
            await prepare()
        return await run(self._connection.ask("step", action))

    async def _list_tools(self, call: Callable[..., Awaitable[str]], given: Mapping[str, Any] | None = None) -> None:
        """Offer the server's tools. One runs as `call(name, **arguments)`, and the server checks the arguments.

        `given` holds, by name, the schemas of those that came with the task, as their author wrote them.
        """
        for listed in (await self._ask({"type": "list_tools"}))["observation"]["tools"]:
            name = listed["name"]
            self.tools[name] = Tool(
                name=name,
                description=listed.get("description") or "",
                parameters=listed.get("input_schema") or listed.get("inputSchema") or {"type": "object"},
                run=partial(call, name),
                given=(given or {}).get(name),
            )
