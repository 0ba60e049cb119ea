from random import Random

import pytest
from scipy import stats

from drillyard import Task
from drillyard.core.statistics import mean_interval, rate_difference_interval, rate_interval
from drillyard.evaluation.plays import choose_plays
from drillyard.runs.results import difference, result


def bounds(interval):
    return interval["low"], interval["high"]


def records(*rewards):
    return [{"task": task, "reward": reward, "solved": reward == 1, "error": None} for task, reward in rewards]


def test_intervals_match_scipys():
    values = [0.1, 0.9, 0.4, 0.45, 1.0]
    assert bounds(mean_interval(values)) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    for solved in (0, 3, 20):
        expected = stats.binomtest(solved, 20).proportion_ci(method="wilson")
        assert bounds(rate_interval([1] * solved + [0] * (20 - solved))) == pytest.approx(expected)


@pytest.mark.parametrize(("gained", "lost"), [(0.3, 0.1), (0.04, 0.01), (0.5, 0.0)])
def test_the_paired_rate_interval_covers_the_truth(gained, lost):
    rng = Random(0)
    trials = (rng.choices([1, -1, 0], [gained, lost, 1 - gained - lost], k=48) for _ in range(1500))
    covered = sum(low <= gained - lost <= high for low, high in map(bounds, map(rate_difference_interval, trials)))
    assert covered / 1500 > 0.93


def test_one_task_gives_no_interval():
    assert mean_interval([0.5]) == {"mean": 0.5, "low": None, "high": None}


def test_differences_are_paired_by_task_and_skip_excluded_episodes():
    first = records(("a", 0.0), ("b", 10.0), ("c", 20.0), ("d", None))
    second = records(("d", 99.0), ("c", 21.0), ("b", 11.0), ("a", 1.0))
    assert difference(first, second)["reward"] == {"mean": 1.0, "low": 1.0, "high": 1.0}
    assert (result(first)["errors"], result(first)["reward"]["mean"]) == (1, 10.0)


def test_repeating_a_task_does_not_narrow_the_interval():
    once = records(("a", 0.0), ("b", 1.0), ("c", 0.5))
    assert result(once * 10)["reward"] == result(once)["reward"]


def test_plays_depend_on_the_seed_alone_and_repeat_tasks_last():
    tasks = [Task(id=str(n)) for n in range(10)]
    plays = choose_plays(tasks, 13, seed=1)
    assert plays[:10] == choose_plays(tasks, "all", seed=1) != choose_plays(tasks, "all", seed=2)
    assert {task for task, _ in plays[:10]} == set(tasks) and len({seed for _, seed in plays}) == 13
