"""The sampler's KV cache: the tokens that have been computed with one version of the weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from drillyard.engine.kernels import decode
from drillyard.engine.kernels.attention_shapes import Layer
from drillyard.engine.model.adapters import CastAdapter
from drillyard.engine.model.attention import BlockPass, TreePass
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.store import NodeStore
from drillyard.engine.tree import Span, TokenTree, new_nodes

# More new tokens than this are a prefill, which SDPA does better.
_MOST_DECODED = 512


class TreeCache:
    """For each node of the `tree`, the `store` has each layer's kv under its index, and the `hidden` final state."""

    inference_mode = True

    def __init__(self, model: LanguageModel, *, triton: bool = False) -> None:
        self.tree, self.store, self.head = TokenTree(), NodeStore(), model.head
        self._model, self._triton = model, triton
        casts = model.adapter is not None and model.dtype != torch.float32 and not model.sharded
        self._cast = CastAdapter(model.module.get_decoder(), model.dtype) if casts else None
        self.decoding: ModuleType = decode
        if triton:
            from drillyard.engine.kernels.gpu import decode as on_gpu

            self.decoding = on_gpu

    def clear(self) -> None:
        """Begin again with the weights as they are now. No tensor moves."""
        self.tree = TokenTree()
        self.store.clear()
        if self._cast:
            self._cast.refresh()

    def decode(self, tokens: Tensor, positions: Tensor, tree_pass: TreePass) -> Tensor:
        return self._model.own_decoder(tokens, positions, tree_pass, self._cast.decoder if self._cast else None)

    def compute(self, spans: Sequence[Span]) -> None:
        """Their new nodes, without gradients."""
        model, numbers = self._model, new_nodes(spans).tolist()
        self.store.reserve(len(self.tree.tokens))
        nodes = torch.tensor(numbers, device=model.device)
        self.store.write("hidden", self._hidden(spans, nodes, *model.inputs(self.tree, numbers)), nodes)

    def _hidden(self, spans: Sequence[Span], nodes: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        if self._triton and len(nodes) <= _MOST_DECODED:
            tables = [torch.from_numpy(table).to(nodes.device) for table in self.decoding.tables(spans)]
            return self.decode(tokens, positions, DecodingPass(self, nodes, positions, tables))
        blocks = BlockPass(spans, partial(self.store.write, nodes=nodes), nodes.device)
        return self.decode(tokens, positions, blocks)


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
