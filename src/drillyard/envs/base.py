"""The class that an environment extends."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import ge, gt, le, lt
from random import Random
from typing import Any, Self

from drillyard.core.episode import Message, Reply, Split, Task, Turn
from drillyard.core.errors import InputError, RunError
from drillyard.envs.schemas import tools_of as schemas_of
from drillyard.envs.tools import Tool, from_schema, is_tool, marked_tools

Call = tuple[str, dict[str, Any]]
# A scripted player yields `("tool", {arguments})`, a list of those, or a plain reply, and is sent what came back.
Script = Generator[Call | list[Call] | str | Reply, str, None]

_SEEDS = {"train": range(10_000), "eval": range(1_000_000, 1_001_000)}
_LIMITS = {"minimum": ge, "exclusiveMinimum": gt, "maximum": le, "exclusiveMaximum": lt}


class NoReward(RunError):
    """The environment has no reward of its own, which will do only beside a judge."""


class Env:
    """One episode of an environment. The recipe's `env_args` are the constructor's keyword arguments.

    Write `reset` and `reward`, and mark tools with `@tool`. Set `self.done` to end the episode, and `self.solved`
    when the task is truly accomplished. `reset`, `reply`, `reward`, `close` and tools may be sync or async.
    An exception from any of them is the environment's failure: the episode is excluded and counted, not scored.
    """

    system: str = ""
    """The system prompt."""
    max_turns: int = 10
    """The turns a player gets, unless the recipe says otherwise."""
    timeout: float = 60.0
    """Seconds allowed for each call of a method above."""
    main_thread: bool = False
    """Run the sync methods on the main thread, one call at a time, as `signal.alarm` needs."""
    done: bool = False
    solved: bool = False

    def tasks(self, split: Split) -> Sequence[Task]:
        """The tasks of `"train"` or `"eval"`. By default 10,000 and 1,000 that differ only by seed."""
        return [Task(id=f"seed-{seed}", seed=seed, split=split) for seed in _SEEDS[split]]

    def reset(self, task: Task) -> Any:
        """Set up `task`, drawing any randomness from `task.seed`. Return the user's first message, or messages."""
        raise NotImplementedError

    def offer(self, schemas: Sequence[Mapping[str, Any]]) -> None:
        """Call this in `reset` to give the task its own tools, as OpenAI's JSON schemas. `call` runs them."""
        functions = [schema["function"] for schema in schemas_of(list(schemas))]
        self._offered_tools = {f["name"]: from_schema(f, partial(self.call, f["name"])) for f in functions}
        if clash := marked_tools(self).keys() & {"call", *self._offered_tools}:
            raise RunError(f"the @tool {min(clash)} clashes with the tools given to `offer`. Rename it")

    def call(self, name: str, arguments: dict[str, Any]) -> Any:
        """Define this to run the tools given to `offer`. `arguments` fit the tool's schema. Return its result."""
        raise RunError("tools were offered, but there is no `call` method to run them")

    def reward(self) -> Any:
        """Called once, however the episode ended. Return a number, named parts to add up, or None for no verdict.

        To read the episode's messages, give it the argument `transcript`.
        """
        raise NoReward("there is no `reward` method")

    def reward_so_far(self) -> Any:
        """Define this if steps earn rewards: the part of `reward` earned up to now. Called after each turn."""
        raise NotImplementedError

    def reply(self, text: str) -> Any:
        """Define this to take replies that call no tool. Return the user's answer, or None to end the episode."""
        raise NotImplementedError

    def malformed(self, error: str) -> None:
        """Told of each call that could not run, and of each turn with no call where one was needed."""

    def close(self) -> Any:
        """Release what `reset` took. Always called."""

    def oracle(self) -> Script:
        """Define this to offer a player that solves the task."""
        raise NotImplementedError

    def novice(self, rng: Random) -> Script:
        """Define this to offer a player that knows the moves but makes mistakes."""
        raise NotImplementedError

    def random(self, rng: Random) -> Script:
        """A player with no idea. By default it calls random tools with random arguments."""
        tools = list(tools_of(self).values())
        while True:
            if tools:
                chosen = rng.choice(tools)
                yield chosen.name, random_arguments(chosen, rng)
            else:
                yield _random_value({}, rng, {})


class WrapperEnv(Env):
    """An environment that stands for code or a server in another convention. Its tools are not its own methods."""

    tools: Mapping[str, Tool]
    """Read after `reset`."""
    logged: Mapping[str, Any] = {}
    """Read after `reward`."""

    def review(self, turns: Sequence[Turn]) -> None:
        """Called before `reward`, for a wrapper that grades what was written, token for token."""

    def grade(self, group: Sequence[Self]) -> None:
        """Called before `reward` on one member of a group, with all of them, if its factory says that it `compares`."""


@dataclass(frozen=True, kw_only=True)
class Response:
    """The environment's answer to one reply. If it `restarts` the conversation, `messages` are all of the new one."""

    messages: tuple[Message, ...]
    well_formed: bool
    restarts: bool = False


class WholeTurnEnv(WrapperEnv):
    """A wrapper that runs the tools itself, and so takes each turn whole."""

    async def respond(self, turn: Turn) -> Response:
        raise NotImplementedError

    def reply(self, text: str) -> None:
        """It takes plain replies, in `respond`."""


def check_names(cls: type[Env]) -> None:
    for name in ("system", "max_turns", "timeout", "done", "solved", "tasks", "reset", "reward"):
        if is_tool(cls, name):
            raise InputError(f"The tool {cls.__name__}.{name} clashes with Env's own `{name}`. Rename the tool.")


def tools_of(env: Env) -> Mapping[str, Tool]:
    return env.tools if isinstance(env, WrapperEnv) else marked_tools(env) | vars(env).get("_offered_tools", {})


def defines(env: Env, method: str) -> bool:
    """Whether the environment has its own version of an optional method."""
    own = getattr(type(env), method)
    usable = callable(own) or not callable(getattr(Env, method))
    return own is not getattr(Env, method) and usable and not is_tool(type(env), method)


def random_arguments(tool: Tool, rng: Random) -> dict[str, Any]:
    return _random_value(tool.parameters, rng, tool.parameters.get("$defs", {}))


def _random_value(schema: Mapping[str, Any], rng: Random, named: Mapping[str, Any]) -> Any:
    """`named` holds the schemas that a `$ref` can point to."""
    if "$ref" in schema:
        schema = named.get(schema["$ref"].rpartition("/")[2], {})
    if "enum" in schema:
        return rng.choice(schema["enum"])
    if "anyOf" in schema:
        return _random_value(rng.choice(schema["anyOf"]), rng, named)
    match schema.get("type"):
        case "object":
            fields = schema.get("properties", {})
            return {name: _random_value(fields.get(name, {}), rng, named) for name in schema.get("required", ())}
        case "array":
            return [_random_value(schema.get("items", {}), rng, named) for _ in range(rng.randrange(3))]
        case "integer" | "number":
            return _random_number(schema, rng)
        case "boolean":
            return rng.random() < 0.5
        case "null":
            return None
    return "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=5))


def _random_number(schema: Mapping[str, Any], rng: Random) -> float:
    """A digit, or a whole number near one of the schema's limits and within them all."""
    limits = {holds: schema[key] for key, holds in _LIMITS.items() if type(schema.get(key)) in (int, float)}
    near = {*range(10), *(int(end) + step for end in limits.values() if abs(end) < 1e18 for step in range(-9, 10))}
    allowed = sorted(number for number in near if all(holds(number, end) for holds, end in limits.items()))
    return rng.choice(allowed or [sum(limits.values()) / len(limits)])
