"""Numbers that a tool has worked out from others that the episode showed.

A calculator never runs out of new results, so exploring would seldom go on from the one that matters.
"""

from collections.abc import Iterator
from random import Random

from drillyard.core.episode import Episode
from drillyard.rollout.search.arguments import resolved, typed
from drillyard.rollout.search.places import Shown, as_number
from drillyard.rollout.search.plans import DRAW, Plan, Step, parameters_of, steps_of
from drillyard.rollout.search.text import words_of


class Computed:
    """Plans that hand such a number to another tool."""

    def __init__(self) -> None:
        self._plans: dict[str, Plan] = {}
        self._tries: dict[str, int] = {}

    def note(self, episode: Episode, turn: int, result: frozenset[str]) -> None:
        """`result` has the words of the turn's result."""
        steps = steps_of(episode)[: turn + 1]
        operands = {value for value in steps[-1].arguments.values() if isinstance(value, int | float)}
        if len(operands) < 2:
            return
        messages = Shown.before(episode, turn, frozenset()).messages
        if operands <= {as_number(word) for _, text in messages for word in words_of(text)}:
            for step in _taking(result, episode):
                key = repr(step)
                if step.tool != steps[-1].tool and (key not in self._plans or len(steps) < len(self._plans[key])):
                    self._plans[key] = [*steps, step]
                    self._tries.setdefault(key, 0)

    def draw(self, count: int, rng: Random) -> list[Plan]:
        """Short plans that were seldom tried are likelier."""
        weights = [1 / ((1 + self._tries[key]) ** 2 * 3 ** len(plan)) for key, plan in self._plans.items()]
        keys = rng.choices(list(self._plans), weights, k=count) if weights else []
        for key in keys:
            self._tries[key] += 1
        return [self._plans[key] for key in keys]


def _taking(words: frozenset[str], episode: Episode) -> Iterator[Step]:
    """A call for each numeric parameter that one of `words` suits. Its other arguments are left to be drawn."""
    for tool in (tool["function"]["name"] for tool in episode.tools):
        root = parameters_of(Step(tool), episode)
        for name, field in root.get("properties", {}).items():
            if (schema := resolved(field, root)).get("type") in ("integer", "number"):
                numbers = (typed(word, schema) for word in sorted(words))
                for number in (each for each in numbers if each is not None):
                    yield Step(tool, dict.fromkeys(root.get("required", ()), DRAW) | {name: number})
