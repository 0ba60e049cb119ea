"""Attention over a token tree, registered with transformers. Keys and values are kept here, not in its Cache."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from drillyard.engine.kernels.attention_shapes import (
    Layer,
    additive_mask,
    attend_by_products,
    by_kv_head,
    by_node,
    keys_and_values,
)
from drillyard.engine.tree import Span, plan_blocks

TREE_ATTENTION = "drillyard_tree"
# Arguments that reach the attention and do not bear on it, or that `Layer` reads from the config.
_HARMLESS = {"dropout", "sliding_window", "is_causal", "position_ids", "position_embeddings", "cache_position"}
_HARMLESS |= {"use_cache", "return_dict", "logits_to_keep", "shared_kv_states"}


class TreePass(Protocol):
    """What every layer needs for one forward pass over the new nodes of a tree."""

    def attend(self, layer: Layer, query: Tensor, kv: Tensor) -> Tensor:
        """query [nodes, heads, width]; kv [nodes, 2 * kv heads, width], keys then values. Shaped as the query."""


# Takes a layer's index and the new nodes' kv, and returns that of all nodes.
Store = Callable[[int, Tensor], Tensor]


class BlockPass:
    """SDPA on each block of relatives, with only their ancestors as keys. Older nodes are in the `store`."""

    def __init__(self, spans: Sequence[Span], store: Store | None, device: torch.device) -> None:
        most_queries, call_cost = (128, 1_000) if device.type == "cpu" else (1024, 1_000_000)
        blocks = plan_blocks(spans, most_queries=most_queries, call_cost=call_cost)
        self._store = store
        self._key_counts = [len(block.keys) for block in blocks]
        self._keys = torch.from_numpy(np.concatenate([block.keys for block in blocks])).to(device)
        self._block_keys = self._keys.split(self._key_counts)
        self._blocks = blocks
        self._masks: dict[tuple[int | None, int, torch.dtype], list[Tensor]] = {}

    def attend(self, layer: Layer, query: Tensor, kv: Tensor) -> Tensor:
        kv_heads = kv.shape[1] // 2
        group = query.shape[1] // kv_heads
        if self._store is not None:
            kv = self._store(layer.index, kv)
        rows, masks = by_kv_head(query, kv_heads), self._masks_for(layer, group, query.dtype)
        # One gather has one cheap backward pass; a gather for each block stays in the processor's cache.
        gathered = (
            kv.index_select(0, self._keys).split(self._key_counts)
            if kv.requires_grad
            else (kv.index_select(0, keys) for keys in self._block_keys)
        )
        queries = rows.split([len(mask) for mask in masks], 2)
        outputs = [
            _attend(layer, block, held, mask) for block, held, mask in zip(queries, gathered, masks, strict=True)
        ]
        return by_node(outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2), len(query))

    def _masks_for(self, layer: Layer, group: int, dtype: torch.dtype) -> list[Tensor]:
        """An additive mask [queries * group, keys] for each block, shared by all the layers."""
        window = layer.window
        if (window, group, dtype) not in self._masks:
            hidden = [torch.from_numpy(block.unseen(window)).to(self._keys.device) for block in self._blocks]
            self._masks[window, group, dtype] = [additive_mask(unseen, group, dtype) for unseen in hidden]
        return self._masks[window, group, dtype]


def _attend(layer: Layer, query: Tensor, kv: Tensor, mask: Tensor) -> Tensor:
    if layer.softcap is not None:
        return attend_by_products(layer, query, kv, mask)
    key, value = keys_and_values(kv)
    return functional.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=layer.scale)


def _tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_pass: TreePass,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """query [1, heads, nodes, width], key and value [1, kv heads, nodes, width] -> [1, nodes, heads, width]."""
    if unknown := [
        name for name, given in others.items() if name not in _HARMLESS and given is not None and given is not False
    ]:
        raise NotImplementedError(f"its attention takes {', '.join(unknown)}")
    layer = Layer.of(module, query.shape[-1] ** -0.5 if scaling is None else scaling, softcap)
    query, key, value = (part[0].transpose(0, 1).to(value.dtype) for part in (query, key, value))
    return tree_pass.attend(layer, query, torch.cat([key, value], 1))[None].contiguous(), None


AttentionInterface.register(TREE_ATTENTION, _tree_attention)
