"""The grammar in the sampler and in the trainer."""

from dataclasses import replace

import pytest
import torch

from drillyard.core.errors import InputError
from drillyard.engine.agent import Agent
from drillyard.engine.kernels.head import Head
from drillyard.engine.model.backends.plain import PlainBackend
from drillyard.engine.model.passes import joined_logprobs, passes
from drillyard.engine.samplers.local import LocalSampler
from drillyard.envs.base import WrapperEnv
from drillyard.envs.tools import marked_tools
from drillyard.pipeline.defaults import settled
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.parts import resolve
from drillyard.rollout.loop import Rollout
from drillyard.training.samples import sample_of
from tests.engine.model.test_passes import loss_and_gradient
from tests.engine.samplers.test_local import watch_passes
from tests.tiny import load, relative, save_tiny
from tests.toys import Guess


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With spare rows in its head, and a shape that the fused path takes."""
    return save_tiny(tmp_path_factory.mktemp("grammar"), head_dim=32, vocab_size=1100)


def agent_for(folder, **overrides):
    return Agent.load(
        resolve(
            load_recipe({"model": folder, "env": "-", "grpo.max_turn_tokens": 40, "tool_format": "compact"}, overrides)
        ).agent
    )


def play(agent, sampler, env=Guess, count=6):
    policy = replace(agent.policy(agent.spec.training[0]), sampler=sampler)
    return Rollout(make_env=env, policy=policy).groups(env().tasks("train")[:1], count, 0)[0].episodes


class Talker(Guess):
    def reply(self, text):
        return "Go on."


@pytest.mark.parametrize("env", [Guess, Talker])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "top_p": 0.9, "top_k": 40}])
def test_every_engine_plays_the_same_episodes_with_the_trainers_log_probs(folder, sampling, env):
    agent, model = agent_for(folder, grpo=sampling), load(folder)
    samplers = [LocalSampler(model, way) for way in ("single", "drafts", "bursts")]
    first, *others = (play(agent, sampler, env) for sampler in (*samplers, LocalSampler(load(folder, path="plain"))))
    samples = list(map(sample_of, first))
    for episodes in (first, *others):
        assert list(map(sample_of, episodes)) == samples
        sampled = torch.tensor([value for e in episodes for turn in e.turns for value in turn.sampler_logprobs])
        with torch.no_grad():
            assert (joined_logprobs(model, samples, sampling.get("temperature", 1.0)) - sampled).abs().max() < 1e-4
    calls = [call for episode in first for turn in episode.turns for call in turn.reply.calls]
    assert (calls or env is Talker) and not any(call.error for call in calls)
    assert env is Talker or not any(turn.cut for episode in first for turn in episode.turns)


@pytest.mark.parametrize("options", [{}, {"rank": 0}, {"head_chunk": 3, "gradient_checkpointing": True}])
def test_masked_log_probs_and_their_gradient_are_the_plain_passes(folder, options):
    model = load(folder, token_budget=10**5, **options)
    episodes = play(agent_for(folder), LocalSampler(model), Talker)
    samples = [replace(sample_of(e), grammar=sum((turn.grammar for turn in e.turns), ())) for e in episodes]
    assert {allowed.few for sample in samples for allowed in sample.allowed} == {True, False}

    def with_the_grammars_mass(model, samples, temperature):
        (part,) = passes(model, samples, temperature)
        return torch.cat([values for _, s in sorted(part.items()) for values in (s.logprobs, s.grammar_log_mass)])

    found = loss_and_gradient(model, with_the_grammars_mass, samples, 0.8)
    model.backend = PlainBackend()
    wanted = loss_and_gradient(model, with_the_grammars_mass, samples, 0.8)
    assert (found[0] - wanted[0]).abs().max() < 1e-4 and relative(found[2], wanted[2]) < 1e-3


def test_a_forced_token_costs_no_pass_and_few_choices_cost_no_whole_head(folder, monkeypatch):
    class Answering(WrapperEnv, Guess):
        @property
        def tools(self):
            return {"answer": marked_tools(self)["answer"]}

    agent, model, widths, forward = agent_for(folder), load(folder), [], Head.forward
    monkeypatch.setattr(Head, "forward", lambda *args: widths.append((out := forward(*args)).shape[1]) or out)
    passes = watch_passes(monkeypatch)
    (episode,) = play(agent, LocalSampler(model, "single"), Answering, 1)
    choices = sum(allowed.size > 1 for turn in episode.turns for allowed in turn.allowed)
    # A turn's last choice is overruled where a second call would not fit.
    assert len(passes) - len(episode.turns) <= choices < len(sample_of(episode).targets) - 12
    assert max(widths, default=0) <= 12


def test_vllm_says_at_the_start_that_it_has_no_grammar(folder):
    agent = agent_for(folder, **{"grpo.grammar": False})

    def with_vllm(grammar):
        recipe = load_recipe({"model": folder, "env": "-", "vllm.mode": "colocate", "grpo.grammar": grammar})
        own = replace(agent, spec=resolve(recipe).agent).with_grammars()
        return own, settled(recipe, has_tools=True, why_no_grammar=own.no_grammar, tool_format="compact").grpo

    own, grpo = with_vllm("auto")
    assert any("not held to a grammar: vLLM" in note for note in own.notes())
    assert (grpo.grammar, grpo.credit) == (False, "episode")
    with pytest.raises(InputError, match=r"grpo\.grammar cannot be true: vLLM"):
        with_vllm(True)
