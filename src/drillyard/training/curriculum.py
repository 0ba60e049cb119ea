"""Drawing tasks by recent success, so that groups are spent where they are neither hopeless nor certain."""

from collections.abc import Mapping, Sequence
from random import Random
from statistics import fmean

from drillyard.core.episode import Group, Task

_NEW_SHARE = 0.5
# A task that is always or never solved keeps a tenth of the weight of one solved half the time.
_FLOOR = 0.025


class SuccessRates:
    """Running solve rates. A task not yet played takes its difficulty's, and an unplayed difficulty's is a half."""

    def __init__(self, rates: Mapping[str, float] = {}) -> None:
        self.rates = dict(rates)

    def see(self, group: Group) -> None:
        if solved := [episode.score.solved for episode in group.episodes if episode.score]:
            for key in _keys(group.task):
                self.rates[key] = _NEW_SHARE * fmean(solved) + (1 - _NEW_SHARE) * self._rate(group.task, key)

    def draw(self, tasks: Sequence[Task], count: int, seed: int) -> list[Task]:
        rates = (self._rate(task, _keys(task)[0]) for task in tasks)
        return Random(seed).choices(tasks, [max(rate * (1 - rate), _FLOOR) for rate in rates], k=count)

    def _rate(self, task: Task, key: str) -> float:
        return self.rates.get(key, self.rates.get(_keys(task)[1], 0.5))


def _keys(task: Task) -> tuple[str, str]:
    return f"task {task.id}", f"difficulty {task.difficulty}"
