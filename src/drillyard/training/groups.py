"""The groups of a GRPO step: which tasks are drawn, and how flat groups are replaced."""

from collections.abc import Mapping, Sequence
from typing import Any

from drillyard.core.episode import Group, Task
from drillyard.core.seeds import derive
from drillyard.rollout.loop import Rollout
from drillyard.training.advantages import is_flat_group
from drillyard.training.curriculum import SuccessRates
from drillyard.training.draws import draw_tasks
from drillyard.training.settings import GrpoSettings
from drillyard.training.stage import Batch, FailureWatch


class GroupPlayer:
    """`play` changes nothing that is saved, so it may be interrupted. `move_past` commits a step's draws."""

    def __init__(self, rollout: Rollout, tasks: Sequence[Task], settings: GrpoSettings, seed: int) -> None:
        self._rollout = rollout
        self._tasks = tasks
        self._settings = settings
        self._seed = seed
        self._watch = FailureWatch(settings.steps)
        self._drawn = 0
        self._success = SuccessRates()

    def play(self, step: int) -> Batch:
        """A group for each task. Up to `max_redraws` times, a new task is then played for each flat group."""
        settings, groups = self._settings, list[Group]()
        for attempt in range(1 + settings.max_redraws):
            if wanted := settings.tasks_per_step - sum(not is_flat_group(group) for group in groups):
                tasks = self._draw(self._drawn + len(groups), wanted)
                seed = derive(self._seed, step, attempt) if attempt else derive(self._seed, step)
                groups += self._rollout.groups(tasks, settings.group_size, seed)
        batch = Batch(groups=groups)
        self._watch.see(batch.episodes)
        return batch

    def to_train_on(self, batch: Batch) -> Sequence[Group]:
        """Groups that were redrawn take the places of flat ones."""
        if not self._settings.max_redraws:
            return batch.groups
        return sorted(batch.groups, key=is_flat_group)[: self._settings.tasks_per_step]

    def move_past(self, batch: Batch) -> None:
        self._drawn += len(batch.groups)
        if self._settings.task_sampling == "learnable":
            for group in batch.groups:
                self._success.see(group)

    def state(self) -> dict[str, Any]:
        return {"drawn": self._drawn, "success": self._success.rates}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._drawn, self._success = state["drawn"], SuccessRates(state["success"])

    def _draw(self, position: int, count: int) -> list[Task]:
        if self._settings.task_sampling == "learnable":
            return self._success.draw(self._tasks, count, derive(self._seed, "learnable", position))
        return draw_tasks(self._tasks, position, count, self._seed)
