"""The client of any other OpenEnv server. Tasks are seeds, and tools come from `list_tools` or the action schema."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any

from drillyard.core.episode import Task
from drillyard.core.errors import InputError, RunError
from drillyard.envs.base import random_arguments
from drillyard.envs.configured import EnvFactory
from drillyard.envs.tools import BadCall, Tool
from drillyard.interop.openenv.address import Address
from drillyard.interop.openenv.client.base import RemoteEnv, flag
from drillyard.interop.openenv.client.connection import Connection, Refusal, start
from drillyard.interop.openenv.client.observations import ObservationReader, tool_text
from drillyard.interop.openenv.client.options import Options, read_options
from drillyard.interop.openenv.client.penalties import PenaltyEstimator, RandomEpisode

_FIRST_SESSION_SECONDS = 10.0
# A server reports a bad move and its own failure under one code, so only the words tell them apart.
_BLAME = re.compile(r"\b(action|move|illegal)\b|index out of", re.IGNORECASE)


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
    return partial(GenericDialogue if _text_field(action) else GenericEnv, address, options, action, estimator)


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


class GenericEnv(RemoteEnv):
    """`action` is the schema of a plain environment's action, or None where the server lists tools."""

    def __init__(
        self, address: Address, options: Options, action: Mapping[str, Any] | None, estimator: PenaltyEstimator
    ) -> None:
        super().__init__(address, options.timeout)
        self.system, self.max_turns = options.system or "", options.max_turns
        self._address, self._options, self._action, self._estimator = address, options, action, estimator
        self._reader = ObservationReader(options.hidden())
        self._steps: list[float | None] = []  # The reward of each that the server took.
        self._finished = False
        self._mistakes = 0

    async def reset(self, task: Task) -> str:
        answer = await self._begin(self._options.reset | {"seed": task.seed})
        if flag("done", answer.get("done")):
            raise RunError("the server's episode was over at reset")
        if self._action is None:
            await self._list_tools(self._call)
        else:
            about = self._action.get("description") or "Take an action."
            self.tools["step"] = Tool(name="step", description=about, parameters=_lean(self._action), run=self._act)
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
            if complaint := self._complaint(refusal, action):
                self.done = refusal.code == "SESSION_ERROR"  # The server has hung up.
                raise BadCall(complaint) from None
            raise
        seen, reward = answer["observation"], answer.get("reward")
        if reward is not None and not (isinstance(reward, int | float) and math.isfinite(reward)):
            raise RunError(f"a step's reward is {reward!r:.60}, not a finite number")
        self._steps.append(reward)
        self.done = self._finished = flag("done", answer.get("done"))
        shown = [part for part in (seen, seen.get("metadata")) if isinstance(part, dict)]
        said = [] if "solved" in self._options.hidden() else [p["solved"] for p in shown if p.get("solved") is not None]
        verdicts = [flag("solved", each, "If it means something else, give hide=solved") for each in said]
        if verdicts or self.solved:
            self.solved = any(verdicts)
        return seen

    def _complaint(self, refusal: Refusal, action: Mapping[str, Any]) -> str | None:
        """What was wrong with the action. None if it was not the action: a server also validates its observations."""
        if refusal.code == "SESSION_ERROR" and "serializ" in str(refusal).lower():
            return "the action is not valid"  # OpenEnv fails to send the words of an action's own validator.
        if refusal.code == "EXECUTION_ERROR":
            values = (str(value) for value in action.values() if isinstance(value, str | int) and str(value).strip())
            echoed = any(re.search(rf"(?<![\w.]){re.escape(value)}(?!\w)", str(refusal)) for value in values)
            return f"the action is not valid: {refusal}"[:300] if echoed or _BLAME.search(str(refusal)) else None
        if refusal.code != "VALIDATION_ERROR":
            return None
        if not refusal.details:
            return str(refusal)[:300]
        problem = refusal.details[0]
        name = next(iter(problem.get("loc", ())), None)
        if name is None or name in action or name in (self._action or {}).get("required", ()):
            return f"{name or 'arguments'}: {problem.get('msg')}"[:300]
        return None


class GenericDialogue(GenericEnv):
    """Where the action is one piece of text, a plain reply is an action too."""

    async def reply(self, text: str) -> str:
        try:
            return await self._act(**{_text_field(self._action or {}): text})
        except BadCall as error:
            self.malformed(str(error))
            return f"Error: {error}"


def _lean(action: Mapping[str, Any]) -> dict[str, Any]:
    """Without titles, and without the `metadata` that every OpenEnv action inherits."""
    fields = {
        name: {key: value for key, value in field.items() if key != "title"}
        for name, field in action.get("properties", {}).items()
        if name != "metadata"
    }
    kept = {key: action[key] for key in ("required", "anyOf", "oneOf", "$defs") if key in action}
    return {"type": "object", "properties": fields} | kept


def _text_field(action: Mapping[str, Any]) -> str:
    fields = _lean(action)["properties"]
    texts = [name for name, field in fields.items() if field.get("type") == "string" and "enum" not in field]
    return texts[0] if len(fields) == len(texts) == 1 else ""
