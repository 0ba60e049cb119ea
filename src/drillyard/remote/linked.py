"""What environments behind a URL have in common."""

import math
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from drillyard.envs.base import Env
from drillyard.envs.tools import Tool
from drillyard.remote.address import Address
from drillyard.remote.link import Link, run


class LinkedEnv(Env):
    """One episode in one session. If the session is lost the episode fails, and is excluded."""

    timeout = math.inf  # The link limits each answer, and time spent queueing is nobody's fault.
    patience: float | None = None  # Seconds to queue at a full server, in place of the link's own limits.

    def __init__(self, address: Address, seconds: float) -> None:
        self._link = Link(address, seconds)
        self._offered: dict[str, Tool] = {}

    async def close(self) -> None:
        await run(self._link.close())

    def _tools(self) -> Mapping[str, Tool]:
        return self._offered

    async def _begin(self, options: dict[str, Any]) -> dict[str, Any]:
        await run(self._link.open(self.patience))
        return await run(self._link.ask("reset", options))

    async def _ask(self, action: dict[str, Any]) -> dict[str, Any]:
        return await run(self._link.ask("step", action))

    async def _list_tools(self, call: Callable[..., Awaitable[str]]) -> None:
        """Offer the server's tools. One runs as `call(name, **arguments)`, and the server checks the arguments."""
        for listed in (await self._ask({"type": "list_tools"}))["observation"]["tools"]:
            name = listed["name"]
            self._offered[name] = Tool(
                name=name,
                description=listed.get("description") or "",
                parameters=listed.get("input_schema") or listed.get("inputSchema") or {"type": "object"},
                run=partial(call, name),
            )
