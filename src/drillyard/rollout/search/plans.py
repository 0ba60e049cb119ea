"""A plan is a list of calls whose arguments may be left open. Here it is played, and made from an episode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

from drillyard.core.episode import Episode, Message, Outcome, Reply, Stop, ToolCall, Turn
from drillyard.envs.requests import options_of
from drillyard.envs.session import Session
from drillyard.rollout.search.arguments import Draws, Schema, Usual, resolved, typed
from drillyard.rollout.search.places import REPLY, Place, Shown, places_of

# Where a plain reply is what ends an episode, a plan that has run out says this.
CLOSING = "Done."
_REPLY_SCHEMA = {"name": REPLY, "parameters": {"type": "object", "properties": {"text": {}}, "required": ["text"]}}
_MOST_PLACES, _MOST_EXAMPLES = 16, 10


class _Draw:
    """An argument, or all of a call's, to be drawn when the plan is played."""


DRAW = _Draw()
LATEST = _Draw()  # From the latest message alone.


@dataclass(frozen=True)
class Copy:
    """An argument that is read from the first of `places` that holds a value of its type."""

    places: tuple[Place, ...]


@dataclass(frozen=True)
class Step:
    """With no `tool`, one is drawn. `arguments` is a JSON value, in which any part may be `DRAW` or a `Copy`."""

    tool: str | None = None
    arguments: Any = DRAW


Plan = Sequence[Step]
_Situation = tuple[tuple[str | None, ...], frozenset[str | None]]


@dataclass(frozen=True)
class PlanPolicy:
    """Plays the plan that `plans` has for each seed. It reads only the messages and the tools' schemas."""

    plans: Mapping[int, Plan]
    usual: Usual
    _players: dict[Session, "_Player"] = field(default_factory=dict)

    def join(self, session: Session, seed: int) -> "_Player":
        """An agent that restarts its conversation keeps its player."""
        if session not in self._players:
            self._players[session] = _Player(session, self.plans[seed], self.usual, Random(seed))
        return self._players[session]


class _Player:
    def __init__(self, session: Session, plan: Plan, usual: Usual, rng: Random) -> None:
        self._session, self._steps, self._usual, self._rng = session, iter(plan), usual, rng
        self._shown, self._last_tool = Shown((), usual.get("", frozenset())), ""
        self._calls: list[tuple[str, dict[str, Any]]] = []

    async def act(self, messages: Sequence[Message]) -> Turn:
        self._shown = self._shown.after(self._last_tool, messages)
        functions = self._functions()
        if (step := next(self._steps, None)) is None:
            if REPLY not in functions or self._last_tool == REPLY:
                raise Stop(Outcome.OUT_OF_TURNS)
            self._last_tool = REPLY
            return Turn(reply=Reply(text=CLOSING))
        self._last_tool = step.tool or self._any_tool(functions)
        if (function := functions.get(self._last_tool)) is None:
            raise Stop(Outcome.OUT_OF_TURNS)
        self._root = {"type": "object", **function.get("parameters", {})}
        given = {name: value for tool, own in self._calls if tool != self._last_tool for name, value in own.items()}
        self._draws = Draws(function, self._shown, given, self._usual, self._rng, latest=step.arguments is LATEST)
        self._calls.append((self._last_tool, arguments := self._fill(step.arguments, "", self._root)))
        if self._last_tool == REPLY:
            return Turn(reply=Reply(text=arguments["text"]))
        return Turn(reply=Reply(calls=(ToolCall(name=self._last_tool, arguments=arguments),)))

    def _functions(self) -> dict[str, Schema]:
        """The schema of each move that is allowed now."""
        functions: dict[str, Schema] = {tool["function"]["name"]: tool["function"] for tool in self._session.schemas()}
        if (options := options_of(self._session.env)) and options.required:
            return {name: function for name, function in functions.items() if name in options.required}
        return functions | ({REPLY: _REPLY_SCHEMA} if self._session.takes_replies else {})

    def _any_tool(self, functions: Mapping[str, Schema]) -> str:
        """A tool with more parameters needs more tries."""
        weights = [0.4 + min(len(each.get("parameters", {}).get("properties", ())), 3) for each in functions.values()]
        return self._rng.choices(list(functions), weights)[0] if functions else ""

    def _fill(self, value: Any, name: str, schema: Schema) -> Any:
        """The episode ends here if a value is called for that it has not shown."""
        schema = resolved(schema, self._root)
        if isinstance(value, _Draw):
            return self._draws.value(name, schema)
        if isinstance(value, dict):
            fields = schema.get("properties", {})
            return {key: self._fill(item, key, fields.get(key, {})) for key, item in value.items()}
        if isinstance(value, list):
            return [self._fill(item, name, schema.get("items", {})) for item in value]
        if isinstance(value, Copy):
            for place in value.places:
                if (text := place.read(self._shown)) and (found := typed(text, schema)) is not None:
                    return found
        elif self._draws.is_visible(value, schema):
            return value
        raise Stop(Outcome.OUT_OF_TURNS)


