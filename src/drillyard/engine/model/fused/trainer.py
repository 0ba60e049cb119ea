"""The decoder's pass for training, as one step of autograd. It computes only the nodes that sampling has not kept."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drillyard.engine.kernels.buffers import MISSING, Lease, fresh
from drillyard.engine.model.fused.activations import Activations, Scratch
from drillyard.engine.model.fused.decoder import FusedDecoder
from drillyard.engine.model.fused.kept import KeptActivations
from drillyard.engine.model.fused.layer import Tile
from drillyard.engine.model.prefix import SharedPrefix
from drillyard.engine.tree import Span, TokenTree


def fused_hidden(
    decoder: FusedDecoder,
    tokens: Tensor,
    tree: TokenTree,
    spans: Sequence[Span],
    prefix: SharedPrefix | None,
    kept: KeptActivations | None,
    floats: int,
) -> Tensor:
    """The last layer's output [nodes, width] for the spans' nodes, which have these `tokens` and are the tree's last.

    The nodes before them are the prefix's. If there are none and there is a `prefix`, the spans' nodes become it.
    If a new arena is needed, it has `floats` for each layer.
    """
    work = _Pass(decoder, tree, spans, kept, floats)
    embedded, is_prefix = decoder.own.embed_tokens(tokens), bool(prefix and not work.first)
    before = prefix["layers"] if prefix and work.first else None
    weights = (weight for part in work.parts for weight in part.trainable)
    hidden, kv = _Step.apply(work, is_prefix, embedded, before, *weights)
    if prefix and is_prefix:
        prefix.write("layers", kv)
    return hidden


class _Pass:
    """Nodes are numbered from the root, so a tile attends only to itself and to earlier tiles."""

    def __init__(
        self, decoder: FusedDecoder, tree: TokenTree, spans: Sequence[Span], kept: KeptActivations | None, floats: int
    ) -> None:
        self._size, self.first = len(tree), len(tree) - sum(span.count for span in spans)
        self.parts = [part for layer in decoder.layers for part in layer.parts]
        sampled = kept.locate(tree, spans) if kept else np.full(len(tree), MISSING, np.int64)
        self._lease = None
        if torch.is_grad_enabled():
            if kept and kept.lease.arena.has_room(count := int(np.sum(sampled[self.first :] == MISSING))):
                self._lease = Lease(kept.lease.arena)
            else:
                kept, sampled[:], count = None, MISSING, self._size - self.first
                self._lease = decoder.lease(count, floats)
            self._lease.grow(count)
        self._decoder, self._kept, self._sampled = decoder, kept, torch.from_numpy(sampled[self.first :])
        self._tiles = [decoder.tile(own) for own in decoder.deal(spans)]
        self._to_compute = self._tiles
        if kept:
            missing = _missing(spans, sampled)
            self._to_compute = [decoder.tile(own) for own in decoder.deal(missing)] if missing else []
        self._places = self._sampled + (kept.lease.start if kept else 0)

    def forward(self, embedded: Tensor, before: Tensor | None, wants_kv: bool) -> tuple[Tensor, Tensor | None]:
        """The last layer's output, and all kv [layers, nodes, width], unless that would only copy the sampler's."""
        decoder, hidden, missing, keep = self._decoder, torch.empty_like(embedded), self._sampled == MISSING, None
        if self._kept:  # A missing node takes the first's values, until it is computed.
            torch.index_select(self._kept.store["leaving"], 0, self._sampled.clamp(min=0), out=hidden)
        if not (self._to_compute or wants_kv):
            return hidden, None
        kv = fresh(len(decoder.layers), self._size, decoder.kv_width)
        for depth, rows in enumerate(kv):
            self._known_kv(depth, before, rows)
        if lease := self._lease:
            self._places[missing] = torch.arange(lease.start, lease.end)
            keep = lease, self._places[missing]
        if self._to_compute:
            hidden[missing] = decoder.forward(self._to_compute, embedded[missing], kv.unbind(), keep)
        return hidden, kv

    def _known_kv(self, depth: int, before: Tensor | None, out: Tensor) -> Tensor:
        """One layer's, of the prefix and of the nodes that sampling kept."""
        if before is not None:
            out[: self.first] = before[depth]
        if self._kept:
            torch.index_select(self._kept.store[depth], 0, self._sampled.clamp(min=0), out=out[self.first :])
        return out

    def backward(
        self, kv: Tensor | None, before: Tensor | None, of_hidden: Tensor, of_prefix: Tensor | None, embeds: bool
    ) -> tuple[Tensor, Tensor]:
        """Leave the weights' gradients in `parts`. Return the embeddings', if `embeds`, and the earlier kv's."""
        assert self._lease
        decoder, sizes = self._decoder, [len(tile.nodes) for tile in self._tiles]
        optional = self._lease.optional_places(self._places)
        if self._kept:
            optional = torch.where(self._sampled == MISSING, optional, self._kept.lease.optional_places(self._places))
        places = list(zip(self._places.split(sizes), optional.split(sizes), strict=True))
        stream, of_before = of_hidden.clone(), fresh(len(decoder.layers), self.first, decoder.kv_width)
        streams, shape = stream.split(sizes), (self._size, decoder.kv_width)
        at_work: dict[int, tuple[Tensor, Tensor]] = {}  # The kv of each layer in progress, and its gradient.

        def work(from_last: int, from_top: int, scratch: Scratch) -> None:
            number, depth = len(sizes) - 1 - from_last, len(decoder.layers) - 1 - from_top
            if from_last == 0:
                own_kv = self._known_kv(depth, before, torch.empty(shape)) if kv is None else kv[depth]
                at_work[depth] = own_kv, torch.zeros(shape) if of_prefix is None else of_prefix[depth].clone()
            tile, to_inputs = self._tiles[number], embeds or depth > 0
            at, of = self._activations(tile, depth, *places[number], scratch), scratch.gradients(sizes[number])
            decoder.layers[depth].backward(tile, streams[number], at, of, *at_work[depth], to_inputs)
            if number == 0:
                of_before[depth] = at_work.pop(depth)[1][: self.first]

        decoder.sweep(len(sizes), work)
        return stream, of_before

    def _activations(self, tile: Tile, depth: int, needed: Tensor, optional: Tensor, scratch: Scratch) -> Activations:
        """From those rows of the arena. Optional ones that it had no room for are computed again."""
        assert self._lease
        arena, at, lost = self._lease.arena, scratch.activations(len(needed)), (optional == MISSING).nonzero()[:, 0]
        torch.index_select(arena.needed[depth], 0, needed, out=at.needed)
        if len(lost) == len(needed):
            self._decoder.layers[depth].recompute(at, tile.cos, tile.sin)
            return at
        torch.index_select(arena.optional[depth], 0, optional.clamp(min=0), out=at.optional)
        if len(lost):
            again = scratch.gradients(len(lost))  # It is not in use yet.
            torch.index_select(at.needed, 0, lost, out=again.needed)
            self._decoder.layers[depth].recompute(again, tile.cos[lost], tile.sin[lost])
            self._decoder.kernels.elementwise.scatter(again.optional, lost, at.optional)
        return at


