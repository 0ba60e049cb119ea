"""From one task's success to a plan that carries over to others.

The success may be a guess. So it is also played after each call whose result shows its arguments, and a plan is made
from each of those episodes, until one solves other tasks.
"""

from collections.abc import Iterator, Sequence
from random import Random

from drillyard.core.episode import Episode, Task
from drillyard.rollout.search.one_task import TaskSearch
from drillyard.rollout.search.places import Shown, same
from drillyard.rollout.search.plans import LATEST, Plan, Step, by_word_count, joined, steps_of
from drillyard.rollout.search.text import unmarked, words_of
from drillyard.rollout.search.trials import Trials
from drillyard.rollout.search.variants import successes, variants

_TESTS = 12  # A plan must solve this many other tasks, and fail none.
_TELLING = 6  # Results that show an argument, of each kind: those already seen, and those sought.
_SOUGHT = 96  # Episodes spent on seeking one.
_REPEATS = 12  # How often a plan that ends in a loop goes round again.


class Study:
    def __init__(self, trials: Trials, rng: Random) -> None:
        self._studied: list[Episode] = []  # An episode of each task so far.
        self._trials, self._rng = trials, rng
        self._evidence: list[Episode] = []  # Successes, which say where else the same arguments stand.

    def recent_plans(self) -> list[Plan]:
        return [self._trials.generalised(episode, self._evidence) for episode in self._studied[::-1][:3]]

    def plans(self, finder: TaskSearch, success: Episode, like: Sequence[Task]) -> list[Plan]:
        """A plan that solves the tasks `like` this one, or its variants if it takes those. Empty if there is none."""
        tried: list[Plan] = []
        candidates: list[Episode] = []
        for candidate in self._candidates(finder, success):
            candidates.append(candidate)
            for plan in self._readings(candidate):
                if plan not in tried and self._carries_over([_looped(plan)], like):
                    return self._keep(candidate, candidates, [_looped(plan)])
                tried.append(plan)
        for candidate in reversed(candidates):
            for plan in self._readings(candidate):
                if len(plans := variants(plan, candidate)) > 1 and self._carries_over(plans, like):
                    return self._keep(candidate, candidates, plans)
        return self._keep(success, candidates, [])

    def _readings(self, episode: Episode) -> list[Plan]:
        """The plans that `episode` may be an instance of: by itself, and in the light of earlier tasks."""
        plans = [self._trials.generalised(episode, evidence) for evidence in ([], self._evidence)]
        plans += [by_word_count(plan) for plan in plans]
        return [plan for at, plan in enumerate(plans) if plan not in plans[:at]]

    def _keep(self, episode: Episode, candidates: Sequence[Episode], plans: list[Plan]) -> list[Plan]:
        self._studied.append(episode)
        self._evidence += [episode] if plans else candidates
        return plans

    def _candidates(self, finder: TaskSearch, success: Episode) -> Iterator[Episode]:
        """The success, and then longer ones that have been told more. Those that cost more to find come later."""
        yield success
        steps = steps_of(success)
        said = _said(steps) - self._trials.usual.get("", frozenset()) or _said(steps)
        telling = [state for state in finder.states.values() if _shows(state.words, said)]
        paths = [state.steps for state in sorted(telling, key=lambda state: not state.look_up)[:_TELLING]]
        paths += [joined(first, second) for at, first in enumerate(paths) for second in paths[:at]]
        plans = sorted((plan for path in paths if len(plan := joined(path, steps)) > len(steps)), key=len)
        yield from filter(self._trials.succeeded, self._trials.play([(success.task, plan) for plan in plans]))
        yield from self._explained(success)

    def _explained(self, success: Episode) -> list[Episode]:
        """Before an argument that no result has shown, seek a call on the latest message whose result does show it."""
        steps, usual = steps_of(success), self._trials.usual.get("", frozenset())
        for at, step in enumerate(steps):
            results = (words_of(text) for _, text in Shown.before(success, at, usual).messages[1:])
            if unexplained := _said([step]).difference(usual, *results):
                break
        else:
            return []
        used = {step.tool for step in steps}
        functions = [tool["function"] for tool in success.tools if tool["function"]["name"] not in used]
        sizes = {each["name"]: len(each.get("parameters", {}).get("properties", ())) for each in functions}
        if not any(sizes.values()):
            return []
        tools = self._rng.choices(list(sizes), list(sizes.values()), k=_SOUGHT)
        steps, at = self._postponed(success, at, unexplained)
        played = self._trials.play([(success.task, [*steps[:at], Step(tool, LATEST), *steps[at:]]) for tool in tools])
        found = {
            repr(steps_of(episode)[at]): episode
            for episode in filter(self._trials.succeeded, played)
            if len(episode.turns) > len(steps) and _shows(self._trials.news(episode, at), unexplained)
        }
        return list(found.values())[:_TELLING]

    def _postponed(self, success: Episode, first: int, words: frozenset[str]) -> tuple[list[Step], int]:
        """A guess may have come before the calls that it should follow from. The steps from `first` on that use `words`
        go as late as succeeds. Returned are all the steps, and where those begin."""
        steps = steps_of(success)
        using = [step for step in steps[first:] if _said([step]) & words]
        rest = [*steps[:first], *(step for step in steps[first:] if step not in using)]
        for at in range(len(rest), first, -1):
            moved = [*rest[:at], *using, *rest[at:]]
            if self._trials.succeeded(self._trials.play([(success.task, moved)])[0]):
                return moved, at
        return steps, first

    def _carries_over(self, plans: Sequence[Plan], like: Sequence[Task]) -> bool:
        """A few tasks at a time, since most plans fail at once."""
        return len(like) >= 3 and all(
            len(successes(self._trials, plans, some)) == len(some)
            for some in (like[:1], like[1:3], like[3:6], like[6:_TESTS])
        )


def _looped(plan: Plan) -> Plan:
    """A plan that ends with the same calls twice goes on with them, for tasks that have more to work through."""
    for length in range(1, len(plan) // 2 + 1):
        if plan[-length:] == plan[-2 * length : -length]:
            return [*plan, *list(plan[-length:]) * _REPEATS]
    return plan


def _said(steps: Plan) -> frozenset[str]:
    return words_of(" ".join(str(value) for step in steps for value in step.arguments.values()))


def _shows(words: frozenset[str], said: frozenset[str]) -> bool:
    return any(same(unmarked(word), unmarked(other)) for word in words for other in said)