def steps_of(episode: Episode) -> list[Step]:
    """The plan that plays this episode again, on its own task."""
    steps = [
        Step(reply.calls[0].name, reply.calls[0].arguments) if reply.calls else Step(REPLY, {"text": reply.text})
        for reply in (turn.reply for turn in episode.turns)
    ]
    return steps[:-1] if steps[-1:] == [Step(REPLY, {"text": CLOSING})] else steps


def parameters_of(step: Step, episode: Episode) -> Schema:
    functions = (tool["function"] for tool in episode.tools)
    return next((each.get("parameters", {}) for each in functions if each["name"] == step.tool), {})


def fields_of(step: Step, episode: Episode) -> dict[str, Schema]:
    """The schema of each of the step's arguments."""
    root = parameters_of(step, episode)
    return {name: resolved(root.get("properties", {}).get(name, {}), root) for name in step.arguments}


def joined(first: Plan, second: Plan) -> list[Step]:
    """`first`, then the steps of `second` that it lacks."""
    return [*first, *(step for step in second if step not in first)]


def generalised(episode: Episode, others: Sequence[Episode], boilerplate: frozenset[str]) -> list[Step]:
    """The plan that plays another task as `episode` played its own: each argument is copied from the same place.

    A value usually stands in several places. Those are kept that also explain most of the like calls, in this episode
    and in `others` of other tasks. If more of those used the very same value, it stays as it is.
    """
    calls: dict[_Situation, list[tuple[Episode, int, Step]]] = {}
    for each in (*(other for other in others if other.task != episode.task), episode):
        steps = steps_of(each)
        for turn, step in enumerate(steps):
            calls.setdefault(_situation(steps, turn), []).append((each, turn, step))
    plan = []
    for turn, step in enumerate(steps):
        like = [call for call in calls[_situation(steps, turn)] if call[0] is not episode or call[1] != turn]
        examples = [(own.arguments, Shown.before(each, at, boilerplate)) for each, at, own in like[-_MOST_EXAMPLES:]]
        plan.append(Step(step.tool, _explained(step.arguments, Shown.before(episode, turn, boilerplate), examples)))
    return plan


def by_word_count(plan: Plan) -> list[Step]:
    """With each copied phrase as many words long as it was, where `plan` would first read to the end of its clause."""

    def counted(value: Any) -> Any:
        if not isinstance(value, Copy):
            return value
        return Copy(tuple(sorted(value.places, key=lambda place: not isinstance(place.length, int))))

    return [Step(step.tool, {name: counted(value) for name, value in step.arguments.items()}) for step in plan]


def _situation(steps: Plan, turn: int) -> _Situation:
    """Calls are alike if they have the same tool, the same one before it, and the same ones before that."""
    tools = [step.tool for step in steps[: turn + 1]]
    return tuple(tools[-2:]), frozenset(tools[:-1])


def _explained(value: Any, shown: Shown, examples: Sequence[tuple[Any, Shown]]) -> Any:
    if isinstance(value, dict):
        objects = [(theirs, seen) for theirs, seen in examples if isinstance(theirs, dict)]
        return {
            key: _explained(item, shown, [(theirs[key], seen) for theirs, seen in objects if key in theirs])
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_explained(item, shown, ()) for item in value]
    votes = {
        place: sum(typed(place.read(seen) or "", {"enum": [theirs]}) is not None for theirs, seen in examples)
        for place in places_of(str(value), shown)
    }
    most = max(votes.values(), default=-1)
    if most < sum(theirs == value for theirs, _ in examples):
        return value
    return Copy(tuple(place for place in votes if votes[place] == most)[:_MOST_PLACES])
