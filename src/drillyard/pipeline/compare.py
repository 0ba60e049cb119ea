"""Runs side by side: the settings that differ, and each one's result against the first's."""

from collections.abc import Sequence
from typing import Any

from drillyard.core.errors import InputError
from drillyard.core.statistics import Interval
from drillyard.pipeline.load import stored_recipe
from drillyard.runs.folder import RunFolder
from drillyard.runs.records import Record
from drillyard.runs.results import difference


def compare(runs: Sequence[RunFolder]) -> dict[str, Any]:
    """A run stands for its last evaluated stage. A task is shared if it has the same id and opens the same."""
    if len(runs) < 2:
        raise InputError("Give two or more run folders.")
    stages = [next((stage for stage in reversed(run.stages()) if stage["reward"]), None) for run in runs]
    settings = [stored_recipe(run).settings() for run in runs]
    values = {key: [each.get(key) for each in settings] for key in {key: None for each in settings for key in each}}
    records = [
        list(run.episodes(stage["name"], "eval")) if stage else [] for run, stage in zip(runs, stages, strict=True)
    ]
    return {
        "runs": [
            {"run": str(run.path), "stage": stage and stage["name"]}
            | {key: stage and stage[key] for key in ("reward", "solved")}
            for run, stage in zip(runs, stages, strict=True)
        ],
        "settings": {key: found for key, found in values.items() if any(value != found[0] for value in found)},
        "differences": [
            {"run": str(run.path)} | _paired(records[0], own) for run, own in zip(runs[1:], records[1:], strict=True)
        ],
    }


def _paired(first: Sequence[Record], second: Sequence[Record]) -> dict[str, int | Interval | None]:
    def tasks(records: Sequence[Record]) -> set[tuple[str, str]]:
        return {
            (record["task"], record["opening"][-1]["content"]) for record in records if record["reward"] is not None
        }

    shared = {task for task, _ in tasks(first) & tasks(second)}
    found = difference(*([record for record in side if record["task"] in shared] for side in (first, second)))
    return {"tasks": len(shared)} | (found or {"reward": None, "solved": None})
