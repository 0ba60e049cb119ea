"""Models with convolutions or linear attention. The twin is the padded pass that shares nothing."""

from dataclasses import replace
from functools import partial

import pytest

from drillyard.engine.model import forks
from drillyard.engine.model.passes import plain_logprobs
from drillyard.engine.model.sample import Sample
from drillyard.engine.samplers.local import LocalSampler
from tests.engine.model.fused.test_trainer import in_passes
from tests.engine.model.test_passes import random_tree, with_system_prompt
from tests.engine.samplers.test_local import converse, gap, samples_of
from tests.tiny import FAMILIES, load, relative, save_tiny, take_gradient

LINEAR = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "head_dim": 16}


@pytest.fixture(scope="module", params=["lfm2", "qwen3_5_text"])
def folder(request, tmp_path_factory):
    shape = FAMILIES["llama"] | LINEAR | {"layer_types": ["linear_attention", "full_attention"]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FAMILIES, "qwen3_5_text", shape)
        return save_tiny(tmp_path_factory.mktemp("hybrid"), request.param)


def forks_of(model):
    return model.backend.forks_sampling, model.backend.forks_update


def count_tokens(model):
    fed = []
    model.module.get_input_embeddings().register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))
    return fed


@pytest.mark.parametrize("rank", [0, 4])
def test_the_update_computes_a_shared_prompt_once_and_has_the_same_gradient(folder, rank):
    model, samples = load(folder, rank), with_system_prompt(random_tree(0, longest=12), length=100)
    samples += [Sample(tokens=(7, 8, 9), targets=targets) for targets in ((1,), (2,), (1, 2))]
    assert all(forks_of(model))
    fed, wanted = count_tokens(model), plain_logprobs(model, samples, 1.0)
    wanted.sum().backward()
    gradient, plain = take_gradient(model), fed.pop()
    assert (in_passes(model, samples) - wanted).abs().max() < 1e-4 and relative(take_gradient(model), gradient) < 1e-4
    assert sum(fed) < plain / 3


def test_sampling_forks_the_state_where_episodes_part_and_draws_the_same_tokens(folder, monkeypatch):
    monkeypatch.setattr("drillyard.engine.samplers.plain_engine.worth_forking", lambda *_: True)
    model = load(folder)
    fed, play = count_tokens(model), partial(converse, seeds=range(8), length=5)
    forked, spent = play(LocalSampler(model)), sum(fed)
    model.backend = replace(model.backend, forks_sampling=False)
    assert samples_of(play(LocalSampler(model))) == samples_of(forked) and spent < 0.75 * (sum(fed) - spent)
    assert gap(model, forked) < 1e-4


def test_a_state_that_is_not_carried_over_turns_the_fork_off(folder, monkeypatch):
    extended = forks._extended

    def forgetful(*given):
        cache = extended(*given)
        cache.layers[0].conv_states[0].zero_()
        return cache

    monkeypatch.setattr(forks, "_extended", forgetful)
    assert not any(forks_of(load(folder)))


def test_passes_end_between_tasks_and_keep_to_their_budget():
    samples = [Sample(tokens=(task,) * 90 + (n,) * 11, targets=(90, 100)) for task in (20, 21) for n in range(4)]
    assert forks.split_by_prompt(samples, 1000) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert forks.split_by_prompt(samples, 115) == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_in_16_bits_only_the_families_tested_here_fork(folder, monkeypatch):
    assert all(forks_of(load(folder, dtype="bfloat16")))
    monkeypatch.setattr("drillyard.engine.model.backends.choose._KNOWN_TO_FORK", ())
    assert not any(forks_of(load(folder, dtype="bfloat16"))) and all(forks_of(load(folder)))
