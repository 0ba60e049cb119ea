"""Putting look-ups before a success whose answer is no copy. Without them it would be a guess."""

from functools import reduce

from drillyard.core.episode import Episode
from drillyard.rollout.search.plans import Plan, joined, steps_of
from drillyard.rollout.search.states import States, errors, look_ups
from drillyard.rollout.search.text import words_in
from drillyard.rollout.search.trials import Trials, merit


class LookUps:
    """Each studied task has its own plans for them, which may misread a task that is worded otherwise."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._fullest: list[tuple[frozenset[str], list[Plan]]] = []  # By the words of the task's opening.
        self._errors: set[tuple[str | None, frozenset[str]]] = set()

    def note(self, success: Episode, states: States) -> None:
        """Learn from a studied task."""
        self._errors |= errors(states)
        known = [*self._fullest, (words_in(success.opening), look_ups(states, self._trials.usual))]
        most = max(len(plans) for _, plans in known)
        self._fullest = [(words, plans) for words, plans in known if 0 < len(plans) == most]

    def informed(self, success: Episode) -> Episode:
        """The success after as many look-ups as leave it one. Those show what its answer may follow from."""
        informed, steps, before = success, steps_of(success), list[Plan]()
        for look_up, failed in self._made(success):
            has_new_tool = bool({step.tool for step in look_up} - {step.tool for step in steps})
            if failed and not has_new_tool:
                continue  # The success has made it properly.
            (episode,) = self._trials.play([(success.task, reduce(joined, [*before, look_up, steps]))])
            if has_new_tool:
                self._trials.allow_for(episode, success)
            if self._trials.succeeded(episode) and merit(episode)[2] >= merit(success)[2]:
                informed, before = episode, [*before, look_up]
        return informed

    def misread(self, success: Episode) -> bool:
        """Whether a look-up fails on its task."""
        return any(failed for _, failed in self._made(success))

    def _made(self, success: Episode) -> list[tuple[Plan, bool]]:
        """Each look-up's calls, and whether it failed, by the plans that fail least. The task most alike goes first."""
        own, tried = words_in(success.opening), list[list[tuple[Plan, bool]]]()
        for _, plans in sorted(self._fullest, key=lambda known: len(known[0] ^ own)):
            played = self._trials.play([(success.task, plan) for plan in plans])
            tried.append([(steps_of(e), self._failed(e, plan)) for e, plan in zip(played, plans, strict=True)])
            if not any(failed for _, failed in tried[-1]):
                break
        return min(tried, key=lambda made: sum(failed for _, failed in made), default=[])

    def _failed(self, episode: Episode, plan: Plan) -> bool:
        if episode.score is None or len(steps_of(episode)) < len(plan):
            return True
        return (plan[-1].tool, self._trials.news(episode, len(plan) - 1)) in self._errors
