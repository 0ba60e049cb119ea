from random import Random

import pytest
import torch

from drillyard.engine.kernels.buffers import MISSING, Arena, Lease
from drillyard.engine.model.fused import frozen_head
from drillyard.engine.model.fused.layer import FusedLayer
from drillyard.engine.model.passes import joined_logprobs, passes, plain_logprobs
from drillyard.engine.model.sample import Sample
from tests.engine.model.test_passes import assert_passes_agree, random_tree, with_system_prompt
from tests.tiny import load, relative, take_gradient, torch_threads


def recomputed(monkeypatch):
    """The rows of each recomputation in a layer, from now on."""
    rows, real = [], FusedLayer.recompute
    monkeypatch.setattr(FusedLayer, "recompute", lambda *given: rows.append(len(given[2])) or real(*given))
    return rows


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
def test_checkpointing_recomputes_activations_and_changes_no_bit(tiny, monkeypatch, rank):
    samples, found, rows = with_system_prompt(random_tree(1, 8, 100), length=400), [], recomputed(monkeypatch)
    for recomputes in (False, True):
        model = load(tiny("qwen3"), rank, token_budget=1000, gradient_checkpointing=recomputes)
        with torch_threads(2):
            found.append((in_passes(model, samples), take_gradient(model)))
        assert bool(rows) == recomputes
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


@pytest.mark.parametrize("seed", range(20))
def test_a_row_that_a_lease_says_it_has_was_never_overwritten(seed):
    rng = Random(seed)
    arena, live, written = Arena(1, (3, 7), floats=rng.randrange(400), capacity=200), [], 0
    for number in range(1, 12):
        live = [(lease, own) for lease, own in live if rng.random() < 0.7]
        lease = None  # It would keep its rows.
        (lease := Lease(arena)).grow(rng.randrange(15))
        live.append((lease, number))
        places = lease.optional_places(torch.arange(lease.start, lease.end))
        arena.needed[0][lease.start : lease.end], arena.optional[0][places[places != MISSING]] = number, -number
        for lease, own in live:
            places = lease.optional_places(torch.arange(lease.start, lease.end))
            optional = arena.optional[0][places[places != MISSING]]
            assert (arena.needed[0][lease.start : lease.end] == own).all() and (optional == -own).all()
            written += len(optional)
    assert written or arena.floats < 40
