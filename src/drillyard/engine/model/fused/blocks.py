"""Attention for a tile of nodes, a block at a time, forward and backward. No score is kept between the two."""

import warnings
from collections.abc import Iterator, Sequence
from ctypes import CDLL
from functools import cache
from math import gcd

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from drillyard.engine.kernels.native import NativeBlock, build
from drillyard.engine.model.attention import Layer, additive_mask, by_kv_head, by_node
from drillyard.engine.model.tree import Block, Span, plan_blocks

# The kernels behind SDPA on a CPU.
_FORWARD, _BACKWARD = (f"_scaled_dot_product_flash_attention_for_cpu{way}" for way in ("", "_backward"))


class SdpaBlock:
    """A query is [nodes, heads, width], `log_sums` [nodes, heads, 1], and kv [all nodes, 2 * kv heads, width]."""

    def __init__(self, block: Block, layer: Layer, kv_heads: int, group: int) -> None:
        self._keys, self._unseen = map(torch.from_numpy, block.sight(layer.window))
        self._scale, self._kv_heads, self._group = layer.scale, kv_heads, group

    def forward(self, query: Tensor, kv: Tensor, out: Tensor, log_sums: Tensor) -> None:
        """Fill `out`, which is shaped as the query, and `log_sums`."""
        rows, kernel = by_kv_head(query, self._kv_heads), getattr(torch.ops.aten, _FORWARD)
        mixed, sums = kernel(rows, *self._gathered(kv, 1), attn_mask=self._mask(), scale=self._scale)
        out.copy_(by_node(mixed, len(query)))
        log_sums.copy_(by_node(sums[..., None], len(query)))

    def backward(
        self, query: Tensor, kv: Tensor, out: Tensor, log_sums: Tensor, gradient: Tensor, of_kv: Tensor
    ) -> None:
        """Turn the `gradient` of `out` into that of the query, in place, and add to `of_kv`."""
        # The kernel gives a thread whole heads, so rows are dealt into parts until the threads have equal work.
        kernel, threads = getattr(torch.ops.aten, _BACKWARD), torch.get_num_threads()
        parts = gcd(len(query) * self._group, threads // gcd(threads, self._kv_heads))
        given, rows, mixed, sums = (
            by_kv_head(tensor, self._kv_heads)[0].unflatten(1, (parts, -1)).transpose(0, 1)
            for tensor in (gradient, query, out, log_sums)
        )
        options = {"attn_mask": self._mask().unflatten(0, (parts, 1, -1)), "scale": self._scale}
        of_rows, *of_seen = kernel(given, rows, *self._gathered(kv, parts), mixed, sums[..., 0], 0.0, False, **options)
        gradient.copy_(by_node(of_rows.transpose(0, 1).flatten(1, 2)[None], len(query)))
        of_kv.index_add_(0, self._keys, torch.cat([part.transpose(1, 2).sum(0) for part in of_seen], 1))

    def _mask(self) -> Tensor:
        """Made for each call, because those of all blocks would grow with the square of the depth."""
        tail = additive_mask(self._unseen, self._group, torch.float32)
        return functional.pad(tail, (len(self._keys) - tail.shape[1], 0)).contiguous()

    def _gathered(self, kv: Tensor, parts: int) -> tuple[Tensor, ...]:
        return kv.index_select(0, self._keys).transpose(0, 1).expand(parts, -1, -1, -1).chunk(2, 1)


@cache
def checked_kernels(width: int) -> CDLL | None:
    """The native kernels for heads of this width, if they build here and agree with torch's on a small tree."""
    if (library := build(width)) is None:
        return None
    # More rows than a panel, more keys than a chunk, and neither a round number.
    spans = [Span(path=np.r_[:151, first : first + 41], count=41) for first in (151, 192)]
    (block,) = plan_blocks(spans, most_queries=82, call_cost=10**6)
    nodes, keys = block.queries, len(block.keys)
    shape = block, Layer(index=0, scale=width**-0.5, softcap=None, window=None), 2, 3
    results = []
    for way in (SdpaBlock(*shape), NativeBlock(*shape, library)):
        generator = torch.Generator().manual_seed(0)
        query, out, gradient = torch.randn(3, nodes, 6, width, generator=generator)
        kv = torch.randn(keys, 4, width, generator=generator)
        log_sums, of_kv = torch.empty(nodes, 6, 1), torch.zeros_like(kv)
        way.forward(query, kv, out, log_sums)
        way.backward(query, kv, out, log_sums, gradient, of_kv)
        results.append(torch.cat([part.flatten() for part in (out, log_sums, gradient, of_kv)]))
    if torch.allclose(results[0], results[1], rtol=0, atol=1e-4):
        return library
    warnings.warn("This model is slower, because the compiled attention differs from torch's.", stacklevel=1)
    return None


class TileAttention:
    """`SdpaBlock`'s two methods over consecutive blocks. With a `library`, a lone thread uses its kernels."""

    def __init__(self, blocks: Sequence[Block], library: CDLL | None) -> None:
        self._blocks, self._library = blocks, library
        self._sizes = [block.queries for block in blocks]
        self._ready: dict[object, Sequence[SdpaBlock | NativeBlock]] = {}
        self.nodes = sum(self._sizes)

    def forward(self, layer: Layer, kv: Tensor, query: Tensor, out: Tensor, log_sums: Tensor) -> None:
        for block, asked, *results in self._each(layer, kv, query, out, log_sums):
            block.forward(asked, kv, *results)

    def backward(self, layer: Layer, kv: Tensor, saved: Sequence[Tensor], gradient: Tensor, of_kv: Tensor) -> None:
        """`saved` is the query, `out` and `log_sums`."""
        for block, asked, *results in self._each(layer, kv, *saved, gradient):
            block.backward(asked, kv, *results, of_kv)

    def _each(self, layer: Layer, kv: Tensor, *tensors: Tensor) -> Iterator[tuple]:
        """Each block, with its rows of the tensors. Layers that attend alike share their masks."""
        library, kv_heads = self._library if torch.get_num_threads() == 1 else None, kv.shape[1] // 2
        if (kind := (layer.window, layer.scale, library)) not in self._ready:
            shape = layer, kv_heads, tensors[0].shape[1] // kv_heads
            self._ready[kind] = [
                NativeBlock(b, *shape, library) if library else SdpaBlock(b, *shape) for b in self._blocks
            ]
        return zip(self._ready[kind], *(tensor.split(self._sizes) for tensor in tensors), strict=True)
