"""Tree attention for a few new tokens of each row, on paged keys and values.

One program takes a chain of keys for all the queries under it, so a shared prefix is read once. A second kernel merges
each query's partial results by their log-sum-exp. The work is that of the live paths, however large the store.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from drillyard.engine.kernels.attention_shapes import Layer, padded
from drillyard.engine.tree import Span, plan_segments

# A larger chain is cut, so that even one long path has work for many multiprocessors.
_MOST_KEYS, _MOST_QUERIES = 256, 64
_NO_WINDOW = 2**30


def tables(spans: Sequence[Span]) -> tuple[np.ndarray, ...]:
    """The chains, their keys, and the partial results of each query, as a list and where each query's part starts."""
    plan = plan_segments(spans)
    chains = np.array(
        [
            (key + cut, min(count - cut, _MOST_KEYS), position + cut, low, min(end - low, _MOST_QUERIES))
            for key, count, position, first, end in plan.table.tolist()
            for cut in range(0, count, _MOST_KEYS)
            for low in range(first, end, _MOST_QUERIES)
        ]
    )
    owners = np.concatenate([np.arange(first, first + count) for first, count in chains[:, 3:]])
    chains = np.column_stack([chains, chains[:, 4].cumsum() - chains[:, 4]])
    starts = np.r_[0, np.bincount(owners).cumsum()]
    return padded(chains, 64), padded(plan.keys, 4096), padded(owners.argsort(kind="stable"), 256), starts


def attend(layer: Layer, query: Tensor, kv: Tensor, positions: Tensor, *tables: Tensor) -> Tensor:
    """query [queries, heads, width] at `positions`; kv [all nodes, 2 * kv heads, width]. Shaped as the query."""
    (chains, keys, order, starts), (queries, heads, width), kv_heads = tables, query.shape, kv.shape[1] // 2
    partials = query.new_empty((len(order), heads, width), dtype=torch.float32)
    log_sums, out = partials.new_empty((len(order), heads)), query.new_empty(query.shape)
    numbers = layer.scale, layer.softcap or 0.0, layer.window or _NO_WINDOW
    t4 = kv.is_cuda and torch.cuda.get_device_capability(kv.device) < (8, 0)
    chosen = chain_options(heads, kv_heads, width, kv.element_size(), capped=bool(layer.softcap), t4=t4)
    with torch.cuda.device_of(kv):
        given = query.contiguous(), kv, positions, chains, keys
        attend_chain[len(chains), kv_heads](*given, partials, log_sums, *numbers, **chosen)
        merge[queries, heads](partials, log_sums, order, starts, out, **merge_options(heads, width))
    return out


def merge_options(heads: int, width: int) -> dict[str, Any]:
    return {"HEADS": heads, "WIDTH": width, "COLUMNS": max(16, triton.next_power_of_2(width))}


def chain_options(heads: int, kv_heads: int, width: int, size: int, *, capped: bool, t4: bool) -> dict[str, Any]:
    """For numbers of `size` bytes. A `t4`, or any card before sm_80, multiplies in registers and takes small tiles."""
    side = 32 if width * size <= 256 and not t4 else 16
    tiles = {"ROWS": side, "KEYS": side, "num_stages": 2, "num_warps": 8 if width > 128 else 4}
    return merge_options(heads, width) | {"KV_HEADS": kv_heads, "CAPPED": capped} | tiles


@triton.jit
def attend_chain(  # type: ignore[no-untyped-def]
    query, kv, positions, chains, keys, partials, log_sums, scale, softcap, window,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, CAPPED: tl.constexpr,
):  # fmt: skip
    """A row is one of a query's heads that share this kv head."""
    chain, kv_head, group = chains + 6 * tl.program_id(0), tl.program_id(1), HEADS // KV_HEADS
    first_key, key_count, first_position = tl.load(chain), tl.load(chain + 1), tl.load(chain + 2)
    first_query, query_count, first_partial = tl.load(chain + 3), tl.load(chain + 4), tl.load(chain + 5)
    column = tl.arange(0, COLUMNS)[None, :]
    for first_row in range(0, query_count * group, ROWS):
        row = first_row + tl.arange(0, ROWS)
        number, head, real = row // group, kv_head * group + row % group, row < query_count * group
        inside = real[:, None] & (column < WIDTH)
        asked = tl.load(query + ((first_query + number) * HEADS + head)[:, None] * WIDTH + column, inside, 0.0)
        position = tl.load(positions + first_query + number, real, -1)
        peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
        mixed = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, key_count, KEYS):
            place = start + tl.arange(0, KEYS)
            written = (place < key_count) & (first_position + place <= tl.max(position))
            node = tl.load(keys + first_key + place, written, 0)
            entry = kv + (node * 2 * KV_HEADS + kv_head)[:, None] * WIDTH + column
            key = tl.load(entry, written[:, None] & (column < WIDTH), 0.0)
            value = tl.load(entry + KV_HEADS * WIDTH, written[:, None] & (column < WIDTH), 0.0)
            scores = tl.dot(asked, tl.trans(key), input_precision="ieee") * scale
            if CAPPED:
                scores = (2 * tl.sigmoid(2 * scores / softcap) - 1) * softcap
            distance = position[:, None] - (first_position + place)[None, :]
            scores = tl.where(written[None, :] & (distance >= 0) & (distance < window), scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            shrink, odds = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
            mixed = mixed * shrink[:, None] + tl.dot(odds.to(value.dtype), value, input_precision="ieee")
            peak, total = higher, total * shrink + tl.sum(odds, 1)
        total = tl.where(
            total == 0, 1.0, total
        )  # A row that saw nothing keeps a log-sum of -1e30, and counts for nothing.
        partial = (first_partial + number) * HEADS + head
        tl.store(partials + partial[:, None] * WIDTH + column, mixed / total[:, None], inside)
        tl.store(log_sums + partial, peak + tl.log(total), real)


@triton.jit
def merge(  # type: ignore[no-untyped-def]
    partials, log_sums, order, starts, out, HEADS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
):
    query, head, column = tl.program_id(0), tl.program_id(1), tl.arange(0, COLUMNS)
    peak, total, mixed = tl.full([], -1e30, tl.float32), tl.zeros([], tl.float32), tl.zeros([COLUMNS], tl.float32)
    for place in range(tl.load(starts + query), tl.load(starts + query + 1)):
        partial = tl.load(order + place) * HEADS + head
        log_sum = tl.load(log_sums + partial)
        higher = tl.maximum(peak, log_sum)
        shrink, share = tl.exp(peak - higher), tl.exp(log_sum - higher)
        mixed = mixed * shrink + share * tl.load(partials + partial * WIDTH + column, column < WIDTH, 0.0)
        peak, total = higher, total * shrink + share
    tl.store(out + (query * HEADS + head) * WIDTH + column, mixed / total, column < WIDTH)
