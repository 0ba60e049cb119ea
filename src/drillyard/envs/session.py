"""The rules of one episode, the same for every player: what runs, what is refused, and what counts as a reward."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from drillyard.core.episode import Message, MixedTask, Reply, Score, Task, ToolCall, ToolSchema, Turn
from drillyard.core.errors import InputError, RunError
from drillyard.core.verdict import as_solved
from drillyard.envs.base import Env, NoReward, Response, WholeTurnEnv, WrapperEnv, defines, tools_of
from drillyard.envs.configured import EnvFactory, configured
from drillyard.envs.content import as_opening, as_text
from drillyard.envs.tools import BadCall, Tool, method
from drillyard.envs.worker import Worker

LARGEST_REWARD = 1e15


class Session:
    """`start`, `act` until `env.done`, `score`, and always `close`. An exception is the environment's failure."""

    env: Env

    def __init__(self, make_env: EnvFactory, task: Task) -> None:
        self.task = task.own if isinstance(task, MixedTask) else task
        self._make_env = configured(make_env, task)
        self._begin()

    def _begin(self) -> None:
        self.transcript: list[Message] = []
        self.tools: Mapping[str, Tool] = {}
        self._worker = Worker(main_thread=self._make_env.main_thread)

    async def start(self) -> tuple[Message, ...]:
        """Build and reset the environment, and return the opening messages."""
        self.env = await self._worker.call("the constructor", Env.timeout, self._make_env)
        opening = as_opening(await self._hook("reset", self.task))
        self.tools = tools_of(self.env)
        if not isinstance(self.env.system, str | None):
            raise InputError(f"`system` must be text, not {self.env.system!r:.60}")
        if self.env.system and opening[0]["role"] != "system":
            opening = ({"role": "system", "content": self.env.system}, *opening)
        self.transcript += opening
        return opening

    @property
    def takes_replies(self) -> bool:
        return self._make_env.user is not None or defines(self.env, "reply")

    def schemas(self) -> tuple[ToolSchema, ...]:
        return tuple(tool.schema() for tool in self.tools.values())

    async def act(self, reply: Reply) -> Response:
        """Run the reply's calls in order. Calls after the one that ends the episode do not run."""
        return await self.take(Turn(reply=reply))

    async def take(self, turn: Turn) -> Response:
        """`act`, for an environment that may want the whole turn."""
        self.transcript.append(turn.reply.message())
        if isinstance(self.env, WholeTurnEnv):
            response = await self.call("the agent", self.env.respond, turn)
            self.tools = tools_of(self.env)
        else:
            response = await self._run(turn.reply)
        self.transcript += response.messages
        return response

    async def _run(self, reply: Reply) -> Response:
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

    async def grade(self, group: "Sequence[Session]") -> None:
        if isinstance(env := self.env, WrapperEnv):
            await self._worker.call("reward", env.timeout, env.grade, [member.env for member in group])

    async def score(self) -> Score:
        """A missing or non-finite reward raises: it is never read as zero. Judges have yet to add their parts."""
        reward = method(self.env, "reward")
        if "transcript" in inspect.signature(reward).parameters:
            reward = partial(reward, transcript=deepcopy(self.transcript))
        try:
            value = await self.call("reward", reward)
        except NoReward:
            if not self._make_env.has_judges:
                raise
            value = 0.0
        named = value.items() if isinstance(value, Mapping) else ()
        parts = {str(name): _finite(f"reward part {name!r}", part) for name, part in named}
        score = Score(
            reward=math.fsum(parts.values()) if parts else _finite("the reward", value),
            parts=parts,
            solved=self._make_env.solved_at is None and self.env.solved is not None and as_solved(self.env.solved),
            judged=self._make_env.knows_solved or _reports_solved(self.env),
            logged=self.env.logged if isinstance(self.env, WrapperEnv) else {},
        )
        return self._make_env.thresholded(score)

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
        if not self.takes_replies:
            refusal = await self._refuse("call a tool")
            return Response(messages=({"role": "user", "content": refusal},), well_formed=False)
        answer = await self._hook("reply", text) if defines(self.env, "reply") else None
        if self._make_env.user and not self.env.done:
            answer = await self._make_env.user(self.task, self.transcript)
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


def _reports_solved(env: Env) -> bool:
    """Whether the episode has set `solved`, or its own class names it, if only as `solved = False`."""
    return any("solved" in vars(holder) for holder in (env, *type(env).__mro__) if holder is not Env)


def _finite(what: str, value: Any) -> float:
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise RunError(f"{what} is {value!r:.60}, not a finite number")
    if abs(value) > LARGEST_REWARD:  # Sums of squares would overflow.
        raise RunError(f"{what} is {value!r:.60}, not a finite number within {LARGEST_REWARD:g} of 0")
    return float(value)
