from collections import Counter
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import pytest

from drillyard import Task
from drillyard.core.episode import Group, Score
from drillyard.training.curriculum import SuccessRates
from tests.tiny import load
from tests.training.test_grpo import episode, grpo_stage

RATES = {"certain": 1.0, "hopeless": 0.0, "open": 0.5}
TASKS = [Task(id=f"{level}-{n}", difficulty=level) for level in RATES for n in range(30)]


def groups(tasks, size, seed):
    rng = Random(seed)
    wins = [[rng.random() < RATES[task.difficulty] for _ in range(size)] for task in tasks]
    return [
        Group(task=task, episodes=tuple(episode(2 + n, float(won), won) for n, won in enumerate(results)))
        for task, results in zip(tasks, wins, strict=True)
    ]


def steps(tiny, count, tasks=TASKS, **settings):
    stage = grpo_stage(load(tiny()), SimpleNamespace(groups=groups), tasks, steps=count, **settings)
    for step in range(1, count + 1):
        batch = stage.gather(step)
        stage.learn(step, batch)
        yield [group.task for group in batch.groups]


def test_flat_groups_are_redrawn_with_new_tasks_until_the_step_is_full(tiny):
    first, second = steps(tiny, 2, max_redraws=30)
    assert [sum(task.difficulty == "open" for task in tasks) for tasks in (first, second)] == [4, 4]
    assert len(set(first + second)) == len(first + second) > 8


def test_redrawing_stops_at_its_limit(tiny):
    (tasks,) = steps(tiny, 1, tasks=TASKS[:60], max_redraws=2)
    assert len(tasks) == 12


def test_learnable_sampling_turns_to_the_tasks_that_are_sometimes_solved(tiny):
    drawn = [task.difficulty for tasks in steps(tiny, 30, task_sampling="learnable") for task in tasks]
    late = Counter(drawn[40:])
    assert late["open"] > 0.65 * late.total() and late["certain"] and late["hopeless"]


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-10, -1), (200, 900)])
def test_where_solved_is_not_reported_learnable_sampling_goes_by_reward(low, high):
    rates = SuccessRates()
    for group in groups(TASKS * 4, 8, 0):
        scores = (Score(reward=high if e.score.solved else low, judged=False) for e in group.episodes)
        rates.see(replace(group, episodes=tuple(replace(group.episodes[0], score=score) for score in scores)))
    assert Counter(task.difficulty for task in rates.draw(TASKS, 200, 0))["open"] > 130
