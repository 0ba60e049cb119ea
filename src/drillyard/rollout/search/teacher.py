"""From an environment and its training tasks to demonstrations.

A task is solved by trial and error. Its solution becomes a plan, whose arguments are places in what the episode shows.
A plan that also solves other tasks at the first try is no lucky guess, and it demonstrates every task that it can.
Where no plan does, the answer is not a copy of anything. Then each task's own success is the demonstration, after
whatever can be looked up, since the answer may follow from that.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from random import Random

from drillyard.core.episode import Episode, Task
from drillyard.core.seeds import derive
from drillyard.envs.configured import Configured
from drillyard.rollout.loop import Rollout
from drillyard.rollout.search.arguments import WORDINGS
from drillyard.rollout.search.look_ups import LookUps
from drillyard.rollout.search.one_task import TaskSearch
from drillyard.rollout.search.plans import Plan, PlanPolicy
from drillyard.rollout.search.study import Study
from drillyard.rollout.search.text import words_in
from drillyard.rollout.search.trials import OutOfEpisodes, Trials
from drillyard.rollout.search.variants import in_shown_order, successes

_OPENED = 48  # Tasks whose openings are read first.
_PATIENCE, _POLISH = 1200, 160  # Episodes without progress: before a success (fewer once tasks have failed), and after.
_STUDIED = 8  # Successes from which a plan is sought.
_MISREAD = 16  # Further successes that are studied, because the look-ups known so far fail on their tasks.
_FAILURES = 2  # Searching ends once this many more tasks have failed than a quarter of those it solved.
_FEW = 0.05  # A share of the tasks that the plans may miss.


@dataclass(frozen=True, kw_only=True)
class Found:
    """`by_plan` of the `demonstrations` come from plans that carry over. With none, `why_none` says why."""

    demonstrations: Sequence[Episode] = ()
    by_plan: int = 0
    episodes: int = 0
    best: Episode | None = None
    why_none: str = ""


def search(
    env: Configured,
    tasks: Sequence[Task],
    *,
    budget: int,
    seed: int,
    max_turns: int | None = None,
    concurrency: int = 64,
    on_episode: Callable[[Episode], None] = lambda _: None,
) -> Found:
    """At most one demonstration of each task, within `budget` episodes. No judge or simulated user is asked."""
    rollout = Rollout(
        make_env=env.without_models(), policy=PlanPolicy({}, {}), max_turns=max_turns, concurrency=concurrency
    )
    return _Search(Trials(rollout, budget, seed, on_episode), tasks, seed, has_judges=env.has_judges).run()


class _Search:
    def __init__(self, trials: Trials, tasks: Sequence[Task], seed: int, *, has_judges: bool) -> None:
        self._trials, self._tasks, self._seed, self._has_judges = trials, tasks, seed, has_judges
        self._wording: dict[Task, frozenset[str]] = {}  # The words of its opening that many tasks have.
        self._common: frozenset[str] = frozenset()
        self._look_ups = LookUps(trials)
        self._known: list[Plan] = []  # What is tried first on a new task.
        self._by_plan: dict[Task, Episode] = {}
        self._own: dict[Task, Episode] = {}
        self._studied: dict[Task, Episode] = {}  # Successes with no look-ups put before them.
        self._failed: set[Task] = set()
        self._study = Study(trials, Random(derive(seed, "study")))

    def run(self) -> Found:
        why_none = "it solved too few tasks with words and numbers that the episodes show"
        try:
            if not self._read_openings():
                return Found(episodes=self._trials.played, why_none="the environment offers no tools")
            for task in self._tasks:
                if len(self._failed) >= _FAILURES + (len(self._own) + len(self._by_plan)) / 4:
                    break
                if task not in self._by_plan:
                    self._solve(task)
                if self._is_nearly_explained():
                    break
        except OutOfEpisodes:
            why_none = "its budget ran out"
            if len(self._own) < _STUDIED:  # Too few to tell that no plan carries over, so they may be guesses.
                self._own.clear()
        found = self._demonstrations()
        return Found(
            demonstrations=found,
            by_plan=sum(episode.task in self._by_plan for episode in found),
            episodes=self._trials.played,
            best=self._trials.best,
            why_none="" if found else why_none,
        )

    def _read_openings(self) -> bool:
        """Learn which words all tasks share, and the reward for doing nothing. Say whether there are tools."""
        opened = [e for e in self._trials.play([(task, ()) for task in self._tasks[:_OPENED]]) if e.opening]
        words = {episode.task: _opening_words(episode) for episode in opened}
        counts = Counter(word for own in words.values() for word in own)
        self._trials.usual[""] = frozenset(w for w, count in counts.items() if count >= max(2, 0.9 * len(opened)))
        self._common = frozenset(word for word, count in counts.items() if count >= 0.2 * len(opened))
        self._wording = {task: own & self._common for task, own in words.items()}
        if wordings := _wordings(list(words.values())) - self._trials.usual[""]:
            self._trials.usual[WORDINGS] = self._trials.usual[""] | wordings
        self._trials.idle_reward = max((e.score.reward for e in opened if e.score), default=0.0)
        return any(episode.tools for episode in opened)

    def _solve(self, task: Task) -> None:
        trials, like = self._trials, self._most_like(task)
        finder = TaskSearch(trials, task, like, Random(derive(self._seed, task.id)))
        patience = _PATIENCE // (1 + min(len(self._failed), 3))
        finder.solve(self._known, patience)
        studies = len(self._studied) < _STUDIED
        if finder.solved and studies:
            finder.improve(_POLISH)
        if not trials.reports_solved:
            self._raise_the_bar(finder)
        if not finder.solved:
            self._failed.add(task)
            return
        finder.shorten()
        assert finder.best is not None
        if studies:
            self._learn_from(finder, finder.best, like)
        elif len(self._studied) < _STUDIED + _MISREAD and self._look_ups.misread(finder.best):
            self._studied[task] = success = finder.best
            finder.improve(_POLISH)
            self._look_ups.note(success, finder.states)
            finder.shorten()
        if task not in self._by_plan:
            self._own[task] = self._look_ups.informed(finder.best)

    def _raise_the_bar(self, finder: TaskSearch) -> None:
        """With no `solved`, the best reward so far stands for it, unless a judge would have had a say."""
        trials = self._trials
        if finder.best and finder.best.score and not self._has_judges:
            bar = trials.idle_reward if trials.best_reward is None else trials.best_reward
            if finder.best.score.reward > bar and finder.arguments_matter():
                trials.best_reward = finder.best.score.reward

    def _learn_from(self, finder: TaskSearch, success: Episode, like: Sequence[Task]) -> None:
        self._studied[success.task] = success
        self._look_ups.note(success, finder.states)
        if plans := self._study.plans(finder, success, like):
            self._demonstrate(plans)
        self._known = self._study.recent_plans()

    def _demonstrate(self, plans: Sequence[Plan]) -> None:
        left = [task for task in self._tasks if task not in self._by_plan]
        for start in range(0, len(left), 32):
            self._by_plan |= in_shown_order(self._trials, successes(self._trials, plans, left[start : start + 32]))
        self._own = {task: episode for task, episode in self._own.items() if task not in self._by_plan}
        self._failed -= self._by_plan.keys()

    def _most_like(self, task: Task) -> list[Task]:
        """The other tasks that were opened, those worded most like this one first."""
        if task not in self._wording:
            self._wording[task] = _opening_words(self._trials.play([(task, ())])[0]) & self._common
        others = [other for other in self._tasks[:_OPENED] if other != task and other in self._wording]
        return sorted(others, key=lambda other: len(self._wording[other] ^ self._wording[task]))

    def _is_nearly_explained(self) -> bool:
        return len(self._by_plan) >= (1 - _FEW) * len(self._tasks)

    def _demonstrations(self) -> list[Episode]:
        """Own successes count only where most tasks have one. Otherwise they are the lucky few."""
        found = dict(self._by_plan)
        if not self._is_nearly_explained() and len(self._own) >= 3 * len(self._failed):
            found |= self._own
            # Studied tasks came before all look-ups were known. Nor can a model tell beforehand which tasks need them.
            with suppress(OutOfEpisodes):
                for task, success in (self._studied | self._by_plan).items() if self._own else ():
                    found[task] = self._look_ups.informed(success)
        return [found[task] for task in self._tasks if task in found and self._trials.succeeded(found[task])]


def _wordings(openings: Sequence[frozenset[str]]) -> frozenset[str]:
    """The words of sentences that recur: a few tasks or more have the same three words, and no other task has those."""
    having = Counter(tuple(own for own in openings if word in own) for word in frozenset().union(*openings))
    alike = (group for group, words in having.items() if words >= 3 and len(group) >= max(4, 0.1 * len(openings)))
    return frozenset().union(*(frozenset.intersection(*group) for group in alike))


def _opening_words(episode: Episode) -> frozenset[str]:
    tools = (f"tool:{tool['function']['name']}" for tool in episode.tools)
    return words_in(episode.opening).union(tools)
