"""Results with their intervals, from the records of episodes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from drillyard.core.errors import RunError
from drillyard.core.statistics import mean_interval, rate_difference_interval, rate_interval
from drillyard.runs.records import Record


def result(records: Sequence[Record]) -> dict[str, Any]:
    """With several environments, also `by_env`."""
    if all(record["reward"] is None for record in records):
        raise RunError(f"All {len(records)} episodes failed. The first: {records[0]['error']}")
    by_env = {env: _result(own) for env, own in _by_env(records).items()}
    return _result(records) | ({"by_env": by_env} if by_env else {})


def _result(records: Sequence[Record]) -> dict[str, Any]:
    rewards = _by_task(records, "reward")
    return {
        "episodes": len(records),
        "errors": sum(record["reward"] is None for record in records),
        "reward": mean_interval(list(rewards.values())) if rewards else None,
        "solved": rate_interval(list(_by_task(records, "solved").values())) if _reports_solved(records) else None,
    }


def by_difficulty(records: Sequence[Record]) -> dict[str, dict[str, Any]]:
    """The result of each difficulty that has a score. Nothing where there is only one, or more than 20."""
    levels = sorted({record["difficulty"] for record in records if record["reward"] is not None})
    return {
        level: _result([r for r in records if r["difficulty"] == level]) for level in levels if 1 < len(levels) <= 20
    }


def difference(first: Sequence[Record], second: Sequence[Record]) -> dict[str, Any] | None:
    """Second minus first, over the tasks that both have a score for. None if there are none."""
    before, whole = _by_env(first), _difference(first, second)
    by_env = {env: _difference(before.get(env, ()), own) for env, own in _by_env(second).items()}
    return whole | {"by_env": by_env} if whole and by_env else whole


def _by_env(records: Sequence[Record]) -> Mapping[str, Sequence[Record]]:
    found = defaultdict(list)
    for record in records:
        if "env" in record:
            found[record["env"]].append(record)
    return found


def _difference(first: Sequence[Record], second: Sequence[Record]) -> dict[str, Any] | None:
    def paired(key: str) -> list[float]:
        before, after = _by_task(first, key), _by_task(second, key)
        return [after[task] - value for task, value in before.items() if task in after]

    if not (rewards := paired("reward")):
        return None
    solved = rate_difference_interval(paired("solved")) if _reports_solved([*first, *second]) else None
    return {"reward": mean_interval(rewards), "solved": solved}


def _reports_solved(records: Sequence[Record]) -> bool:
    """If it is said of any episode of an environment, those of which nothing is said were not solved."""
    return all(any(r["solved"] is not None for r in own) for own in _by_env(records).values() or [records])


def _by_task(records: Sequence[Record], key: str) -> Mapping[str, float]:
    values = defaultdict(list)
    for record in records:
        if record["reward"] is not None:
            values[record["task"]].append(record[key] or 0)
    return {task: fmean(found) for task, found in values.items()}
