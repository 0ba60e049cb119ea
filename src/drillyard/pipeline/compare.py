"""Runs side by side: the settings that differ, and each one's result against the first's."""

import tomllib
from collections.abc import Collection, Sequence
from typing import Any

from drillyard.core.errors import InputError
from drillyard.pipeline.changes import by_key, flatten
from drillyard.pipeline.load import stored_recipe
from drillyard.runs.folder import RunFolder
from drillyard.runs.public import public_recipe
from drillyard.runs.records import Record
from drillyard.runs.results import difference


def compare(runs: Sequence[RunFolder]) -> dict[str, Any]:
    """A run stands for its last evaluated stage. A task is shared if it has the same id and opens the same."""
    if len(runs) < 2:
        raise InputError("Give two or more run folders.")
    stages = [next((stage for stage in reversed(run.stages()) if stage.get("episodes")), None) for run in runs]
    settings = [by_key(stored_recipe(run)) for run in runs]
    values = {key: [each.get(key) for each in settings] for key in {key: None for each in settings for key in each}}
    records = [list(run.episodes_of(stage)) if stage else [] for run, stage in zip(runs, stages, strict=True)]
    return {
        "runs": [
            {"run": str(run.path), "stage": stage and stage["name"]}
            | {key: stage and stage[key] for key in ("reward", "solved", "episodes", "errors", "decoding")}
            for run, stage in zip(runs, stages, strict=True)
        ],
        "settings": {key: found for key, found in values.items() if any(value != found[0] for value in found)},
        "differences": [
            {"run": str(run.path)} | _paired(records[0], own) for run, own in zip(runs[1:], records[1:], strict=True)
        ],
    }


def public_settings(runs: Sequence[RunFolder], differing: Collection[str]) -> dict[str, list[Any]]:
    """The settings that differ, with only the values that may leave each run's folder."""
    public = [dict(flatten(public_recipe(tomllib.loads(stored_recipe(run).to_toml())))) for run in runs]
    keys = dict.fromkeys(key for own in public for key in own)  # A hidden table has one key for all that is in it.
    shown = [key for key in keys if any(f"{other}.".startswith(f"{key}.") for other in differing)]
    return {key: [own.get(key) for own in public] for key in shown}


def _paired(first: Sequence[Record], second: Sequence[Record]) -> dict[str, Any]:
    """An episode that failed before its opening stays in, to be counted as excluded."""
    ours, theirs = (
        {record["task"]: record["opening"][-1]["content"] for record in side if record["opening"]}
        for side in (first, second)
    )
    ids = {record["task"] for record in first} & {record["task"] for record in second}
    shared = {task for task in ids if task not in ours or task not in theirs or ours[task] == theirs[task]}
    found = difference(*([record for record in side if record["task"] in shared] for side in (first, second)))
    return {"tasks": len(shared) if found else 0} | (found or {"reward": None, "solved": None})
