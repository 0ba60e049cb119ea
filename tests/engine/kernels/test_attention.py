import tracemalloc
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch

from drillyard.engine.kernels.attention_shapes import Layer
from drillyard.engine.kernels.cpu import Kernels
from drillyard.engine.tree import Span, TokenTree, deal
from tests.tiny import relative, torch_threads

LAYER = Layer(index=0, scale=1.0, softcap=None, window=None)
SHAPES = pytest.mark.parametrize(
    ("group", "window", "scale"), [(1, None, 0.2), (3, None, 4.0), (7, None, 0.2), (2, 5, 0.2)]
)


def random_paths(seed):
    rng, sequences, tree, spans = Random(seed), [()], TokenTree(), []
    for _ in range(8):
        stem = rng.choice(sequences)
        sequences.append(stem[: rng.randint(0, len(stem))] + tuple(rng.choices(range(99), k=rng.randint(1, 150))))
    for tokens in sorted(sequences[1:]):
        if count := tree.extend(path := [], tokens):
            spans.append(Span(path=np.array(path), count=count))
    return spans, len(tree)


def by_kernels(kernels, spans, layer, query, pairs, gradient):
    attention, rows = kernels.attention(spans), query.flatten(1)
    saved = pairs.flatten(1), rows, torch.full_like(rows, torch.nan), torch.full(query.shape[:2], torch.nan)
    of_query, of_pairs = gradient.clone(), torch.zeros_like(pairs)
    attention.forward(layer, *saved)
    attention.backward(layer, *saved, of_query.flatten(1), of_pairs.flatten(1))
    return saved[2].view_as(query), of_query, of_pairs


def by_definition(spans, layer, query, pairs, gradient):
    """A dense mask and autograd, in double precision."""
    seen = torch.zeros(len(query), len(query), dtype=torch.bool)
    for span in spans:
        for depth, node in enumerate(span.path):
            seen[node, span.path[: depth + 1][-(layer.window or 0) :]] = True
    query, pairs = (part.double().requires_grad_() for part in (query, pairs))
    key, value = (part.repeat_interleave(2 * query.shape[1] // pairs.shape[1], 1) for part in pairs.chunk(2, 1))
    scores = torch.einsum("qhw,khw->hqk", query, key) * layer.scale
    scores = (torch.tanh(scores / layer.softcap) * layer.softcap if layer.softcap else scores).masked_fill(
        ~seen, -torch.inf
    )
    out = torch.einsum("hqk,khw->qhw", scores.softmax(-1), value)
    return out.detach(), *torch.autograd.grad(out, (query, pairs), gradient.double())


def random_case(width, group, window, scale):
    (spans, nodes), generator = random_paths(group), torch.Generator().manual_seed(group)
    query, gradient, pairs = (torch.randn(nodes, h, width, generator=generator) for h in (2 * group, 2 * group, 4))
    return spans, Layer(index=0, scale=scale, softcap=None, window=window), query, pairs, gradient


def assert_as_defined(kernels, case, threads):
    with torch_threads(threads):
        found = by_kernels(kernels, *case)
    for fast, plain in zip(found, by_definition(*case), strict=True):
        assert relative(fast, plain) < 2e-5


@SHAPES
@pytest.mark.parametrize(("width", "threads"), [(64, 1), (128, 3), (10, 2)])
def test_the_c_kernel_attends_as_the_definition_says(native, width, threads, group, window, scale):
    assert_as_defined(native, random_case(width, group, window, scale), threads)


@SHAPES
@pytest.mark.parametrize("threads", [1, 4])
def test_torchs_kernel_attends_as_the_definition_says(threads, group, window, scale):
    assert_as_defined(Kernels(), random_case(8, group, window, scale), threads)


@SHAPES
def test_a_nodes_result_has_the_same_bits_in_any_batch(native, group, window, scale):
    spans, layer, query, pairs, _ = random_case(64, group, window, scale)

    def in_batches(count):
        dealt, out = deal(spans, count), torch.empty(len(query), 2 * group * 65)
        sizes = [sum(span.count for span in own) for own in dealt]
        for own, asked, rows in zip(dealt, query.flatten(1).split(sizes), out.split(sizes), strict=True):
            native.attention(own).forward(layer, pairs.flatten(1), asked, rows[:, 2 * group :], rows[:, : 2 * group])
        return out

    with torch_threads(2):
        assert torch.equal(in_batches(1), in_batches(7)) and torch.equal(in_batches(1), in_batches(len(query)))


@pytest.mark.parametrize("window", [None, 100])
def test_masks_do_not_grow_with_the_square_of_the_depth(window):
    nodes, query = 3000, torch.zeros(3000, 64)
    tracemalloc.start()  # It sees NumPy's memory, which is what blocks keep.
    attention = Kernels().attention([Span(path=np.arange(nodes), count=nodes)])
    attention.forward(replace(LAYER, window=window), query, query, torch.empty_like(query), torch.empty(nodes, 2))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < nodes * nodes / 2  # Less than a byte for each pair of a node and an ancestor.


def test_the_c_kernel_passes_a_nan_on_and_is_not_spoilt_by_it(native):
    # The optimizer skips an update whose gradient is not finite, so one must not turn into a number.
    spans, query, pairs = [Span(path=np.arange(9), count=9)], torch.ones(9, 2, 32), torch.ones(9, 2, 32)
    pairs[0, 0, 0] = torch.nan
    assert all(part.isnan().all() for part in by_kernels(native, spans, LAYER, query, pairs, query))
    assert_as_defined(native, random_case(10, 1, None, 0.2), 1)


@pytest.mark.parametrize(("keys", "width"), [(8, 32), (9, 256)])
def test_the_c_kernel_refuses_what_would_take_it_out_of_bounds(native, keys, width):
    query = torch.ones(9, 2, width)
    with pytest.raises(ValueError, match="do not fit"):
        by_kernels(native, [Span(path=np.arange(9), count=9)], LAYER, query, query[:keys], query)
