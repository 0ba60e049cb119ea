import tracemalloc
from random import Random

import numpy as np
import pytest
import torch
from drillyard.engine.model.fused.blocks import TileAttention, checked_kernels

from drillyard.engine.kernels import native as kernels
from drillyard.engine.model.attention import Layer
from drillyard.engine.model.tree import Span, TokenTree, plan_blocks
from tests.tiny import relative, torch_threads


def library_for(width):
    if kernels.compiler() is None:
        pytest.skip("The native kernels need Linux, AVX2 and GCC.")
    assert checked_kernels(width) is not None
    return checked_kernels(width)


def spoil_sources(folder, monkeypatch, old, new):
    for source in kernels._SOURCES[0].parent.glob("*.[ch]"):
        (folder / source.name).write_text(source.read_text().replace(old, new))
    monkeypatch.setattr(kernels, "_SOURCES", [folder / source.name for source in kernels._SOURCES])


def random_paths(seed):
    rng, sequences, tree, spans = Random(seed), [()], TokenTree(), []
    for _ in range(8):
        stem = rng.choice(sequences)
        sequences.append(stem[: rng.randint(0, len(stem))] + tuple(rng.choices(range(99), k=rng.randint(1, 150))))
    for tokens in sorted(sequences[1:]):
        if count := tree.extend(path := [], tokens):
            spans.append(Span(path=np.array(path), count=count))
    return spans, len(tree)


def by_blocks(spans, library, layer, query, pairs, gradient):
    attention = TileAttention(plan_blocks(spans, most_queries=64, call_cost=1_000), library)
    saved = query, torch.full_like(query, torch.nan), torch.full((*query.shape[:2], 1), torch.nan)
    of_query, of_pairs = gradient.clone(), torch.zeros_like(pairs)
    attention.forward(layer, pairs, *saved)
    attention.backward(layer, pairs, saved, of_query, of_pairs)
    return saved[1], of_query, of_pairs


def by_definition(spans, layer, query, pairs, gradient):
    """A dense mask and autograd, in double precision."""
    seen = torch.zeros(len(query), len(query), dtype=torch.bool)
    for span in spans:
        for depth, node in enumerate(span.path):
            seen[node, span.path[: depth + 1][-(layer.window or 0) :]] = True
    query, pairs = (part.double().requires_grad_() for part in (query, pairs))
    key, value = (part.repeat_interleave(2 * query.shape[1] // pairs.shape[1], 1) for part in pairs.chunk(2, 1))
    scores = (torch.einsum("qhw,khw->hqk", query, key) * layer.scale).masked_fill(~seen, -torch.inf)
    out = torch.einsum("hqk,khw->qhw", scores.softmax(-1), value)
    return out.detach(), *torch.autograd.grad(out, (query, pairs), gradient.double())


@pytest.mark.parametrize(("group", "window", "scale"), [(1, None, 0.2), (3, None, 4.0), (7, None, 0.2), (2, 5, 0.2)])
@pytest.mark.parametrize(("native", "width", "threads"), [(True, 64, 1), (True, 128, 1), (False, 8, 1), (False, 8, 4)])
def test_blocks_attend_as_the_definition_says(native, width, threads, group, window, scale):
    (spans, nodes), generator = random_paths(group), torch.Generator().manual_seed(group)
    query, gradient, pairs = (torch.randn(nodes, h, width, generator=generator) for h in (2 * group, 2 * group, 4))
    arguments = Layer(index=0, scale=scale, softcap=None, window=window), query, pairs, gradient
    with torch_threads(threads):
        found = by_blocks(spans, library_for(width) if native else None, *arguments)
    for fast, plain in zip(found, by_definition(spans, *arguments), strict=True):
        assert relative(fast, plain) < 2e-5


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("native", [True, False])
def test_masks_do_not_grow_with_the_square_of_the_depth(native, window):
    nodes, library = 3000, library_for(32) if native else None
    query, layer = torch.zeros(nodes, 2, 32), Layer(index=0, scale=1, softcap=None, window=window)
    tracemalloc.start()  # It sees NumPy's memory, which is what blocks keep.
    attention = TileAttention(
        plan_blocks([Span(path=np.arange(nodes), count=nodes)], most_queries=64, call_cost=0), library
    )
    attention.forward(layer, query, query, torch.empty_like(query), torch.empty(nodes, 2, 1))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < nodes * nodes / 2  # Less than a byte for each pair of a node and an ancestor.


def test_the_native_kernels_pass_a_nan_on():
    # The optimizer skips an update whose gradient is not finite, so one must not turn into a number.
    query, pairs, layer = torch.ones(9, 2, 32), torch.ones(9, 2, 32), Layer(index=0, scale=1, softcap=None, window=None)
    pairs[0, 0, 0] = torch.nan
    results = by_blocks([Span(path=np.arange(9), count=9)], library_for(32), layer, query, pairs, query)
    assert all(part.isnan().all() for part in results)


def test_the_kernels_are_not_used_for_heads_of_other_widths():
    assert checked_kernels(80) is None


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [("#define CHUNK", "#error no luck", "failed: .*no luck"), ("1 / totals[row]", "1", "differs from torch's")],
)
def test_kernels_that_fail_to_build_or_disagree_are_not_used(tmp_path, monkeypatch, old, new, said):
    library_for(32)
    spoil_sources(tmp_path, monkeypatch, old, new)
    with pytest.warns(UserWarning, match=said):
        assert checked_kernels.__wrapped__(32) is None


@pytest.mark.filterwarnings("error")
def test_without_a_compiler_nothing_is_built_or_said(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert checked_kernels.__wrapped__(32) is None
