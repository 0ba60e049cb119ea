"""Attention by blocks for training on a CPU. SDPA would keep every block's gathered keys; this gathers them again."""

from collections.abc import Sequence
from math import gcd
from typing import Any

import torch
from torch import Tensor

# The kernels behind SDPA on a CPU.
_FORWARD, _BACKWARD = (f"_scaled_dot_product_flash_attention_for_cpu{way}" for way in ("", "_backward"))


def lean_attention(
    query: Tensor, pairs: Tensor, keys: Sequence[Tensor], masks: Sequence[Tensor], scale: float
) -> Tensor:
    """query [1, kv heads, rows, width]; pairs [nodes, 2 * kv heads, width]; a block's mask is [its rows, its keys]."""
    return _Blocks.apply(query, pairs, keys, masks, scale)


def _in_parts(rows: Tensor, parts: int) -> Tensor:
    """[1, kv heads, rows, ...] -> [parts, kv heads, rows / parts, ...]."""
    return rows[0].unflatten(1, (parts, -1)).transpose(0, 1)


def _gathered(pairs: Tensor, keys: Tensor, parts: int) -> tuple[Tensor, ...]:
    return pairs.index_select(0, keys).transpose(0, 1).expand(parts, -1, -1, -1).chunk(2, 1)


class _Blocks(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, pairs: Tensor, keys: Sequence[Tensor], masks: Sequence[Tensor], scale: float
    ) -> Tensor:
        kernel = getattr(torch.ops.aten, _FORWARD)
        results = [
            kernel(rows, *_gathered(pairs, seen, 1), attn_mask=mask, scale=scale)
            for rows, seen, mask in zip(query.split([len(mask) for mask in masks], 2), keys, masks, strict=True)
        ]
        output, log_sums = (torch.cat(pieces, 2) for pieces in zip(*results, strict=True))
        context.save_for_backward(query, pairs, output, log_sums)
        context.blocks = keys, masks, scale
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (query, pairs, output, log_sums), (keys, masks, scale) = context.saved_tensors, context.blocks
        kernel, threads = getattr(torch.ops.aten, _BACKWARD), torch.get_num_threads()
        of_query, of_pairs, start = torch.empty_like(query), torch.zeros_like(pairs), 0
        for seen, mask in zip(keys, masks, strict=True):
            # The kernel gives a thread whole heads, so rows are dealt into parts until the threads have equal work.
            parts = gcd(len(mask), threads // gcd(threads, query.shape[1]))
            given, rows, out, sums, wanted = (
                _in_parts(tensor[:, :, start : start + len(mask)], parts)
                for tensor in (gradient.contiguous(), query, output, log_sums, of_query)
            )
            in_parts = mask.unflatten(0, (parts, 1, -1))
            of_rows, *of_seen = kernel(
                given, rows, *_gathered(pairs, seen, parts), out, sums, 0.0, False, attn_mask=in_parts, scale=scale
            )
            wanted.copy_(of_rows)
            of_pairs.index_add_(0, seen, torch.cat([part.transpose(1, 2).sum(0) for part in of_seen], 1))
            start += len(mask)
        return of_query, of_pairs, None, None, None
