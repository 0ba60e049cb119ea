"""The rules of one episode, the same for every player: what runs, what is refused, and what counts as a reward."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from drillyard.core.episode import Message, Reply, Score, Task, ToolCall, ToolSchema
from drillyard.core.errors import RunError
from drillyard.envs.base import Env, defines, tools_of
from drillyard.envs.tools import BadCall, Tool
from drillyard.envs.worker import Worker

EnvFactory = Callable[[], Env]


@dataclass(frozen=True, kw_only=True)
class Response:
    """The environment's answer to one reply."""

    messages: tuple[Message, ...]
    well_formed: bool


class Session:
    """`start`, `act` until `env.done`, `score`, and always `close`. An exception is the environment's failure."""

    env: Env

    def __init__(self, make_env: EnvFactory, task: Task) -> None:
        self.task = task
        self.tools: Mapping[str, Tool] = {}
        self._make_env = make_env
        self._worker = Worker()

    async def start(self) -> tuple[Message, ...]:
        """Build and reset the environment, and return the opening messages."""
        self.env = await self._worker.call("the constructor", Env.timeout, self._make_env)
        opening = await self.call("reset", self.env.reset, self.task)
        self.tools = tools_of(self.env)
        if isinstance(opening, str):
            opening = [{"role": "user", "content": opening}]
        if not (opening and isinstance(opening, list | tuple) and all(_is_message(item) for item in opening)):
            raise RunError(f"reset must return text or a list of messages with role and content, not {opening!r:.60}")
        if self.env.system and opening[0]["role"] != "system":
            return ({"role": "system", "content": self.env.system}, *opening)
        return tuple(opening)

    def schemas(self) -> tuple[ToolSchema, ...]:
        return tuple(tool.schema() for tool in self.tools.values())

    async def act(self, reply: Reply) -> Response:
        """Run the reply's calls in order. Calls after the one that ends the episode do not run."""
        if not reply.calls and not self.env.done:
            return await self._hear(reply.text)
        messages, well_formed = [], True
        for call in reply.calls:
            if self.env.done:
                break
            try:
                tool, arguments = self._check(call)
                seconds = tool.timeout or self.env.timeout
                content = _as_text(await self._worker.call(f"tool {tool.name}", seconds, tool.run, **arguments))
            except BadCall as error:
                content, well_formed = await self._refuse(str(error)), False
            messages.append({"role": "tool", "name": call.name, "content": content})
        return Response(messages=tuple(messages), well_formed=well_formed)

    async def score(self) -> Score:
        """A missing or non-finite reward raises: it is never read as zero."""
        value = await self.call("reward", self.env.reward)
        solved, judged = bool(self.env.solved), "solved" in vars(self.env) or defines(self.env, "solved")
        if isinstance(value, Mapping) and value:
            parts = {str(name): _finite(f"reward part {name!r}", part) for name, part in value.items()}
            return Score(reward=math.fsum(parts.values()), parts=parts, solved=solved, judged=judged)
        return Score(reward=_finite("the reward", value), solved=solved, judged=judged)

    async def reward_so_far(self) -> float:
        if not (defines(self.env, "reward_so_far") and callable(self.env.reward_so_far)):
            return 0.0
        return _finite("reward_so_far", await self.call("reward_so_far", self.env.reward_so_far))

    async def close(self) -> None:
        try:
            if hasattr(self, "env") and defines(self.env, "close"):
                await self.call("close", self.env.close)
        finally:
            self._worker.stop()

    async def call(self, what: str, function: Callable[..., Any], *args: Any) -> Any:
        """Run some of the environment's code on its thread and within its time limit."""
        return await self._worker.call(what, self.env.timeout, function, *args)

    async def _hear(self, text: str) -> Response:
        if not defines(self.env, "reply"):
            refusal = await self._refuse("call a tool")
            return Response(messages=({"role": "user", "content": refusal},), well_formed=False)
        answer = await self.call("reply", self.env.reply, text)
        if answer is None:
            self.env.done = True
            return Response(messages=(), well_formed=True)
        return Response(messages=({"role": "user", "content": _as_text(answer)},), well_formed=True)

    def _check(self, call: ToolCall) -> tuple[Tool, dict[str, Any]]:
        if call.error is not None:
            raise BadCall(call.error)
        if call.name not in self.tools:
            raise BadCall(f"no tool named {call.name[:40]}")
        return self.tools[call.name], self.tools[call.name].check(call.arguments)

    async def _refuse(self, why: str) -> str:
        if defines(self.env, "malformed"):
            await self.call("malformed", self.env.malformed, why)
        return _as_text(f"Error: {why}")


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and "role" in item and "content" in item


def _as_text(result: Any) -> str:
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    return text.encode(errors="replace").decode()  # A lone surrogate would stop the tokenizer.


def _finite(what: str, value: Any) -> float:
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise RunError(f"{what} is {value!r:.60}, not a finite number")
    return float(value)
