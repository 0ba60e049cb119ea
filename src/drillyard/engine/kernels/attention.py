"""Attention for the new nodes of some spans, forward and backward: by torch's SDPA, and by attention.c.

A query is [nodes, heads * width], `log_sums` [nodes, heads], and kv [all nodes, 2 * kv heads * width], keys first.
No score is kept between the two passes.
"""

import ctypes
from collections.abc import Iterator, Sequence
from ctypes import c_float, c_int64, c_void_p
from math import gcd
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from drillyard.engine.kernels.attention_shapes import Layer, additive_mask, by_kv_head, by_node
from drillyard.engine.kernels.library import Library
from drillyard.engine.tree import Span, plan_blocks, plan_segments

WIDEST_HEAD = 128
# The kernels behind SDPA on a CPU.
_FORWARD, _BACKWARD = (f"_scaled_dot_product_flash_attention_for_cpu{way}" for way in ("", "_backward"))


class Attention:
    def __init__(self, spans: Sequence[Span]) -> None:
        # More queries would waste more scores on the masked triangle; fewer would make each product slower.
        self._blocks = plan_blocks(spans, most_queries=64, call_cost=1_000)
        self._sights: dict[int | None, list[tuple[Tensor, ...]]] = {}

    def forward(self, layer: Layer, kv: Tensor, query: Tensor, out: Tensor, log_sums: Tensor) -> None:
        """Fill `out`, which is shaped as the query, and `log_sums`."""
        kernel = getattr(torch.ops.aten, _FORWARD)
        for _, seen, mask, asked, mixed, sums in self._each(layer, kv, query, out, log_sums):
            found = kernel(
                by_kv_head(asked, len(seen) // 2), *seen[None].chunk(2, 1), attn_mask=mask, scale=layer.scale
            )
            mixed.copy_(by_node(found[0], len(asked)))
            sums.copy_(by_node(found[1][..., None], len(asked)))

    def backward(
        self, layer: Layer, kv: Tensor, query: Tensor, out: Tensor, log_sums: Tensor, gradient: Tensor, of_kv: Tensor
    ) -> None:
        """Turn the `gradient` of `out` into that of the query, in place, and add to `of_kv`."""
        kernel, threads = getattr(torch.ops.aten, _BACKWARD), torch.get_num_threads()
        for keys, seen, mask, *tensors in self._each(layer, kv, gradient, query, out, log_sums):
            # The kernel gives a thread whole heads, so rows are dealt into parts until the threads have equal work.
            parts = gcd(len(mask), threads // gcd(threads, len(seen) // 2))
            given, asked, mixed, sums = (
                by_kv_head(tensor, len(seen) // 2)[0].unflatten(1, (parts, -1)).transpose(0, 1) for tensor in tensors
            )
            key, value = seen.expand(parts, -1, -1, -1).chunk(2, 1)
            options = {"attn_mask": mask.unflatten(0, (parts, 1, -1)), "scale": layer.scale}
            of_asked, *of_seen = kernel(given, asked, key, value, mixed, sums[..., 0], 0.0, False, **options)
            tensors[0].copy_(by_node(of_asked.transpose(0, 1).flatten(1, 2)[None], len(tensors[0])))
            of_kv.index_add_(0, keys, torch.cat([part.transpose(1, 2).sum(0) for part in of_seen], 1).flatten(1))

    def _each(self, layer: Layer, kv: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """For each block: its keys, their kv [2 * kv heads, keys, width], its mask, and its rows of the tensors.

        A mask is made for each call, because those of all blocks would grow with the square of the depth.
        """
        if layer.window not in self._sights:
            self._sights[layer.window] = [tuple(map(torch.from_numpy, b.sight(layer.window))) for b in self._blocks]
        sights, heads = self._sights[layer.window], tensors[-1].shape[1]
        width, sizes = tensors[0].shape[1] // heads, [len(unseen) for _, unseen in sights]
        parts = (tensor.unflatten(1, (heads, -1)).split(sizes) for tensor in tensors)
        for (keys, unseen), *own in zip(sights, *parts, strict=True):
            seen = kv.index_select(0, keys).unflatten(1, (-1, width)).transpose(0, 1)
            tail = additive_mask(unseen, 2 * heads // len(seen), torch.float32)
            yield keys, seen, functional.pad(tail, (len(keys) - tail.shape[1], 0)).contiguous(), *own


class _Tree(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("nodes", "segment_count", "key_count")),
        *((name, c_void_p) for name in ("segments", "keys", "positions")),
        *((name, c_int64) for name in ("kv_heads", "group", "width", "window")),
        ("scale", c_float),
    )


class NativeAttention(Attention):
    """For heads up to `WIDEST_HEAD`."""

    def __init__(self, library: Library, spans: Sequence[Span]) -> None:
        self._library, self._segments = library, plan_segments(spans)
        self._trees: dict[tuple[int | None, float], Any] = {}

    def forward(self, layer: Layer, kv: Tensor, query: Tensor, out: Tensor, log_sums: Tensor) -> None:
        self._library("attend", self._tree(layer, kv, query, log_sums), query, kv, out, log_sums)

    def backward(
        self, layer: Layer, kv: Tensor, query: Tensor, out: Tensor, log_sums: Tensor, gradient: Tensor, of_kv: Tensor
    ) -> None:
        self._library("attend_back", self._tree(layer, kv, query, log_sums), query, kv, out, log_sums, gradient, of_kv)

    def _tree(self, layer: Layer, kv: Tensor, query: Tensor, log_sums: Tensor) -> Any:
        if (kind := (layer.window, layer.scale)) not in self._trees:
            plan, (nodes, heads) = self._segments, log_sums.shape
            width = query.shape[1] // heads
            if width > WIDEST_HEAD or nodes != len(plan.positions) or plan.keys.max() >= len(kv):
                raise ValueError("These tensors do not fit the kernel, or the spans.")
            kv_heads, arrays = kv.shape[1] // width // 2, (plan.table, plan.keys, plan.positions)
            sizes, shape = (nodes, len(plan.table), len(plan.keys)), (kv_heads, heads // kv_heads, width)
            tree = _Tree(*sizes, *(a.ctypes.data for a in arrays), *shape, layer.window or 2**31, layer.scale)
            self._trees[kind] = ctypes.pointer(tree)
        return self._trees[kind]
