"""The token tree through the fused decoder, which serves both sampling and the update."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from drillyard.engine.kernels.head import Head
from drillyard.engine.model.backends.tree import TreeBackend
from drillyard.engine.model.cache import TreeCache
from drillyard.engine.model.fused.decoder import FusedDecoder
from drillyard.engine.model.fused.frozen_head import frozen_logprobs
from drillyard.engine.model.fused.kept import KeptActivations
from drillyard.engine.model.fused.trainer import fused_hidden
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.prefix import SharedPrefix
from drillyard.engine.tree import Span, TokenTree, new_nodes

# However large a pass may be, only this many of its nodes have room for all their activations.
_MOST_WHOLE = 8192


class Workspace:
    """Memory that can be dropped at any time: the decoder with its buffers, and what sampling has `kept`."""

    def __init__(self) -> None:
        self.keeps = False
        self.kept: KeptActivations | None = None
        self.decoder: FusedDecoder | None = None


@dataclass(frozen=True, kw_only=True)
class FusedBackend(TreeBackend):
    """Without `backward`, the update falls back to the model's own layers."""

    name = "fused"
    backward: bool = True
    workspace: Workspace = field(default_factory=Workspace)

    def decoder(self, model: LanguageModel) -> FusedDecoder:
        """With the weights as they are now."""
        decoder = self.workspace.decoder = self.workspace.decoder or FusedDecoder(model.module)
        decoder.refresh(model.weights_id)
        return decoder

    def can_share_prefix(self, model: LanguageModel) -> bool:
        return self.backward or super().can_share_prefix(model)

    def compute(
        self, model: LanguageModel, tree: TokenTree, spans: list[Span], prefix: SharedPrefix | None, wanted: Tensor
    ) -> Tensor:
        if not self.backward:
            return super().compute(model, tree, spans, prefix, wanted)
        (tokens, _), decoder = model.inputs(tree, new_nodes(spans).tolist()), self.decoder(model)
        kept = kept if (kept := self.workspace.kept) and kept.weights_id is model.weights_id else None
        whole = 0 if model.budget.checkpointing else min(model.budget.tokens, _MOST_WHOLE)
        leaving = fused_hidden(decoder, tokens, tree, spans, prefix, kept, whole * sum(decoder.layout.kept))
        return decoder.own.norm(leaving.index_select(0, wanted))

    def cache(self, model: LanguageModel, *, bursts: bool = False) -> TreeCache:
        return super().cache(model) if bursts else _FusedCache(model, self)

    def fast_paths(self, model: LanguageModel) -> list[str]:
        layers = "fused layers" if self.backward else "fused layers in sampling only"
        return [*super().fast_paths(model), layers, *["C kernels"] * bool(self.decoder(model).kernels.native)]

    def head_kernel(self, model: LanguageModel) -> Callable[..., Tensor] | None:
        frozen = self.backward and model.head.is_one_matrix and not model.head.linear.weight.requires_grad
        return partial(frozen_logprobs, self.decoder(model).head.linears.weights) if frozen else None

    @contextmanager
    def keeping(self, model: LanguageModel) -> Iterator[None]:
        """Only if that gives the update the bits that it would compute itself."""
        self.workspace.keeps = self.backward and self.decoder(model).kernels.batch_invariant
        try:
            yield
        finally:
            self.workspace.keeps = False

    def drop_kept(self) -> None:
        self.workspace.kept = None

    def drop_copies(self) -> None:
        self.workspace.decoder = self.workspace.kept = None


class _FusedCache(TreeCache):
    inference_mode = False

    def __init__(self, model: LanguageModel, backend: FusedBackend) -> None:
        super().__init__(model)
        self._workspace, self._decoder = backend.workspace, backend.decoder(model)
        self.head = Head(self._decoder.head, model.config)
        self.store.reserve(model.budget.cache_tokens)  # Rows take no memory until written, and growing would copy them.
        self._kept = self._workspace.kept = None
        floats = model.budget.kept_bytes // 4 // len(self._decoder.layers)
        if self._workspace.keeps and (room := floats // self._decoder.layout.kept[0]):
            lease = self._decoder.lease(room, 0 if model.budget.checkpointing else floats, resize=True)
            self._kept = KeptActivations(lease, room, self.tree, self.store, model.weights_id)

    def compute(self, spans: Sequence[Span]) -> None:
        self._workspace.kept = None  # If this fails, the tree has nodes that the store has not.
        super().compute(spans)
        self._workspace.kept = self._kept

    def _hidden(self, spans: Sequence[Span], nodes: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        decoder = self._decoder
        decoder.refresh(self._model.weights_id)  # It may have been lent other weights since.
        tiles, like = [decoder.tile(own) for own in decoder.deal(spans)], torch.empty(0, decoder.kv_width)
        kv = [self.store.tensor(depth, like) for depth in range(len(decoder.layers))]
        keep = self._kept.rows_for(nodes) if self._kept else None
        leaving = decoder.forward(tiles, decoder.own.embed_tokens(tokens), kv, keep)
        if self._kept:
            self.store.write("leaving", leaving, nodes)
        return decoder.own.norm(leaving)
