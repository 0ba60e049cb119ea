"""The distinct results that one task has given, and the ways back to them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from random import Random

from drillyard.core.episode import ToolSchema
from drillyard.rollout.search.arguments import Usual
from drillyard.rollout.search.plans import Plan, Step, joined
from drillyard.rollout.search.text import shaped_like

_FEW = 12  # More results of one tool than this, or calls with one result, are taken to have no end.
_SAME_CALL = 2  # A result that more calls than this gave is taken for an error message.


@dataclass(kw_only=True)
class State:
    """The shortest known path to a result. `calls` are all that gave it: an error message has many.

    Two calls with one result may yet leave the world different: "You take the key" counts as "You take the lamp", and
    each of a tool's options may get "OK". Such a result has `paths`, by call. It is a `look_up` if the same steps show
    something else in other tasks.
    """

    steps: list[Step]
    words: frozenset[str] = frozenset()
    calls: set[str] = field(default_factory=set)
    paths: dict[str, list[Step]] = field(default_factory=dict)
    visits: int = 0
    look_up: Plan | None = None

    @property
    def is_choosy(self) -> bool:
        """Whether it has `paths`, and only a few."""
        return 0 < len(self.paths) <= _FEW


# By the tool that returned it, and those of its words that the call did not have.
States = Mapping[tuple[str | None, frozenset[str]], State]


def way_back(states: States, rng: Random) -> Plan:
    """The path to a result. One that was seldom gone on from is likelier, and one that any argument gives less so."""
    results, visits, weights = Counter(tool for tool, _ in states), Counter[str | None](), []
    for (tool, _), state in states.items():
        visits[tool] += state.visits
    for (tool, _), state in states.items():
        # A tool such as a calculator never runs out of new results, so they count their visits together.
        visited = visits[tool] * results[tool] ** (1 / 3) if results[tool] > _FEW else state.visits
        paths, calls = (len(state.paths), 1) if state.is_choosy else (1, max(len(state.calls), 1))
        weights.append(max(3 if state.look_up else 1, paths) / ((1 + visited) * calls * results[tool]) ** 0.75)
    state = rng.choices(list(states.values()), weights)[0]
    state.visits += 1
    return rng.choice(list(state.paths.values())) if state.is_choosy and len(state.paths) > 1 else state.steps


def look_ups(states: States, usual: Usual) -> list[Plan]:
    """The plans that show something of a task's own, shortest first. An error does not, nor does a calculator."""
    results = Counter(tool for tool, _ in states)
    telling = (
        state.look_up
        for (tool, words), state in states.items()
        if len(state.calls) <= _SAME_CALL and results[tool] <= _FEW and words - usual.get(tool or "", frozenset())
    )
    return sorted(filter(None, telling), key=len)


def errors(states: States) -> set[tuple[str | None, frozenset[str]]]:
    """The results that a wrong argument gets."""
    return {result for result, state in states.items() if len(state.calls) > _SAME_CALL}


def with_like_arguments(state: State, text: str) -> Iterator[Plan]:
    """The path to `state` with each phrase of `text` that looks like an argument that led there, if there are few."""
    *before, last = state.steps
    for path in state.paths.values():
        for name, value in path[-1].arguments.items():
            if isinstance(value, str) and len(phrases := shaped_like(value, text)) <= _FEW:
                yield from ([*before, Step(last.tool, path[-1].arguments | {name: phrase})] for phrase in phrases)


def handed_on(state: State, start: Plan, tools: Sequence[ToolSchema]) -> Iterator[Plan]:
    """After `start`, each call that leads to `state`, and then another tool that takes the same arguments."""
    *before, last = state.steps
    for path, function in product(state.paths.values(), (tool["function"] for tool in tools)):
        parameters = function.get("parameters", {}).get("properties", {})
        if function["name"] != last.tool and parameters.keys() == last.arguments.keys():
            yield [*joined(start, [*before, path[-1]]), Step(function["name"], path[-1].arguments)]
