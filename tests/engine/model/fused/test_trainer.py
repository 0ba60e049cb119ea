import pytest
import torch

from drillyard.engine.kernels import buffers
from drillyard.engine.kernels import native as kernels
from drillyard.engine.model.fused import frozen_head
from drillyard.engine.model.passes import passes, plain_logprobs
from drillyard.engine.model.sample import Sample
from tests.engine.model.test_passes import assert_passes_agree, random_tree, with_system_prompt
from tests.tiny import load, relative, take_gradient, torch_threads


def in_passes(model, samples):
    found = {}
    for part in passes(model, samples):
        found |= part
        if torch.is_grad_enabled():
            torch.cat(list(part.values())).sum().backward()
    return torch.cat([found[index] for index in range(len(samples))]).detach()


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_many_tiles_agree_with_the_plain_pass(wide_heads, threads, monkeypatch):
    model, native, backward = load(wide_heads), [], kernels.NativeBlock.backward
    assert model.trains_fused()
    monkeypatch.setattr(frozen_head, "_SLICE", 64)
    monkeypatch.setattr(kernels.NativeBlock, "backward", lambda *arguments: native.append(backward(*arguments)))
    with torch_threads(threads):
        assert_passes_agree(model, random_tree(1, count=6, longest=260))
    assert threads == 4 or bool(native) == bool(kernels.compiler())


def test_tiles_on_threads_give_the_same_bits_each_time_over_several_passes(wide_heads):
    model, samples = load(wide_heads, token_budget=1000), with_system_prompt(random_tree(1, 8, 200), length=400)
    plain = plain_logprobs(model, samples, 1.0)
    plain.sum().backward()
    wanted = take_gradient(model)
    with torch_threads(2):
        first, second = ((in_passes(model, samples), take_gradient(model)) for _ in range(2))
        with torch.no_grad():
            assert torch.equal(in_passes(model, samples), first[0])
    assert all(map(torch.equal, first, second))
    assert (first[0] - plain).abs().max() < 1e-4 and relative(first[1], wanted) < 1e-4


def test_a_tile_with_no_target_still_passes_its_gradient_on(tiny):
    tokens = tuple(number % 200 for number in range(1200))
    assert_passes_agree(load(tiny()), [Sample(tokens=tokens, targets=(1198, 1199))])


def test_activations_grow_with_the_depth_and_not_with_its_square(tiny, monkeypatch):
    model, sizes, empty = load(tiny()), [], buffers.Arena.empty

    def counted(arena, *shape):
        sizes[-1] += (tensor := empty(arena, *shape)).numel()
        return tensor

    monkeypatch.setattr(buffers.Arena, "empty", counted)
    for length in (200, 2000):
        sizes.append(0)
        in_passes(model, [Sample(tokens=(5,) * (length + 1), targets=tuple(range(1, length + 1)))])
    assert sizes[1] == 10 * sizes[0] > 0


def test_an_arena_hands_out_separate_tensors_and_its_pages_are_used_again(monkeypatch):
    monkeypatch.setattr(buffers, "_CHUNK", 64)
    shared, sizes = buffers.BufferPool(), (30, 3, 30, 0, 100, 5)
    with buffers.Arena(shared) as arena:
        tensors = [arena.empty(size).fill_(size) for size in sizes]
        assert all((tensor == len(tensor)).all() for tensor in tensors)
    assert buffers.Arena(shared).empty(64).data_ptr() == tensors[0].data_ptr()