def _missing(spans: Sequence[Span], sampled: np.ndarray) -> list[Span]:
    counts = [int(np.count_nonzero(sampled[span.path[-span.count :]] == MISSING)) for span in spans]
    return [Span(path=span.path, count=count) for span, count in zip(spans, counts, strict=True) if count]


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, work: _Pass, wants_kv: bool, embedded: Tensor, before: Tensor | None, *_: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        hidden, kv = work.forward(embedded, before, wants_kv)
        context.work = work
        context.save_for_backward(hidden, kv, before)
        context.set_materialize_grads(False)
        return hidden, kv

    @staticmethod
    def backward(context: Any, of_hidden: Tensor | None, of_kv: Tensor | None) -> tuple[Tensor | None, ...]:
        (hidden, kv, before), work, wanted = context.saved_tensors, context.work, context.needs_input_grad[2:]
        del context.work
        for part in work.parts:  # Those of a pass that ran out of memory.
            part.forget_gradients()
        of_hidden = torch.zeros_like(hidden) if of_hidden is None else of_hidden
        found = work.backward(kv, before, of_hidden, of_kv, wanted[0])
        gradients = [gradient for part in work.parts for gradient in part.take_gradients()]
        return None, None, found[0] if wanted[0] else None, found[1] if wanted[1] else None, *gradients
