import math
from dataclasses import replace
from random import Random
from statistics import fmean

import pytest
import torch

from drillyard import Task
from drillyard.core.episode import Episode, Group, Outcome, Reply, Score, Turn
from drillyard.engine.agent import Agent
from drillyard.engine.model.passes import plain_logprobs
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.parts import resolve
from drillyard.rollout.loop import Rollout
from drillyard.runs.records import episode_metrics
from drillyard.training import advantages
from drillyard.training.groups import GroupPlayer
from drillyard.training.grpo import Grpo
from drillyard.training.optimizer import Optimizer
from drillyard.training.samples import sample_of
from drillyard.training.settings import GrpoSettings
from drillyard.training.stage import Batch
from tests.tiny import flat, load, relative
from tests.toys import Letters

TASK = Task(id="t")


def episode(length, reward, solved=False, outcome=Outcome.FINISHED):
    tokens = tuple(Random(length).choices(range(200), k=length))
    turn = Turn(reply=Reply(), context_tokens=(1, 2, 3), sampled_tokens=tokens, sampler_logprobs=(-5.0,) * length)
    score = None if reward is None else Score(reward=reward, solved=solved)
    return Episode(task=TASK, outcome=outcome, turns=(turn,), score=score, error=None if score else "broke")


def batch_of(*groups):
    return Batch(groups=[Group(task=TASK, episodes=tuple(group)) for group in groups])


def grpo_stage(model, rollout, tasks, **values):
    settings = GrpoSettings(**{"learning_rate": 5e-5} | values)
    return Grpo(model, GroupPlayer(rollout, tasks, settings, 0), settings)


def step_gradient(model, batch, **settings):
    """The gradient that one step's first update gets, and the step's metrics. The weights are put back."""
    before, gradients = model.snapshot(), {}
    hooks = [
        weight.register_post_accumulate_grad_hook(lambda w, name=name: gradients.update({name: w.grad.clone()}))
        for name, weight in model.trainable().items()
    ]
    metrics = grpo_stage(model, None, [], **settings).learn(1, batch)
    for hook in hooks:
        hook.remove()
    model.restore(before)
    return flat(gradients[name] for name in before) if gradients else None, metrics


def rewards_while_training(folder, rank):
    grpo = {"steps": 25, "tasks_per_step": 2, "max_turn_tokens": 6, "learning_rate": 0.02 if rank else 0.005}
    recipe = load_recipe({"model": folder, "env": "-", "lora.rank": rank, "grpo": grpo, "eval.temperature": 1})
    agent, settings = Agent.load(resolve(recipe).agent), recipe.grpo
    rollout = Rollout(make_env=Letters, policy=agent.policy())
    stage, rewards = grpo_stage(agent.model, rollout, Letters().tasks("train"), **grpo), []
    for step in range(1, settings.steps + 1):
        batch = stage.gather(step)
        assert (stage.learn(step, batch)["logprob_gap_max"] or 0) < 1e-3
        rewards.append(episode_metrics(batch.episodes)["reward"])
    return rewards


def rose(rewards):
    return fmean(rewards[-5:]) > fmean(rewards[:3]) + 0.25


@pytest.mark.parametrize("rank", [0, 8])
def test_reward_rises(tiny, rank):
    assert rose(rewards_while_training(tiny(), rank))


def test_reward_does_not_rise_when_the_advantages_sign_is_flipped(tiny, monkeypatch):
    def flipped(groups, scale):
        return [[-value for value in group] for group in advantages.advantages(groups, scale)]

    monkeypatch.setattr("drillyard.training.samples.advantages", flipped)
    rewards = rewards_while_training(tiny(), 8)
    assert not rose(rewards) and fmean(rewards[-5:]) < fmean(rewards[:3])


def test_an_excluded_episode_is_counted_and_changes_nothing(tiny):
    model, scored = load(tiny()), [episode(4, -1), episode(5, -0.5), episode(6, -1.5)]
    with_error = batch_of([*scored[:2], episode(7, None, outcome=Outcome.ENV_ERROR), scored[2]])
    assert torch.equal(step_gradient(model, with_error)[0], step_gradient(model, batch_of(scored))[0])
    assert (episode_metrics(with_error.episodes)["errors"], episode_metrics(with_error.episodes)["reward"]) == (1, -1)


