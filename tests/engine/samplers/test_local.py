import asyncio
from dataclasses import replace
from random import Random

import pytest
import torch
from transformers import GenerationConfig

from drillyard.core.background import wait_for
from drillyard.engine.agent import Agent
from drillyard.engine.model.backends.tree import TreeBackend
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.passes import joined_logprobs, plain_logprobs
from drillyard.engine.model.sample import Sample
from drillyard.engine.samplers.base import Request, Sampling
from drillyard.engine.samplers.local import LocalSampler
from drillyard.envs.ops.env import Ops
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.parts import resolve
from drillyard.rollout.loop import Rollout
from drillyard.training.samples import sample_of
from tests.tiny import FAMILIES, load, save_tiny

STOPS = frozenset(range(20))


def converse(sampler, seeds, sampling=Sampling(), turns=3, length=8, stops=STOPS):  # noqa: B008
    """For each seed, (sample, sampler's log-probs) of a conversation with a shared opening and one of two tasks."""

    async def one(seed):
        tokens, targets, logprobs, allowed = list(range(30, 60)) + [70 + seed % 2] * 6, [], [], []
        for turn in range(turns):
            request = Request(tokens=tokens, max_tokens=length, stop_ids=stops, seed=seed, sampling=sampling)
            completion = await sampler.sample(request)
            targets += range(len(tokens), len(tokens) + len(completion.tokens))
            logprobs += completion.logprobs
            allowed += completion.allowed
            tokens += [*completion.tokens, *[100 + turn] * 4]
            await asyncio.sleep(Random(seed).random() / 200)
        return Sample(tokens=tuple(tokens), targets=tuple(targets), allowed=tuple(allowed)), logprobs

    async def together():
        return await asyncio.gather(*map(one, seeds))

    return wait_for(together())


def watch_passes(monkeypatch, measure=lambda tree, nodes: len(nodes)):
    """A list that gets a figure for each pass of the sampler: by default, the number of tokens in it."""
    seen, inputs = [], LanguageModel.inputs

    def watching(model, tree, nodes):
        seen.append(measure(tree, nodes))
        return inputs(model, tree, nodes)

    monkeypatch.setattr(LanguageModel, "inputs", watching)
    return seen


def samples_of(played):
    return [sample for sample, _ in played]


def draws(played):
    """With the size of each set and not its members: rounding decides between tokens that tie at top-p's edge."""
    return [(sample.tokens, sample.targets, [among.size for among in sample.allowed]) for sample, _ in played]


def gap(model, played, temperature=1.0):
    with torch.no_grad():
        own = plain_logprobs(model, samples_of(played), temperature).cpu()
    return (own - torch.tensor([value for _, values in played for value in values])).abs().max().item()


@pytest.mark.parametrize("family", FAMILIES)
def test_both_engines_sample_the_same_tokens_with_the_models_own_log_probs(tiny, family):
    sampling = Sampling(temperature=0.8, top_p=0.95)
    model, plain = load(tiny(family)), load(tiny(family), path="plain")
    played, twin = (converse(LocalSampler(which), range(5), sampling) for which in (model, plain))
    assert draws(played) == draws(twin)
    assert len(set(samples_of(played))) == 5
    assert gap(model, played, 0.8) < 1e-4 and gap(model, twin, 0.8) < 1e-4


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_the_fused_copy_samples_as_the_model_itself_does(tiny, family):
    model = load(tiny(family))
    assert model.backend.name == "fused"
    folded = converse(LocalSampler(model), range(4))
    model.backend = TreeBackend()
    assert samples_of(converse(LocalSampler(model), range(4))) == samples_of(folded)
    assert gap(model, folded) < 1e-4


@pytest.mark.parametrize("decoding", ["single", "drafts", "bursts"])
def test_batching_and_memory_do_not_change_an_episode(tiny, decoding):
    model = load(tiny())
    together = converse(LocalSampler(model, decoding), range(12))
    alone = [converse(LocalSampler(model, "single"), [seed])[0] for seed in range(12)]
    assert samples_of(together) == samples_of(alone)
    for room in (16, 130):
        model.set_budget(replace(model.budget, tokens=5, cache_tokens=room))
        squeezed = converse(LocalSampler(model, decoding), range(12))
        assert samples_of(squeezed) == samples_of(alone) and gap(model, squeezed) < 1e-4


