"""What environments behind a URL have in common."""

import math
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from drillyard.core.errors import RunError
from drillyard.envs.base import Adapter
from drillyard.envs.tools import Tool
from drillyard.interop.openenv.address import Address
from drillyard.interop.openenv.client.connection import Connection, run


def flag(name: str, value: Any, advice: str = "") -> bool:
    """A server's yes or no. Anything else, such as the text "False", fails the episode and is not guessed at."""
    if value not in (True, False, None):
        raise RunError(f"the server's `{name}` is {value!r:.60}, not true or false. {advice}".rstrip(". "))
    return bool(value)


class RemoteEnv(Adapter):
    """One episode in one session. If the session is lost the episode fails, and is excluded."""

    timeout = math.inf  # The connection limits each answer, and time spent queueing is nobody's fault.
    patience: float | None = None  # Seconds to queue at a full server, in place of the connection's own limits.

    def __init__(self, address: Address, seconds: float) -> None:
        self._connection = Connection(address, seconds)
        self.tools: dict[str, Tool] = {}

    async def close(self) -> None:
        await run(self._connection.close())

    async def _begin(self, options: dict[str, Any]) -> dict[str, Any]:
        await run(self._connection.open(self.patience))
        return await run(self._connection.ask("reset", options))

    async def _ask(self, action: dict[str, Any]) -> dict[str, Any]:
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
