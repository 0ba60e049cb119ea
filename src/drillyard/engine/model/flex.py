"""Block-sparse tree attention for the update on a GPU: one FlexAttention kernel a layer, and no copy of any key."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from drillyard.engine.kernels.attention_shapes import Layer
from drillyard.engine.tree import Span

_TILE = 128


class FlexPass:
    """`spans` make a whole tree, in sorted order. Then a node's descendants are the nodes right after it."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        nodes = sum(span.count for span in spans)
        size = max(nodes + -nodes % _TILE, 2 * _TILE)  # A single tile would be compiled as a case of its own.
        ends, positions = np.arange(1, size + 1), np.zeros(size, dtype=np.int64)  # Padding sees only itself.
        for span in spans:
            ends[span.path] = span.path[-1] + 1
            positions[span.path] = np.arange(len(span.path))
        self._ends, self._positions = torch.from_numpy(ends).to(device), torch.from_numpy(positions).to(device)
        self._masks: dict[int | None, BlockMask] = {}

    def attend(self, layer: Layer, query: Tensor, kv: Tensor) -> Tensor:
        def by_head(part: Tensor) -> Tensor:
            return functional.pad(part.transpose(0, 1), (0, 0, 0, len(self._ends) - len(part))).contiguous()[None]

        def soft_capped(score: Tensor, *_: Tensor) -> Tensor:
            return torch.tanh(score / cap) * cap

        cap = layer.softcap or 0.0
        if layer.window not in self._masks:
            self._masks[layer.window] = self._mask(layer.window)
        output = _kernel(query.device.type)(
            *map(by_head, (query, *kv.chunk(2, 1))),
            score_mod=soft_capped if cap else None,
            block_mask=self._masks[layer.window],
            scale=layer.scale,
            enable_gqa=True,
        )
        return output[0, :, : len(query)].transpose(0, 1)

    def _mask(self, window: int | None) -> BlockMask:
        """Built from whole tiles, so that nothing has an entry for each pair of nodes."""
        ends, positions = self._ends, self._positions

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            ancestor = (key <= query) & (query < ends[key])
            return ancestor if window is None else ancestor & (positions[query] - positions[key] < window)

        starts = torch.arange(0, len(ends), _TILE, device=ends.device)
        touched = (starts <= starts[:, None]) & (starts[:, None] < ends.view(-1, _TILE).amax(1))
        counts = touched.sum(1, dtype=torch.int32)
        tiles = touched.int().argsort(dim=1, descending=True, stable=True).int()
        return BlockMask.from_kv_blocks(counts[None, None], tiles[None, None], BLOCK_SIZE=_TILE, mask_mod=sees)


@cache
def _kernel(device_type: str) -> Callable[..., Any]:
    """Off a GPU it is left uncompiled: slow, and with no backward pass, but enough to test the masks."""
    if device_type != "cuda":
        return flex_attention
    # Each dtype, window and gradient mode is a variant, and torch's own limit of 8 would end the run.
    return torch._dynamo.config.patch(recompile_limit=128)(torch.compile(flex_attention, fullgraph=True))