def test_the_log_tells_all_solved_from_all_failed(tiny):
    groups = [[episode(n, reward, solved=reward == 1) for n in (3, 4, 5)] for reward in (1, 0, 0.1)]
    gradient, metrics = step_gradient(load(tiny()), batch_of(*groups))
    assert (gradient, metrics["loss"]) == (None, 0.0)
    assert [metrics[key] for key in ("flat_groups", "flat_all_solved", "flat_all_failed")] == [1, 1 / 3, 2 / 3]


@pytest.mark.parametrize(
    "settings", [{}, {"loss_type": "grpo"}, {"loss_type": "bnpo", "importance_sampling_level": "sequence", "beta": 0.1}]
)
def test_the_gradient_is_the_same_however_the_step_is_split(tiny, settings):
    batch = batch_of([episode(length, reward) for length, reward in zip((2, 3, 10, 25), (1, 0, 0.3, 0.9), strict=True)])
    whole, _ = step_gradient(load(tiny()), batch, **settings)
    for path in ("auto", "plain"):
        for budget in (1, 8, 16, 30):
            pieces, _ = step_gradient(load(tiny(), token_budget=budget, path=path), batch, **settings)
            assert relative(pieces, whole) < 1e-5


def test_skipping_flat_groups_leaves_the_gradient_as_it_was(tiny):
    # A KL term forces a pass for every episode, and at the first step it adds nothing.
    model, batch = load(tiny()), batch_of([episode(4, 1), episode(5, 0)], [episode(6, 1), episode(7, 1)])
    assert relative(step_gradient(model, batch)[0], step_gradient(model, batch, beta=0.1)[0]) < 1e-5


def test_masked_episodes_still_set_the_baseline_but_carry_no_loss(tiny):
    model, cut = load(tiny()), episode(9, 0, outcome=Outcome.OUT_OF_TOKENS)
    other = replace(cut, turns=episode(12, 0).turns)
    first, second = (
        step_gradient(model, batch_of([episode(4, 1), last]), mask_truncated_completions=True)[0]
        for last in (cut, other)
    )
    assert first.norm() > 0 and torch.equal(first, second)


def test_later_updates_on_a_batch_are_clipped(tiny):
    batch = batch_of([episode(1, 1), episode(2, 0)])
    _, metrics = step_gradient(load(tiny()), batch, num_iterations=8, learning_rate=0.02, epsilon=0.01)
    assert metrics["grad_norm"] == 0.0


def test_the_learning_rate_rises_and_then_falls(tiny):
    settings = GrpoSettings(steps=6, warmup_steps=2, learning_rate=3.0, lr_scheduler_type="linear")
    optimizer = Optimizer(load(tiny()), settings)
    assert [optimizer.learning_rate(step) for step in range(1, 7)] == [1, 2, 3, 2.25, 1.5, 0.75]


def test_an_inexact_samplers_mismatch_is_corrected_and_logged(tiny):
    model, episodes = load(tiny()), [episode(4, 1), episode(5, 0)]
    with torch.no_grad():
        own = [plain_logprobs(model, [sample_of(each)], 1.0) for each in episodes]

    def gradient(shift, **settings):
        """With a sampler whose log-probs are this far below the trainer's."""
        turns = [
            replace(each.turns[0], exact=False, sampler_logprobs=tuple((logprobs - shift).tolist()))
            for each, logprobs in zip(episodes, own, strict=True)
        ]
        batch = batch_of([replace(each, turns=(turn,)) for each, turn in zip(episodes, turns, strict=True)])
        assert episode_metrics(batch.episodes)["entropy"] is None or episode_metrics(batch.episodes)["entropy"] > 0
        return step_gradient(model, batch, **settings)

    plain, _ = step_gradient(model, batch_of(episodes))
    doubled, metrics = gradient(math.log(2))
    assert relative(doubled, 2 * plain) < 1e-4
    assert [metrics[f"ratio_{which}"] for which in ("min", "mean", "max")] == pytest.approx([2, 2, 2], rel=1e-4)
    assert relative(gradient(5.0)[0], 3 * plain) < 1e-4
    assert relative(gradient(5.0, vllm_importance_sampling_correction=False)[0], plain) < 1e-6
    unknown, metrics = gradient(math.nan)
    assert relative(unknown, plain) < 1e-6 and metrics["logprob_gap"] is None
