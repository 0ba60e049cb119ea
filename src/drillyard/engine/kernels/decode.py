"""Attention for a few new tokens of each row, in shapes that seldom change, as a CUDA graph needs.

This module is the twin of `gpu/decode.py`, and has the same two functions. A span's path may run past its
queries, since each sees only the keys up to its own position.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from drillyard.engine.kernels.attention_shapes import (
    Layer,
    additive_mask,
    attend_by_products,
    by_kv_head,
    by_node,
    padded,
)
from drillyard.engine.tree import Span

_UNSEEN = 2**30


def tables(spans: Sequence[Span]) -> tuple[np.ndarray, ...]:
    """The live keys, and for each query the position of each on its path."""
    live = np.unique(np.concatenate([span.path for span in spans]))
    keys = padded(live, 256, growth=2)
    positions = np.full((len(spans), len(keys)), _UNSEEN)
    for held, span in zip(positions, spans, strict=True):
        held[np.searchsorted(live, span.path)] = np.arange(len(span.path))
    return keys, positions.repeat([span.count for span in spans], 0)


def attend(layer: Layer, query: Tensor, kv: Tensor, positions: Tensor, *tables: Tensor) -> Tensor:
    """query [queries, heads, width] at `positions`; kv [all nodes, 2 * kv heads, width]. Shaped as the query."""
    (keys, key_positions), kv_heads = tables, kv.shape[1] // 2
    distance = positions[:, None] - key_positions
    mask = additive_mask(
        (distance < 0) | (distance >= (layer.window or _UNSEEN)), query.shape[1] // kv_heads, query.dtype
    )
    # Not SDPA, whose kernels leave most of a GPU idle when there are few queries and many keys.
    return by_node(attend_by_products(layer, by_kv_head(query, kv_heads), kv.index_select(0, keys), mask), len(query))
