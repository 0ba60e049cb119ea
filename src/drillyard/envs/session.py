"""The rules of one episode, the same for every player: what runs, what is refused, and what counts as a reward."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from drillyard.core.episode import Message, Reply, Score, Task, ToolCall, ToolSchema, Turn
from drillyard.core.errors import RunError
from drillyard.envs.base import Conductor, Env, Response, defines, tools_of
from drillyard.envs.content import as_opening, as_text
from drillyard.envs.tools import BadCall, Tool, method
from drillyard.envs.worker import Worker

EnvFactory = Callable[[], Env]

LARGEST_REWARD = 1e15


@dataclass(frozen=True, kw_only=True)
class Configured:
    """A factory with how its episodes are run. `knows_solved` says that to leave `solved` unset means no.

    With `solved_at`, an episode is solved when its reward is at least that.
    """

    make: EnvFactory
    main_thread: bool = False
    knows_solved: bool = False
    solved_at: float | None = None

    def __call__(self) -> Env:
        return self.make()


class Session:
    """`start`, `act` until `env.done`, `score`, and always `close`. An exception is the environment's failure."""

    env: Env

    def __init__(self, make_env: EnvFactory, task: Task) -> None:
        self.task = task
        self.tools: Mapping[str, Tool] = {}
        self._make_env = make_env if isinstance(make_env, Configured) else Configured(make=make_env)
        self._worker = Worker(main_thread=self._make_env.main_thread)

    async def start(self) -> tuple[Message, ...]:
        """Build and reset the environment, and return the opening messages."""
        self.env = await self._worker.call("the constructor", Env.timeout, self._make_env)
        opening = as_opening(await self._hook("reset", self.task))
        self.tools = tools_of(self.env)
        if self.env.system and opening[0]["role"] != "system":
            return ({"role": "system", "content": self.env.system}, *opening)
        return opening

    def schemas(self) -> tuple[ToolSchema, ...]:
        return tuple(tool.schema() for tool in self.tools.values())

    async def act(self, reply: Reply) -> Response:
        """Run the reply's calls in order. Calls after the one that ends the episode do not run."""
        if isinstance(self.env, Conductor):
            return await self.take(Turn(reply=reply))
        if not reply.calls and not self.env.done:
            return await self._hear(reply.text)
        messages, well_formed = [], True
        for call in reply.calls:
            if self.env.done:
                break
            try:
                tool, arguments = self._check(call)
                seconds = tool.timeout or self.env.timeout
                content = as_text(await self._worker.call(f"tool {tool.name}", seconds, tool.run, **arguments))
            except BadCall as error:
                content, well_formed = await self._refuse(str(error)), False
            messages.append({"role": "tool", "name": call.name, "content": content})
        return Response(messages=tuple(messages), well_formed=well_formed)

    async def take(self, turn: Turn) -> Response:
        """`act`, for an environment that may want the whole turn."""
        if not isinstance(self.env, Conductor):
            return await self.act(turn.reply)
        response = await self.call("the agent", self.env.respond, turn)
        self.tools = tools_of(self.env)
        return response

    async def score(self) -> Score:
        """A missing or non-finite reward raises: it is never read as zero."""
        value = await self._hook("reward")
        named = value.items() if isinstance(value, Mapping) else ()
        parts = {str(name): _finite(f"reward part {name!r}", part) for name, part in named}
        reward = math.fsum(parts.values()) if parts else _finite("the reward", value)
        if (enough := self._make_env.solved_at) is not None:
            return Score(reward=reward, parts=parts, solved=reward >= enough)
        judged = self._make_env.knows_solved or "solved" in vars(self.env) or defines(self.env, "solved")
        return Score(reward=reward, parts=parts, solved=bool(self.env.solved), judged=judged)

    async def reward_so_far(self) -> float:
        if not defines(self.env, "reward_so_far"):
            return 0.0
        return _finite("reward_so_far", await self._hook("reward_so_far"))

    async def close(self) -> None:
        try:
            if hasattr(self, "env") and defines(self.env, "close"):
                await self._hook("close")
        finally:
            self._worker.stop()

    async def call(self, what: str, function: Callable[..., Any], *args: Any) -> Any:
        """Run some of the environment's code on its thread and within its time limit."""
        return await self._worker.call(what, self.env.timeout, function, *args)

    async def _hook(self, name: str, *args: Any) -> Any:
        return await self.call(name, method(self.env, name), *args)

    async def _hear(self, text: str) -> Response:
        if not defines(self.env, "reply"):
            refusal = await self._refuse("call a tool")
            return Response(messages=({"role": "user", "content": refusal},), well_formed=False)
        answer = await self._hook("reply", text)
        if answer is None:
            self.env.done = True
            return Response(messages=(), well_formed=True)
        return Response(messages=({"role": "user", "content": as_text(answer)},), well_formed=True)

    def _check(self, call: ToolCall) -> tuple[Tool, dict[str, Any]]:
        if call.error is not None:
            raise BadCall(call.error)
        if call.name not in self.tools:
            raise BadCall(f"no tool named {call.name[:40]}")
        return self.tools[call.name], self.tools[call.name].check(call.arguments)

    async def _refuse(self, why: str) -> str:
        if defines(self.env, "malformed"):
            await self._hook("malformed", why)
        return as_text(f"Error: {why}")


def _finite(what: str, value: Any) -> float:
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise RunError(f"{what} is {value!r:.60}, not a finite number")
    if abs(value) > LARGEST_REWARD:  # Sums of squares would overflow.
        raise RunError(f"{what} is {value!r:.60}, not a finite number within {LARGEST_REWARD:g} of 0")
    return float(value)
