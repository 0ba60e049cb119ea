from random import Random

import pytest
from scipy import stats

from drillyard import Task
from drillyard.core.statistics import difference_interval, mean_interval
from drillyard.evaluation.plays import choose_plays
from drillyard.runs.results import difference, result

TRIALS = 400


def bounds(interval):
    return interval["low"], interval["high"]


def records(*rewards):
    return [{"task": task, "reward": reward, "solved": reward == 1, "error": None} for task, reward in rewards]


def coverage(truth, draw):
    """The share of simulated intervals that hold `truth`. None may lack width."""
    rng = Random(0)
    found = [bounds(draw(rng)) for _ in range(TRIALS)]
    assert all(low < high for low, high in found)
    return sum(low <= truth <= high for low, high in found) / TRIALS


@pytest.mark.parametrize("tasks", [5, 20, 48, 200])
def test_a_rate_is_covered_at_every_true_rate_and_stays_within_0_and_1(tasks):
    found = [bounds(mean_interval([1] * solved + [0] * (tasks - solved))) for solved in range(tasks + 1)]
    assert all(0 <= low < high <= 1 for low, high in found)
    assert found[3] == pytest.approx(stats.binomtest(3, tasks).proportion_ci(method="exact"))
    for rate in (n / 200 for n in range(201)):
        chances = stats.binom.pmf(range(tasks + 1), tasks, rate)
        assert sum(chance for chance, (low, high) in zip(chances, found, strict=True) if low <= rate <= high) > 0.95


@pytest.mark.parametrize(
    "chances",
    [
        {1.1: 0.98, 0.1: 0.02},
        {0.1: 0.97, 1.0: 0.03},
        {10.0: 0.96, 0.0: 0.04},
        {1.0: 0.9, 0.8: 0.08, 0.0: 0.02},
        {-1.0: 0.3, 0.2: 0.4, 2.0: 0.3},
    ],
)
def test_a_bounded_reward_is_covered_though_its_rare_values_are_often_not_seen(chances):
    truth = sum(value * chance for value, chance in chances.items())
    assert coverage(truth, lambda rng: mean_interval(rng.choices(list(chances), list(chances.values()), k=48))) > 0.93


@pytest.mark.parametrize(("gained", "lost"), [(0.3, 0.1), (0.04, 0.01), (0.02, 0), (0.5, 0), (0.98, 0), (0, 0)])
def test_a_paired_gain_is_covered(gained, lost):
    def draw(rng):
        pairs = rng.choices([(0, 1), (1, 0), (1, 1)], [gained, lost, 1 - gained - lost], k=48)
        return difference_interval(*zip(*pairs, strict=True))

    assert coverage(gained - lost, draw) > 0.93


@pytest.mark.parametrize("sizes", [[5] * 10, [1, 1, 2, 2, 3, 4, 5, 8, 10, 14], [12] * 4])
@pytest.mark.parametrize("likeness", [0.05, 0.5, 0.95])
@pytest.mark.parametrize("rate", [0.5, 0.8, 0.95])
def test_tasks_that_share_a_source_are_covered_however_alike_they_are(sizes, likeness, rate):
    clusters, strength = [n for n, size in enumerate(sizes) for _ in range(size)], 1 / likeness - 1

    def draw(rng):
        own = [rng.betavariate(rate * strength, (1 - rate) * strength) for _ in sizes]
        return mean_interval([rng.random() < own[cluster] for cluster in clusters], clusters)

    assert coverage(rate, draw) > 0.92


def test_a_large_sample_gets_about_students_interval():
    rng = Random(0)
    values = [rng.random() for _ in range(1000)]
    assert bounds(mean_interval(values)) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(), abs=1e-3)


def test_one_task_gives_no_interval():
    assert mean_interval([0.5]) == {"mean": 0.5, "low": None, "high": None}


def test_differences_are_paired_by_task_and_skip_excluded_episodes():
    first = records(("a", 0.0), ("b", 10.0), ("c", 20.0), ("d", None))
    second = records(("d", 99.0), ("c", 21.0), ("b", 11.0), ("a", 1.0))
    assert (difference(first, second)["reward"]["mean"], difference(first, second)["excluded"]) == (1.0, 0.25)
    assert (result(first)["errors"], result(first)["reward"]["mean"]) == (1, 10.0)


def test_repeating_a_task_does_not_narrow_the_interval():
    once = records(("a", 0.0), ("b", 1.0), ("c", 0.5))
    assert result(once * 10)["reward"] == result(once)["reward"]


def test_results_and_gains_are_clustered_as_the_records_say():
    before, after = (records(*((str(n), float(n < solved)) for n in range(50))) for solved in (10, 25))
    clustered = [record | {"cluster": f"function-{int(record['task']) // 5}"} for record in after]
    for key in ("reward", "solved"):
        assert result(clustered)[key]["low"] < result(after)[key]["low"] - 0.1
        assert difference(before, clustered)[key]["low"] < 0 < difference(before, after)[key]["low"]


def test_plays_depend_on_the_seed_alone_and_repeat_tasks_last():
    tasks = [Task(id=str(n)) for n in range(10)]
    plays = choose_plays(tasks, 13, seed=1)
    assert plays[:10] == choose_plays(tasks, "all", seed=1) != choose_plays(tasks, "all", seed=2)
    assert {task for task, _ in plays[:10]} == set(tasks) and len({seed for _, seed in plays}) == 13
