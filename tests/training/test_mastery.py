"""When a stage stops early."""

import pytest

from drillyard.core.episode import Episode, Group, Outcome, Score, Task
from drillyard.training.mastery import is_mastered, mastered_share

TASK = Task(id="t", seed=0)


def group(*rewards, judged=True):
    """A reward of None is an excluded episode, and one of 0.5 or more is solved."""
    scores = [None if r is None else Score(reward=r, solved=judged and r >= 0.5, judged=judged) for r in rewards]
    return Group(task=TASK, episodes=tuple(Episode(task=TASK, outcome=Outcome.FINISHED, score=s) for s in scores))


def test_a_warm_up_ends_after_24_demonstrations_in_a_row_are_reproduced():
    exact, slip, empty = ({"kind": "warmup", "demonstrations": n, "reproduced": k} for n, k in ((6, 6), (6, 5), (0, 0)))
    assert is_mastered([slip, *[exact] * 4])
    assert not any(map(is_mastered, [[], [exact] * 3, [*[exact] * 3, slip, exact], [empty] * 9]))


@pytest.mark.parametrize(("solved", "steps"), [(1.0, 3), (None, 8)])
def test_grpo_ends_after_several_steps_in_which_every_group_is_mastered(solved, steps):
    whole, most = ({"kind": "grpo", "solved": solved, "mastered_groups": share} for share in (1.0, 0.75))
    assert is_mastered([most, *[whole] * steps])
    assert not is_mastered([whole] * (steps - 1)) and not is_mastered([*[whole] * steps, most])


@pytest.mark.parametrize(
    ("rewards", "mastered"),
    [
        ((1, 1, 1, 0), True),
        ((0.6, 0.6, 0.6, 0.6), True),
        ((1, 1, 0, 0), False),
        ((0.2, 0.2, 0.2, 0.2), False),
        ((0.6, 0.6, 0.6, 0.9), False),
        ((1, None, None, None), False),
    ],
)
def test_a_group_is_mastered_if_most_of_it_succeeds_and_nothing_does_better(rewards, mastered):
    assert mastered_share([group(*rewards)]) == mastered


def test_with_no_solved_a_group_has_to_earn_the_steps_best_reward():
    assert mastered_share([group(1, 1, 0, judged=False), group(0.1, 0.1, 0.1, judged=False)]) == 0.5
    assert mastered_share([group(0, 0, 0, judged=False)]) == 0
