from statistics import stdev

import pytest

from drillyard import Task
from drillyard.core.episode import Episode, Group, Outcome, Reply, Score, Turn
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy
from drillyard.training.samples import samples_by_group
from drillyard.training.settings import GrpoSettings
from tests.scripted import play
from tests.toys import Guess

TASK = Task(id="t")


def episode(reward, *results, paid=0.0):
    """A turn of one token for each result. The first turn is `paid` part of the reward."""
    turns = [
        Turn(
            reply=Reply(),
            context_tokens=(1,),
            sampled_tokens=(2,),
            results=({"role": "tool", "content": text},),
            reward=0.0 if place else paid,
        )
        for place, text in enumerate(results)
    ]
    return Episode(task=TASK, outcome=Outcome.FINISHED, turns=tuple(turns), score=Score(reward=reward))


def credited(*episodes, credit="turn"):
    settings = GrpoSettings(credit=credit, scale_rewards="none")
    groups = samples_by_group([Group(task=TASK, episodes=episodes)], settings)
    return [pytest.approx(lesson.sample.advantages) for lessons in groups for lesson in lessons]


def test_a_turn_is_compared_with_those_that_answered_the_same_observation():
    group = episode(1, "found", "end"), episode(0, "found", "end"), episode(0, "lost", "end"), episode(0, "gone", "end")
    assert credited(*group, credit="episode") == [(0.75, 0.75), *[(-0.25, -0.25)] * 3]
    assert credited(*group) == [(0.75, 0.625), (-0.25, -0.375), (-0.25, -0.25), (-0.25, -0.25)]


def test_a_turn_gets_no_credit_from_its_peers_for_a_reward_that_came_before_it():
    assert credited(episode(1, "on", "end", paid=1), episode(1, "on", "end")) == [(0, -0.25), (0, 0.25)]
    assert credited(episode(1, "on", "end", paid=1), episode(1, "on", "end"), credit="episode") == []


def test_with_one_turn_it_is_the_episodes_advantage():
    assert credited(episode(1, "a"), episode(0, "b")) == [(0.5,), (-0.5,)]


class Paying(Guess):
    def reward_so_far(self):
        return 0.25 + 0.5 * self.done


def test_each_turn_records_what_it_earned():
    played = play(Rollout(make_env=Paying, policy=ScriptedPolicy("oracle")))
    assert [turn.reward for turn in played.turns] == [0.25, 0.5]


def test_a_step_reward_that_is_no_number_excludes_the_episode():
    class Broken(Guess):
        def reward_so_far(self):
            return None

    played = play(Rollout(make_env=Broken, policy=ScriptedPolicy("oracle")))
    assert played.score is None and "reward_so_far is None" in played.error


def test_scaled_by_batch_turns_and_episodes_are_divided_by_the_same_spread():
    small = episode(1, "found", "end"), episode(0, "found", "end"), episode(0, "lost", "end")
    groups = [Group(task=TASK, episodes=group) for group in (small, (episode(30, "a", "b"), episode(0, "a", "c")))]

    def values(scale):
        found = samples_by_group(groups, GrpoSettings(credit="turn", scale_rewards=scale))
        return [value for items in found for item in items for value in item.sample.advantages]

    assert values("batch") == pytest.approx([value / stdev([1, 0, 0, 30, 0]) for value in values("none")], rel=1e-4)
