"""What a run has logged, without its episodes: all that the live view, the charts and the diagnoses need."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from drillyard.interop.sources import BUILT_IN
from drillyard.report.diagnosis import can_diagnose, diagnose, mastered, plain_facts
from drillyard.runs.folder import RunFolder
from drillyard.runs.public import public_error, public_recipe

Row = dict[str, Any]
T = TypeVar("T")


@dataclass(kw_only=True)
class History:
    """`steps` holds each stage's metrics, `stages` the summary of the finished ones, `interim` mid-stage results.

    `recipe` has only what may leave the run folder.
    """

    recipe: dict[str, Any] = field(default_factory=dict)
    steps: dict[str, list[Row]] = field(default_factory=dict)
    stages: list[Row] = field(default_factory=list)
    interim: list[Row] = field(default_factory=list)

    @classmethod
    def read(cls, folder: RunFolder) -> "History":
        recipe = folder.recipe()
        history = cls(stages=folder.stages(), interim=folder.interim(), recipe=public_recipe(recipe))
        for row in folder.metrics():
            cause = row.get("commonest_error")
            history.add_step(row | {"commonest_error": public_error(cause, recipe)} if cause else row)
        return history

    def add_step(self, metrics: Row) -> None:
        self.steps.setdefault(metrics["stage"], []).append(metrics)

    def step_count(self) -> int:
        return sum(map(len, self.steps.values()))

    def evaluations(self) -> list[Row]:
        """Every held-out result in order, each with its `stage`. `step` is None at a stage's end."""
        ends = [stage | {"stage": stage["name"], "step": None} for stage in self.stages]
        order = list(dict.fromkeys([*(stage["name"] for stage in self.stages), *self.steps]))
        rows = [row for row in (*self.interim, *ends) if row["stage"] in order and ("episodes" in row or "also" in row)]
        return sorted(rows, key=lambda row: order.index(row["stage"]))

    def scored(self) -> list[Row]:
        """The stages that have figures for the model as it is exported."""
        return [stage for stage in self.stages if stage["reward"]]

    def overall(self) -> Row | None:
        """The last evaluated stage against the first."""
        return next((stage.get("overall") for stage in reversed(self.stages) if stage.get("episodes")), None)

    def faults(self, stage: str) -> dict[str, str]:
        return diagnose(self.steps.get(stage, ()), solvable=self._reports_solved(), limits=self._settings(stage))

    def fault_lines(self) -> list[str]:
        solvable = self._reports_solved()
        found = {
            stage: self.faults(stage) if can_diagnose(rows) else plain_facts(rows, self._settings(stage), solvable)
            for stage, rows in self.steps.items()
        }
        return [f"{stage}: {text}" for stage, faults in found.items() for text in faults.values()]

    def mastered(self) -> bool:
        """Whether the last stage leaves little to learn from its tasks."""
        return mastered([*self.steps.values()][-1], self._reports_solved()) if self.steps else False

    def _settings(self, stage: str) -> Row:
        phases = (phase for phase in self.recipe.get("phases", ()) if phase["name"] == stage)
        return next(phases, self.recipe.get("grpo", {}))

    def _reports_solved(self) -> bool:
        """Only a built-in is known to set `solved`. Any other environment shows it by doing so once."""
        return (
            self.recipe.get("env") in BUILT_IN
            or any(row.get("solved") for rows in self.steps.values() for row in rows)
            or any(row["solved"]["mean"] for row in (*self.stages, *self.interim) if row.get("solved"))
        )


def bins(items: Sequence[T], most: int) -> list[Sequence[T]]:
    """Neighbours put together, as few in each as leaves at most `most` bins."""
    size = max(1, -(-len(items) // most))
    return [items[start : start + size] for start in range(0, len(items), size)]
