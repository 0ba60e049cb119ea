import pytest
import torch

from drillyard.engine.kernels.buffers import ActivationBuffer
from drillyard.engine.model.fused import frozen_head
from drillyard.engine.model.passes import joined_logprobs, passes, plain_logprobs
from drillyard.engine.model.sample import Sample
from tests.engine.model.test_passes import assert_passes_agree, random_tree, with_system_prompt
from tests.tiny import load, relative, take_gradient, torch_threads


def in_passes(model, samples):
    found = {}
    for part in passes(model, samples):
        found |= part
        if torch.is_grad_enabled():
            torch.cat([scores.logprobs for scores in part.values()]).sum().backward()
    return torch.cat([found[index].logprobs for index in range(len(samples))]).detach()


@pytest.mark.parametrize("threads", [1, 2, 4])
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "mistral"])
def test_many_tiles_agree_with_the_plain_pass(tiny, family, threads, monkeypatch):
    model = load(tiny(family))
    assert model.backend.backward
    monkeypatch.setattr(frozen_head, "_SLICE", 64)
    with torch_threads(threads):
        assert_passes_agree(model, random_tree(1, count=6, longest=260))


@pytest.mark.parametrize("rank", [0, 4])
def test_tiles_on_threads_give_the_same_bits_each_time_over_several_passes(tiny, rank):
    model, samples = (
        load(tiny("qwen3"), rank, token_budget=1000),
        with_system_prompt(random_tree(1, 8, 200), length=400),
    )
    plain = plain_logprobs(model, samples, 1.0)
    plain.sum().backward()
    wanted = take_gradient(model)
    with torch_threads(2):
        first, second = ((in_passes(model, samples), take_gradient(model)) for _ in range(2))
        with torch.no_grad():
            assert torch.equal(in_passes(model, samples), first[0])
    assert all(map(torch.equal, first, second))
    assert (first[0] - plain).abs().max() < 1e-4 and relative(first[1], wanted) < 1e-4


@pytest.mark.parametrize("rank", [0, 4])
def test_recomputing_activations_keeps_only_each_layers_input_and_changes_no_bit(tiny, rank):
    samples, found = with_system_prompt(random_tree(1, 8, 200), length=400), []
    for recomputes in (False, True):
        model = load(tiny("qwen3"), rank, token_budget=1000, gradient_checkpointing=recomputes)
        assert (model.backend.decoder(model).kept == model.config.hidden_size) == recomputes
        with torch_threads(2):
            found.append((in_passes(model, samples), take_gradient(model)))
    assert all(map(torch.equal, *found))


def test_a_tile_with_no_target_still_passes_its_gradient_on(tiny):
    tokens = tuple(number % 200 for number in range(1200))
    assert_passes_agree(load(tiny()), [Sample(tokens=tokens, targets=(1198, 1199))])


def test_two_passes_may_wait_for_their_backward_pass_together(tiny):
    model, trees = load(tiny(), token_budget=60), [random_tree(0), random_tree(1, count=2), random_tree(2, count=2)]
    gradients = []
    for way in (joined_logprobs, plain_logprobs):
        sum(way(model, samples, 1.0).sum() for samples in trees).backward()
        gradients.append(take_gradient(model))
    assert relative(*gradients) < 1e-4


@pytest.mark.filterwarnings("error:This model")
def test_a_token_budget_beyond_any_memory_reserves_none_of_it(tiny):
    model = load(tiny(), token_budget=10**12)
    assert model.backend.backward


def test_leases_never_overlap_and_their_rows_are_used_again():
    buffer = ActivationBuffer(2, 4)
    first, second = buffer.lease(3, spare=5), buffer.lease(5, spare=0)
    assert (first.start, first.end, second.start, second.end) == (0, 3, 3, 8) and second.rows is first.rows
    del second
    assert buffer.fits_beside(first, 5) and not buffer.fits_beside(first, 6) and buffer.lease(2, spare=0).start == 3
    assert buffer.lease(6, spare=0).rows is not first.rows and not buffer.fits_beside(first, 0)