def test_episodes_wait_for_room_in_the_store(tiny, monkeypatch):
    model = load(tiny())
    sizes = watch_passes(monkeypatch, lambda tree, nodes: len(tree.tokens))
    converse(LocalSampler(model, "single"), range(24))
    assert max(sizes) > 600
    sizes.clear()
    model.set_budget(replace(model.budget, cache_tokens=200))
    converse(LocalSampler(model, "single"), range(24))
    assert max(sizes) <= 200


def test_each_distinct_token_is_computed_once_across_turns_and_groups(tiny, monkeypatch):
    model = load(tiny())
    model.set_budget(replace(model.budget, cache_tokens=380))  # Room for the tree, but not for each episode apart.
    computed = watch_passes(monkeypatch)
    samples = samples_of(converse(LocalSampler(model, "single"), range(8), Sampling(top_k=2)))
    assert sum(computed) == len({sample.inputs[: end + 1] for sample in samples for end in range(len(sample.inputs))})


def test_a_weight_update_drops_what_was_cached(tiny):
    model = load(tiny())
    sampler = LocalSampler(model)
    before = converse(sampler, range(3))
    model.restore({name: -2 * weight.flip(0) for name, weight in model.snapshot().items()})
    assert gap(model, converse(sampler, range(3))) < 1e-4 < gap(model, before)


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_a_pad_id_that_is_also_a_stop_id_ends_a_turn(tmp_path, path):
    model = load(save_tiny(tmp_path, pad_token_id=0, eos_token_id=[0, 1]), path=path)
    played = converse(LocalSampler(model), range(300), turns=1)
    replies = [[sample.tokens[target] for target in sample.targets] for sample in samples_of(played)]
    assert all(not STOPS & set(reply[:-1]) and (len(reply) == 8 or reply[-1] in STOPS) for reply in replies)
    assert {0, 1} <= {reply[-1] for reply in replies}
    assert gap(model, played) < 1e-4


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_the_checkpoints_generation_settings_are_ignored(tmp_path, path):
    folder = save_tiny(tmp_path)
    GenerationConfig(do_sample=True, top_k=1, temperature=0.1, repetition_penalty=3.0).save_pretrained(folder)
    model = load(folder, path=path)
    played = converse(LocalSampler(model), range(0, 12, 2))
    assert len(set(samples_of(played))) == 6
    assert gap(model, played) < 1e-4


@pytest.mark.slow
def test_sampler_and_trainer_agree_on_the_real_model():
    from huggingface_hub import model_info, try_to_load_from_cache

    recipe = load_recipe("ops", {"grpo.max_turn_tokens": 12, "compute.device": "cpu"})
    if not try_to_load_from_cache(recipe.model, "model.safetensors"):
        try:
            model_info(recipe.model, timeout=10)
        except Exception:
            pytest.skip(f"{recipe.model} cannot be downloaded")
    agent, generator = Agent.load(resolve(recipe).agent), torch.Generator().manual_seed(0)
    agent.model.restore(
        {n: 0.01 * torch.randn(w.shape, generator=generator) for n, w in agent.model.snapshot().items()}
    )
    rollout = Rollout(make_env=Ops, policy=agent.policy(), max_turns=2)
    episodes = rollout.groups(Ops().tasks("train")[:1], 3, seed=0)[0].episodes
    sampled = torch.tensor([value for e in episodes for turn in e.turns for value in turn.sampler_logprobs])
    with torch.no_grad():
        for way in (joined_logprobs, plain_logprobs):
            assert (way(agent.model, [sample_of(e) for e in episodes], 1.0) - sampled).abs().max() < 1e-3


def test_a_row_that_waits_for_others_with_another_temperature_survives_their_eviction(tiny):
    model = load(tiny())
    model.set_budget(replace(model.budget, cache_tokens=90))
    asked = [(1, 2, 1.0), (2, 50, 0.5), (3, 9, 1.0)]
    requests = [
        Request(tokens=[seed] * 30, max_tokens=count, stop_ids=set(), seed=seed, sampling=Sampling(temperature=heat))
        for seed, count, heat in asked
    ]

    async def together(sampler, requests):
        return [completion.tokens for completion in await asyncio.gather(*map(sampler.sample, requests))]

    alone = [wait_for(together(LocalSampler(model, "single"), [request]))[0] for request in requests]
    assert wait_for(together(LocalSampler(model, "single"), requests)) == alone
