"""The sampler's KV cache: the tokens that have been computed with one version of the weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from drillyard.engine.model import decoding
from drillyard.engine.model.attention import BlockPass, Layer, TreePass
from drillyard.engine.model.fused.kept import KeptActivations
from drillyard.engine.model.head import Head
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.store import NodeStore
from drillyard.engine.model.tree import Span, TokenTree, new_nodes

# More new tokens than this are a prefill, which SDPA does better.
_MOST_DECODED = 512


class TreeCache:
    """For each node of the `tree`, the `store` has each layer's kv under its index, and the `hidden` final state."""

    def __init__(self, model: LanguageModel, *, fused: bool) -> None:
        self.tree, self.store = TokenTree(), NodeStore()
        self._model, self._fused = model, model.fused_decoder() if fused else None
        self.head = Head(self._fused.head, model.config) if self._fused else model.head
        self.decoding: ModuleType = decoding
        if "attention" in model.triton:
            from drillyard.engine.kernels.gpu import decode

            self.decoding = decode
        self._kept = model.kept = None
        if self._fused:  # Rows take no memory until they are written, and growing would copy them.
            self.store.reserve(model.budget.cache_tokens)
        if self._fused and model.keeps and model.budget.kept_tokens:
            lease = self._fused.activations.lease(model.budget.kept_tokens, spare=model.budget.kept_tokens)
            self._kept = KeptActivations(lease, self.tree, self.store, model.version)

    def compute(self, spans: Sequence[Span]) -> None:
        """Their new nodes, without gradients."""
        model, numbers = self._model, new_nodes(spans).tolist()
        model.kept = None  # If this fails, the tree has nodes that the store has not.
        self.store.reserve(len(self.tree.tokens))
        (tokens, positions), nodes = model.inputs(self.tree, numbers), torch.tensor(numbers, device=model.device)
        if decoder := self._fused:
            model.fused_decoder()  # It may have been lent other weights since.
            tiles, like = [decoder.tile(own) for own in decoder.deal(spans)], torch.empty(0, decoder.kv_width)
            kv = [self.store.tensor(depth, like) for depth in range(len(decoder.layers))]
            keep = self._kept.rows_for(nodes) if self._kept else None
            leaving = decoder.forward(tiles, decoder.own.embed_tokens(tokens), kv, keep)
            hidden = decoder.own.norm(leaving)
            if self._kept:
                self.store.write("leaving", leaving, nodes)
        else:
            hidden = model.own_decoder(tokens, positions, self._attention(spans, nodes, positions))
        self.store.write("hidden", hidden, nodes)
        model.kept = self._kept

    def _attention(self, spans: Sequence[Span], nodes: Tensor, positions: Tensor) -> TreePass:
        if "attention" in self._model.triton and len(nodes) <= _MOST_DECODED:
            tables = [torch.from_numpy(table).to(nodes.device) for table in self.decoding.tables(spans)]
            return DecodingPass(self, nodes, positions, tables)
        return BlockPass(spans, partial(self.store.write, nodes=nodes), self._model.device)


@dataclass(frozen=True)
class DecodingPass:
    """A `TreePass` by the cache's `decoding`, on the `tables` that it made."""

    cache: TreeCache
    nodes: Tensor
    positions: Tensor
    tables: Sequence[Tensor]

    def attend(self, layer: Layer, query: Tensor, kv: Tensor) -> Tensor:
        held = self.cache.store.write(layer.index, kv, self.nodes)
        return self.cache.decoding.attend(layer, query, held, self.positions, *self.tables)
