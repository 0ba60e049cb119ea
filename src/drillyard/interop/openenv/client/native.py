"""The client of `drillyard serve`. Its episodes are the same as in-process ones."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from random import Random
from typing import Any
from urllib.parse import quote

from drillyard.core.episode import Message, Split, Task, Turn
from drillyard.core.errors import InputError, RunError
from drillyard.core.images import mark
from drillyard.core.verdict import as_solved
from drillyard.envs.base import Response, Script, WholeTurnEnv
from drillyard.envs.configured import EnvFactory
from drillyard.envs.tools import BadCall
from drillyard.interop.openenv.address import Address
from drillyard.interop.openenv.client.base import RemoteEnv
from drillyard.interop.openenv.client.connection import start
from drillyard.interop.openenv.wire import PROTOCOL, WholeTurn, sendable


def factory(address: Address, metadata: Mapping[str, Any], arguments: Mapping[str, Any]) -> EnvFactory:
    facts = metadata["drillyard"]
    if not isinstance(facts, dict) or facts.get("protocol") != PROTOCOL:
        raise InputError(f"{address.http} runs another version of drillyard. Install the same one at both ends.")
    if arguments:
        raise InputError(
            f"{address.http} takes its arguments when it starts: give {', '.join(arguments)} to `drillyard serve`."
        )

    @cache
    def tasks(split: Split) -> Sequence[Task]:
        path = f"/{quote(metadata['name'])}/tasks"
        status, found = address.fetch(path, {"split": split}, seconds=_patience(facts["timeout"]))
        if status != 200:
            raise InputError(f"{address.http} did not list its {split} tasks. {found.get('detail', f'HTTP {status}')}")
        return [Task(**task) for task in found["tasks"]]

    kind = NativeTurns if facts["whole_turns"] else NativeDialogue if facts["replies"] else NativeEnv
    return partial(kind, address, facts, tasks)


def _patience(timeout: float) -> float:
    """The server enforces `timeout` on each of a step's calls: the tool, `reward` and `close`."""
    return 3 * timeout + 60


def _keeping_images(seen: dict[str, Any]) -> dict[str, Any]:
    for url in seen.get("images", {}).values():
        mark(url)
    return seen


class NativeEnv(RemoteEnv):
    def __init__(self, address: Address, facts: Mapping[str, Any], tasks: Callable[[Split], Sequence[Task]]) -> None:
        super().__init__(address, _patience(facts["timeout"]))
        self.system, self.max_turns = facts["system"], facts["max_turns"]
        self._listed = tasks
        self._last: dict[str, Any] = {}
        self._server_knows = False

    def tasks(self, split: Split) -> Sequence[Task]:
        return self._listed(split)

    async def reset(self, task: Task) -> list[Message]:
        # Turns are counted here, since one turn may be many steps and a recipe may change the limit.
        self._last = await self._begin({"split": task.split, "task_id": task.id, "seed": task.seed, "max_turns": 0})
        seen = _keeping_images(self._last["observation"])
        self.system, self.max_turns, self.done = "", seen["max_turns"], self._last["done"]
        self._connection.seconds = _patience(seen["timeout"])
        await self._list_tools(self._call, seen.get("task_tools"))
        return seen["opening"]

    async def malformed(self, error: str) -> None:  # type: ignore[override]
        if not self._server_knows:
            await self._step({"type": "malformed", "error": sendable(error)})
        self._server_knows = False

    async def reward(self) -> Any:
        if not self._last["done"]:
            self._last = await self._ask({"type": "end"})
        seen = self._last["observation"]
        if self._last["reward"] is None:
            raise RunError(seen["failure"])
        if seen.get("solved_reported", True):
            self.solved = as_solved(seen["solved"])
        return seen["reward_parts"] or self._last["reward"]

    async def reward_so_far(self) -> float:
        return self._last["observation"].get("reward_so_far", 0.0)

    def random(self, rng: Random) -> Script:
        """The served environment's own random player, with our generator."""
        action: dict[str, Any] = {"type": "random", "rng": rng.getstate()[1]}
        while (move := start(self._connection.ask("step", action)).result()["observation"]["move"]) is not None:
            heard = yield WholeTurn.model_validate(move).turn().reply
            action = {"type": "random", "heard": heard}

    async def _call(self, name: str, /, **arguments: Any) -> str:
        # As JSON text, so that whatever the model wrote reaches the server's check of the arguments.
        seen = await self._step(
            {"type": "call_tool", "tool_name": name, "arguments": json.dumps(arguments, default=str)}
        )
        if seen["error"]:
            self._server_knows = True
            raise BadCall(seen["error"]["message"])
        return seen["result"]

    async def _step(self, action: dict[str, Any]) -> dict[str, Any]:
        self._last = await self._ask(action)
        self.done = self._last["done"]
        return _keeping_images(self._last["observation"])


class NativeDialogue(NativeEnv):
    async def reply(self, text: str) -> str | None:
        return (await self._step({"type": "reply", "text": sendable(text)}))["result"]


class NativeTurns(NativeEnv, WholeTurnEnv):
    """For a served environment that grades each turn whole, as `calls` does."""

    async def respond(self, turn: Turn) -> Response:
        seen = await self._step(WholeTurn.of(turn).model_dump())
        return Response(messages=tuple(seen["results"]), well_formed=seen["error"] is None)
