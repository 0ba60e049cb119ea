"""Results with their intervals, from the records of episodes. Every figure that is shown anywhere is computed here."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from drillyard.core.errors import RunError
from drillyard.core.seeds import derive
from drillyard.core.statistics import Interval, difference_interval, mean_interval
from drillyard.runs.records import Record

Result = dict[str, Any]

# With a larger share of episodes excluded, the rest may be just the ones that went well.
MOST_EXCLUDED = 0.05

_MOST_DIFFICULTIES = 20


def require_a_score(records: Sequence[Record]) -> None:
    if all(record["reward"] is None for record in records):
        raise RunError(f"All {len(records)} episodes failed. The first: {records[0]['error']}")


def result(records: Sequence[Record]) -> Result:
    """Also `by_env` with several environments, and `by` where the records have the value of a key."""
    judged = _reports_solved(records)
    by_env = {env: _result(own, _reports_solved(own)) for env, own in _by_env(records).items()}
    by = {
        key: {value: _result(own, judged) for value, own in sorted(_by_value(records, key).items())}
        for record in records[:1]
        for key in record.get("by", ())
    }
    return _result(records, judged) | ({"by_env": by_env} if by_env else {}) | ({"by": by} if by else {})


def difference(first: Sequence[Record], second: Sequence[Record]) -> Result | None:
    """Second minus first, over the tasks that both have a score for. None if there are none.

    If episodes were excluded, `excluded` is the larger of the two sides' shares.
    """
    before, whole = _by_env(first), _difference(first, second)
    by_env = {env: _difference(before.get(env, ()), own) for env, own in _by_env(second).items()}
    return whole | {"by_env": by_env} if whole and by_env else whole


def stage_result(records: Sequence[Record], earlier: Mapping[str, Sequence[Record]]) -> Result:
    """`earlier` has the episodes that each stage before played in the same way, in order, or none if it did not.

    `gain` is against the stage just before, and `overall` against the first that has a score.
    """
    first = next((name for name, own in earlier.items() if _by_task(own, "reward")), None)
    overall = difference(earlier[first], records) if first else None
    levels, judged = _grouped(records, lambda record: record["difficulty"]), _reports_solved(records)
    shown = sorted(levels) if 1 < len(levels) <= _MOST_DIFFICULTIES else []
    return result(records) | {
        "gain": difference([*earlier.values()][-1], records) if earlier else None,
        "overall": overall and {"against": first} | overall,
        "by_difficulty": {level: _result(levels[level], judged) for level in shown},
    }


def played_as(stage: Result, decoding: Mapping[str, Any] | None) -> Result | None:
    """A stage's result under this decoding, if it has one. Figures of two decodings are never paired."""
    results = [found for found in (stage, *stage.get("also", {}).values()) if "episodes_file" in found]
    return next((found for found in results if found["decoding"] == decoding), None)


def ranking(records: Sequence[Record]) -> Result:
    """The best of several checkpoints was partly lucky, so it is chosen on half of the tasks and reported on the rest.

    `selection` is the mean reward on the first half, or None if too many episodes were excluded to trust it.
    """
    clusters = sorted(set(_clusters(records).values()), key=lambda cluster: derive(*cluster))
    first_half = set(clusters[::2])
    halves = _grouped(records, lambda record: _cluster(record) in first_half)
    rewards = _by_task(halves[True], "reward")
    return {
        "selection": fmean(rewards.values()) if rewards and _excluded(records) <= MOST_EXCLUDED else None,
        "confirmation": _result(halves[False], _reports_solved(records)) if halves[False] else None,
    }


def _result(records: Sequence[Record], judged: bool) -> Result:
    def interval(key: str) -> Interval | None:
        values, clusters = _by_task(records, key), _clusters(records)
        return mean_interval(list(values.values()), [clusters[task] for task in values]) if values else None

    return {
        "episodes": len(records),
        "errors": sum(record["reward"] is None for record in records),
        "reward": interval("reward"),
        "solved": interval("solved") if judged else None,
    }


def _difference(first: Sequence[Record], second: Sequence[Record]) -> Result | None:
    tasks = sorted(_by_task(first, "reward").keys() & _by_task(second, "reward").keys())
    clusters = _clusters(second)

    def interval(key: str) -> Interval:
        before, after = ([side[task] for task in tasks] for side in (_by_task(first, key), _by_task(second, key)))
        return difference_interval(before, after, [clusters[task] for task in tasks])

    if not tasks:
        return None
    found = {"reward": interval("reward"), "solved": interval("solved") if _reports_solved([*first, *second]) else None}
    excluded = max(_excluded(first), _excluded(second))
    return found | {"excluded": excluded} if excluded else found


def _excluded(records: Sequence[Record]) -> float:
    return fmean(record["reward"] is None for record in records)


def _reports_solved(records: Sequence[Record]) -> bool:
    """If it is said of any episode of an environment, those of which nothing is said were not solved."""
    return all(any(r["solved"] is not None for r in own) for own in _by_env(records).values() or [records])


def _cluster(record: Record) -> tuple[str, ...]:
    return (record.get("env", ""), record["cluster"]) if "cluster" in record else (record["task"],)


def _clusters(records: Sequence[Record]) -> dict[str, tuple[str, ...]]:
    return {record["task"]: _cluster(record) for record in records}


def _by_task(records: Sequence[Record], key: str) -> Mapping[str, float]:
    scored = _grouped([record for record in records if record["reward"] is not None], lambda record: record["task"])
    return {task: fmean(record[key] or 0 for record in own) for task, own in scored.items()}


def _by_env(records: Sequence[Record]) -> Mapping[str, list[Record]]:
    return _grouped([record for record in records if "env" in record], lambda record: record["env"])


def _by_value(records: Sequence[Record], key: str) -> Mapping[str, list[Record]]:
    return _grouped(records, lambda record: record["by"][key])


def _grouped(records: Sequence[Record], key: Callable[[Record], Any]) -> Mapping[Any, list[Record]]:
    found = defaultdict(list)
    for record in records:
        found[key(record)].append(record)
    return found
