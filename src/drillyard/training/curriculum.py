"""Drawing tasks by recent success, so that groups are spent where they are neither hopeless nor certain."""

import math
from collections.abc import Mapping, Sequence
from random import Random
from statistics import fmean

from drillyard.core.episode import Group, Score, Task

_NEW_SHARE = 0.5
# A task that is always or never solved keeps a tenth of the weight of one solved half the time.
_FLOOR = 0.025


class SuccessRates:
    """Running solve rates. A task not yet played takes its difficulty's, and an unplayed difficulty's is a half.

    Where `solved` is not reported, a reward counts by its place between the lowest and the highest so far.
    """

    def __init__(self, rates: Mapping[str, float] = {}) -> None:
        self.rates = dict(rates)

    def see(self, group: Group) -> None:
        if scores := [episode.score for episode in group.episodes if episode.score]:
            success = self._success(scores, group.episodes[0].env)
            for key in _keys(group.task):
                self.rates[key] = _NEW_SHARE * success + (1 - _NEW_SHARE) * self._rate(group.task, key)

    def _success(self, scores: Sequence[Score], env: str | None) -> float:
        if any(score.judged for score in scores):
            return fmean(score.solved for score in scores)
        # Each environment's range is kept with the rates, and so in a checkpoint.
        rewards, lowest, highest = [score.reward for score in scores], f"lowest {env}", f"highest {env}"
        low = self.rates[lowest] = min(self.rates.get(lowest, math.inf), *rewards)
        high = self.rates[highest] = max(self.rates.get(highest, -math.inf), *rewards)
        return (fmean(rewards) - low) / (high - low) if high > low else 0.0

    def draw(self, tasks: Sequence[Task], count: int, seed: int) -> list[Task]:
        rates = (self._rate(task, _keys(task)[0]) for task in tasks)
        return Random(seed).choices(tasks, [max(rate * (1 - rate), _FLOOR) for rate in rates], k=count)

    def _rate(self, task: Task, key: str) -> float:
        return self.rates.get(key, self.rates.get(_keys(task)[1], 0.5))


def _keys(task: Task) -> tuple[str, str]:
    return f"task {task.id}", f"difficulty {task.difficulty}"
