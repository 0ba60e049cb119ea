"""The client of any other OpenEnv server. Tasks are seeds, and tools come from `list_tools` or the action schema."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any

from drillyard.core.episode import Task
from drillyard.core.errors import InputError, RunError
from drillyard.core.verdict import as_solved
from drillyard.envs.base import random_arguments
from drillyard.envs.configured import EnvFactory
from drillyard.envs.tools import BadCall, Tool
from drillyard.interop.openenv.address import Address
from drillyard.interop.openenv.client.actions import complaint, lean_schema, text_field
from drillyard.interop.openenv.client.base import RemoteEnv
from drillyard.interop.openenv.client.connection import Connection, Refusal, start
from drillyard.interop.openenv.client.observations import ObservationReader, tool_text
from drillyard.interop.openenv.client.options import Options, read_options
from drillyard.interop.openenv.client.penalties import PenaltyEstimator, RandomEpisode

_FIRST_SESSION_SECONDS = 10.0


def factory(address: Address, metadata: Mapping[str, Any], arguments: Mapping[str, Any]) -> EnvFactory:
    options, estimator = read_options(arguments), PenaltyEstimator(address.http)
    about = str(metadata.get("description") or "").strip()
    if options.system is None and about != f"{metadata.get('name')} environment":  # OpenEnv's stand-in for none.
        options = options.model_copy(update={"system": about})
    try:
        if start(_lists_tools(address, options)).result():
            return partial(GenericEnv, address, options, None, estimator)
    except RunError as error:
        raise InputError(f"{address.http} cannot be used as an OpenEnv server: {error}") from None
    action = address.fetch("/schema")[1].get("action")
    if not isinstance(action, dict) or "tool_name" in action.get("properties", {}):
        raise InputError(f"{address.http} lists no tools, and has no action of its own at /schema.")
    return partial(GenericDialogue if text_field(action) else GenericEnv, address, options, action, estimator)


async def _lists_tools(address: Address, options: Options) -> bool:
    """Asked in a session of its own, since a server that knows no tools might take the question for a move."""
    connection = Connection(address, options.timeout)
    try:
        await connection.open(_FIRST_SESSION_SECONDS)
        await connection.ask("reset", options.reset | {"seed": 0})
        try:
            tools = (await connection.ask("step", {"type": "list_tools"}))["observation"].get("tools")
        except Refusal:
            return False
        return bool(tools) and isinstance(tools, list) and all(isinstance(t, dict) and "name" in t for t in tools)
    finally:
        await connection.close()


def _is_done(answer: Mapping[str, Any]) -> bool:
    if (done := answer.get("done")) not in (True, False, None):
        raise RunError(f"the server's `done` is {done!r:.60}, not true or false")
    return bool(done)


class GenericEnv(RemoteEnv):
    """`action` is the schema of a plain environment's action, or None where the server lists tools."""

    def __init__(
        self, address: Address, options: Options, action: Mapping[str, Any] | None, estimator: PenaltyEstimator
    ) -> None:
        super().__init__(address, options.timeout)
        self.system, self.max_turns = options.system or "", options.max_turns
        self._options, self._action, self._estimator = options, action, estimator
        self._reader = ObservationReader(options.hidden())
        self._steps: list[float | None] = []  # The reward of each that the server took.
        self._finished = False
        self._mistakes = 0

    async def reset(self, task: Task) -> str:
        answer = await self._begin(options := self._options.reset | {"seed": task.seed})
        release = False
        if self._should_share():
            # The second reset shows whether a third will give this task again. Its answer is the one that counts.
            first, answer = answer, await self._reset(options)
            release = self._same_opening(first, answer)
        if _is_done(answer):
            raise RunError("the server's episode was over at reset")
        if self._action is None:
            await self._list_tools(self._call)
        else:
            about = self._action.get("description") or "Take an action."
            self.tools["step"] = Tool(
                name="step", description=about, parameters=lean_schema(self._action), run=self._act
            )
        if release:
            await self._release_until_first_step(options, partial(self._same_opening, answer))
        return "\n".join(filter(None, [self._options.prompt, self._reader.tell(answer["observation"])])) or "Begin."

    def malformed(self, error: str) -> None:
        self._mistakes += 1

    async def reward(self) -> float | None:
        await self.close()  # The server has no more to say, and what follows may wait for a session.
        paid = [reward for reward in self._steps if reward is not None]
        finished, taken = self._finished, len(self._steps)
        if not finished and self._options.unfinished_reward is not None:
            return self._options.unfinished_reward
        if finished and self._steps[-1] is None:  # The grader gave no verdict, whatever the steps before earned.
            return None
        summed = self._options.reward == "sum"
        earned = math.fsum(paid if summed else paid[-1:])
        if paid and (not self._mistakes or (finished and not summed)):
            return earned
        if (penalty := await self._estimator.estimate(self._play_at_random)) is None:
            raise RunError("the reward is None: the server gives none, even for episodes that finish")
        lost_turns = self._mistakes if finished else max(self._mistakes, self.max_turns - taken)
        reward = earned + penalty.step * (lost_turns if summed else 1) + (0.0 if finished else penalty.ending)
        return reward if taken or not summed else min(reward, penalty.episode)

    async def reward_so_far(self) -> float:
        return math.fsum(reward or 0.0 for reward in self._steps) if self._options.reward == "sum" else 0.0

    def _same_opening(self, *answers: dict[str, Any]) -> bool:
        hidden = self._options.hidden()
        return len({(ObservationReader(hidden).tell(a["observation"]), bool(a.get("done"))) for a in answers}) == 1

    async def _play_at_random(self, seed: int) -> RandomEpisode:
        other, rng = type(self)(self._address, self._options, self._action, self._estimator), Random(seed)
        try:
            await other.reset(Task(id="random", seed=seed))
            for _ in range(self.max_turns):
                if not other.done:
                    chosen = rng.choice(list(other.tools.values()))
                    with suppress(BadCall, Refusal):
                        await chosen.run(**random_arguments(chosen, rng))
        finally:
            await other.close()
        return RandomEpisode(rewards=other._steps, done=other._finished)

    async def _act(self, /, **action: Any) -> str:
        return self._reader.tell(await self._step(action)) or "No change."

    async def _call(self, name: str, /, **arguments: Any) -> str:
        seen = await self._step({"type": "call_tool", "tool_name": name, "arguments": arguments})
        error = seen.get("error")
        if not isinstance(error, dict):
            return tool_text(self._reader.visible(seen["result"])) if "result" in seen else self._reader.tell(seen)
        message = " ".join(str(error.get("message")).split())[:300]
        if error.get("error_type") in ("timeout", "transport_error"):
            raise RunError(f"tool {name}: {message}")
        if error.get("error_type") in ("invalid_args", "tool_not_found") or "validation error" in message:
            raise BadCall(message)
        return f"Error: {message}"  # An MCP tool raises in order to tell the model something.

    async def _step(self, action: dict[str, Any]) -> dict[str, Any]:
        try:
            json.dumps(action, ensure_ascii=False, allow_nan=False, default=str).encode()
        except ValueError:  # A server that echoes NaN or a lone surrogate fails, and that would excuse the mistake.
            raise BadCall("arguments are not valid JSON") from None
        try:
            answer = await self._ask(action)
        except Refusal as refusal:
            if why := complaint(refusal, action, self._action or {}):
                self.done = refusal.code == "SESSION_ERROR"  # The server has hung up.
                raise BadCall(why) from None
            raise
        seen, reward = answer["observation"], answer.get("reward")
        if reward is not None and not (isinstance(reward, int | float) and math.isfinite(reward)):
            raise RunError(f"a step's reward is {reward!r:.60}, not a finite number")
        self._steps.append(reward)
        self.done = self._finished = _is_done(answer)
        shown = [part for part in (seen, seen.get("metadata")) if isinstance(part, dict)]
        said = [] if "solved" in self._options.hidden() else [p["solved"] for p in shown if p.get("solved") is not None]
        try:
            verdicts = list(map(as_solved, said))
        except RunError as error:
            raise RunError(f"{error}. If the server means something else by it, give hide=solved") from None
        if verdicts or self.solved:
            self.solved = any(verdicts)
        return seen


class GenericDialogue(GenericEnv):
    """Where the action is one piece of text, a plain reply is an action too."""

    async def reply(self, text: str) -> str:
        try:
            return await self._act(**{text_field(self._action or {}): text})
        except BadCall as error:
            self.malformed(str(error))
            return f"Error: {error}"
