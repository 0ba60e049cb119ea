"""Evaluating a run afterwards, on other tasks than those that it kept out of training."""

from collections.abc import Sequence
from typing import Literal

from drillyard.core.episode import Task
from drillyard.core.textfile import user_path
from drillyard.evaluation.settings import EvalSettings
from drillyard.interop.sources import Source
from drillyard.pipeline.hold_out import HoldOut, opens_quickly
from drillyard.pipeline.provenance import trained_by
from drillyard.pipeline.recipe import Recipe
from drillyard.report.terminal import Terminal
from drillyard.runs.folder import RunFolder


def was_evaluated_on(run: str, tasks: Sequence[Task]) -> bool:
    own = {record["task"] for record in RunFolder(user_path(run)).episodes("baseline", "eval")}
    return own.issuperset(task.id for task in tasks)


def leave_out_trained(source: Source, run: str, recipe: Recipe, episodes: int | Literal["all"], seed: int) -> None:
    """Give `source` other held-out tasks in place of any that `run` trained on. With no others, only say so."""
    if all(map(opens_quickly, source.members().values())):
        return
    asked, notes = {"model": run, "seed": seed, "eval": EvalSettings(episodes=episodes)}, list[str]()
    unseen = HoldOut(recipe.model_copy(update=asked), source, notes).unseen_by(trained_by(str(user_path(run))))
    for name, ids in unseen.items():
        if ids:
            source.members()[name].hold_out_only(set(ids))
    for note in notes:
        Terminal().note(f"Warning: {note}", style="yellow")
