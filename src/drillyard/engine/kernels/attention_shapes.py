"""What every attention over a tree shares: a layer's settings, and the shapes of queries, keys and masks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Layer:
    """How one layer attends. With a `window`, a query sees that many positions, its own included."""

    index: int
    scale: float
    softcap: float | None
    window: int | None

    @classmethod
    def of(cls, module: Any, scale: float, softcap: float | None = None) -> "Layer":
        """The window is read from the config, as transformers' own masks do."""
        settings = vars(module.config)
        kinds = settings.get("layer_types")
        slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
        window = settings.get("sliding_window") if slides else None
        return cls(index=module.layer_idx, scale=scale, softcap=softcap, window=window)


def padded(table: np.ndarray, least: int, growth: int = 4) -> np.ndarray:
    """With rows of zeros, up to one of a few lengths."""
    while least < len(table):
        least *= growth
    return np.concatenate([table, np.zeros((least - len(table), *table.shape[1:]), table.dtype)])


def by_kv_head(query: Tensor, kv_heads: int) -> Tensor:
    """[nodes, heads, width] -> [1, kv heads, nodes * group, width]. Heads that share a key become extra queries."""
    return query.unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)[None]


def by_node(output: Tensor, nodes: int) -> Tensor:
    """The inverse of `by_kv_head`."""
    return output[0].unflatten(1, (nodes, -1)).transpose(0, 1).flatten(1, 2)


def additive_mask(unseen: Tensor, group: int, dtype: torch.dtype) -> Tensor:
    """[queries, keys], true where a key is hidden -> [queries * group, keys]."""
    mask = torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)
    return mask[:, None].expand(-1, group, -1).flatten(0, 1)


def attend_by_products(layer: Layer, query: Tensor, kv: Tensor, mask: Tensor) -> Tensor:
    """What SDPA computes, with the layer's soft-cap if it has one. `query` is `by_kv_head`."""
    key, value = keys_and_values(kv)
    with torch.autocast(query.device.type, enabled=False):  # Qwen2's scores are too large to round to 16 bits.
        scores = (query.float() * layer.scale) @ key.float().mT
    if layer.softcap is not None:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    return (scores + mask).softmax(-1).to(value.dtype) @ value


def keys_and_values(kv: Tensor) -> tuple[Tensor, ...]:
    """[keys, 2 * kv heads, width], or a batch of those -> two of [batch, kv heads, keys, width]."""
    return kv.view(-1, *kv.shape[-3:]).transpose(1, 2).chunk(2, 1)
