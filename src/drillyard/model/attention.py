"""Attention over a token tree, registered with transformers. Keys and values are kept here, not in its Cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from drillyard.model.tree import Span, plan_blocks

TREE_ATTENTION = "drillyard_tree"


class NodeStore:
    """Tensors with a row for each node of a tree, [..., nodes, width], allocated ahead and grown by doubling."""

    def __init__(self) -> None:
        self._tensors: dict[object, Tensor] = {}

    def __getitem__(self, name: object) -> Tensor:
        return self._tensors[name]

    def write(self, name: object, first: int, rows: Tensor) -> Tensor:
        """Store `rows` from node `first` on, and return the whole tensor."""
        end = first + rows.shape[-2]
        held = self._tensors.get(name)
        if held is None or held.shape[-2] < end:
            grown = rows.new_empty((*rows.shape[:-2], 1 << max(end - 1, 1023).bit_length(), rows.shape[-1]))
            if held is not None:
                grown[..., :first, :] = held[..., :first, :]
            held = self._tensors[name] = grown
        held[..., first:end, :] = rows
        return held

    def keep(self, nodes: Sequence[int]) -> None:
        """Renumber: `nodes` become 0, 1, 2, ... and the rest are dropped."""
        for tensor in self._tensors.values():
            tensor[..., : len(nodes), :] = tensor[..., nodes, :]


class TreePass:
    """What every layer needs for one forward pass over the new nodes of a tree, which start at node `first`."""

    def __init__(self, spans: Sequence[Span], first: int, store: NodeStore | None, device: torch.device) -> None:
        most_queries, call_cost = (192, 2_000) if device.type == "cpu" else (1024, 1_000_000)
        blocks = plan_blocks(spans, most_queries=most_queries, call_cost=call_cost)
        self.first = first
        self.store = store
        self.keys = torch.from_numpy(np.concatenate([block.keys for block in blocks])).to(device)
        self.query_counts = [len(block.distance) for block in blocks]
        self.key_counts = [len(block.keys) for block in blocks]
        self._distances = [torch.from_numpy(block.distance).to(device) for block in blocks]
        self._masks: dict[tuple[int | None, int, torch.dtype], list[Tensor]] = {}

    def masks(self, window: int | None, group: int, dtype: torch.dtype) -> list[Tensor]:
        """An additive mask [queries * group, keys] for each block, shared by all the layers."""
        if (window, group, dtype) not in self._masks:
            hidden = [(d < 0) if window is None else (d < 0) | (d >= window) for d in self._distances]
            self._masks[window, group, dtype] = [
                torch.zeros_like(h, dtype=dtype).masked_fill_(h, -torch.inf).repeat_interleave(group, 0) for h in hidden
            ]
        return self._masks[window, group, dtype]


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_pass: TreePass,
    scaling: float | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """query [1, heads, nodes, width], key and value [1, kv heads, nodes, width] -> [1, nodes, heads, width]."""
    heads, nodes, width = query.shape[1:]
    kv_heads = key.shape[1]
    group = heads // kv_heads
    query, key = query.to(value.dtype), key.to(value.dtype)
    if tree_pass.store is not None:
        key = tree_pass.store.write((module.layer_idx, "key"), tree_pass.first, key)
        value = tree_pass.store.write((module.layer_idx, "value"), tree_pass.first, value)
    # The heads that share a key become extra queries, so keys are never repeated.
    query = query.unflatten(1, (kv_heads, group)).transpose(2, 3).flatten(2, 3)
    scale = width**-0.5 if scaling is None else scaling
    outputs = [
        _attend(q, k, v, mask, scale, softcap)
        for q, k, v, mask in zip(
            query.split([count * group for count in tree_pass.query_counts], 2),
            key.index_select(2, tree_pass.keys).split(tree_pass.key_counts, 2),
            value.index_select(2, tree_pass.keys).split(tree_pass.key_counts, 2),
            tree_pass.masks(_window(module), group, query.dtype),
            strict=True,
        )
    ]
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2)
    return output.unflatten(2, (nodes, group)).transpose(1, 2).flatten(2, 3).contiguous(), None


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, softcap: float | None) -> Tensor:
    if softcap is None:
        return functional.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale)
    scores = torch.tanh(query @ key.mT * (scale / softcap)) * softcap + mask
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def _window(module: Any) -> int | None:
    """The layer's sliding window, read from the config as transformers' own masks are."""
    settings = vars(module.config)
    kinds = settings.get("layer_types")
    return settings.get("sliding_window") if not kinds or kinds[module.layer_idx] == "sliding_attention" else None


AttentionInterface.register(TREE_ATTENTION, tree_attention)
