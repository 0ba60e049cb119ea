"""Keeping the best episodes, and starting later groups from them."""

from dataclasses import replace

import pytest

from drillyard import Env, tool
from drillyard.core.episode import Episode, Group, MixedTask, Outcome, Reply, Score, Task, Turn
from drillyard.core.tokenset import TokenSet
from drillyard.engine.grammar.trail import trail_of
from drillyard.envs.configured import Configured
from drillyard.rollout.loop import Rollout
from drillyard.training.archive import Archive
from tests.engine.grammar.test_sampling import agent_for

TURN = Turn(reply=Reply(), context_tokens=(1,), sampled_tokens=(2,), grammar=(TokenSet.of([2]),))


def group(name, *rewards, turn=TURN):
    played = Episode(task=Task(id=name), outcome=Outcome.FINISHED, turns=(turn,))
    scores = (None if reward is None else Score(reward=reward) for reward in rewards)
    return Group(task=played.task, episodes=tuple(replace(played, score=score) for score in scores))


def kept(archive):
    return [(entry.task, entry.reward) for entry in archive.entries]


def test_the_best_come_first_and_of_equals_the_newest():
    archive = Archive()
    archive.see([group("a", 0, 2, 1), group("b", -3, None, -1), group("flat", 5, 5), group("failed", None, None)])
    archive.see([group("c", 2, 0), group("b", -1, 3)])
    assert kept(archive) == [("b", 3), ("c", 2), ("a", 2)]
    assert Archive(archive.state()).entries == archive.entries


def test_an_episode_is_dropped_after_four_groups_that_do_not_better_it():
    archive = Archive()
    archive.see([group("a", 0, 1)] * 4)
    archive.see([group("a", 0, 2)] * 4)
    assert kept(archive) == [("a", 2)]
    archive.see([group("a", 2, 2)])
    assert kept(archive) == []


@pytest.mark.parametrize("change", [{"cut": True}, {"restart": True}, {"grammar": ()}])
def test_an_episode_that_cannot_be_followed_is_not_kept(change):
    archive = Archive()
    archive.see([group("a", 0, 1, turn=replace(TURN, **change))])
    assert kept(archive) == []


class Dial(Env):
    max_turns, says = 3, "Click"

    def reset(self, task):
        return "Turn it."

    @tool
    def turn(self, to: int) -> str:
        """Turn the dial."""
        return self.says

    def reward(self):
        return 0.0


class Changed(Dial):
    says = "Clack"


def test_siblings_follow_an_episode_for_some_turns_and_no_further_than_the_environment_repeats_it(tiny):
    agent = agent_for(tiny(), grpo={"max_turn_tokens": 16})
    task, other = Dial().tasks("train")[:2]
    (first,) = Rollout(make_env=Dial, policy=agent.policy(agent.spec.training[0])).episodes([(task, 0)])
    policy = replace(agent.policy(agent.spec.training[0]), trails={task.id: trail_of(first)})

    def followed(env, task):
        counts = set()
        for episode in Rollout(make_env=env, policy=policy).groups([task], 24, 1)[0].episodes:
            counts.add(count := sum(all(among.size == 1 for among in turn.grammar) for turn in episode.turns))
            assert trail_of(episode)[:count] == trail_of(first)[:count]
            assert not any(any(turn.sampler_logprobs) for turn in episode.turns[:count])
        return counts

    assert followed(Dial, task) == {0, 1, 2, 3}
    assert followed(Changed, task) == {0, 1}
    assert followed(Dial, other) == {0}

    mixture = Configured(make=Dial, members={name: Configured(make=Dial) for name in "ab"})
    policy = replace(policy, trails={f"a/{task.id}": trail_of(first)})
    ours, namesake = (MixedTask(id=f"{name}/{task.id}", env=name, own=task) for name in "ab")
    assert followed(mixture, ours) == {0, 1, 2, 3}
    assert followed(mixture, namesake) == {0}
