"""The decoder's pass for training, as one step of autograd. It computes only the nodes that sampling has not kept."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drillyard.engine.kernels.buffers import Arena, BufferPool, fresh
from drillyard.engine.model.fused.decoder import FusedDecoder
from drillyard.engine.model.fused.kept import MISSING, KeptActivations
from drillyard.engine.model.fused.layer import Frame
from drillyard.engine.model.fused.wavefront import sweep
from drillyard.engine.model.prefix import SharedPrefix
from drillyard.engine.model.tree import Span, TokenTree


def fused_hidden(
    decoder: FusedDecoder,
    tree: TokenTree,
    spans: Sequence[Span],
    prefix: SharedPrefix | None,
    kept: KeptActivations | None,
    pool: BufferPool,
) -> Tensor:
    """The last layer's output [nodes, width] for the spans' nodes, which are the tree's last.

    The nodes before them are the prefix's. If there are none and there is a `prefix`, the spans' nodes become it.
    """
    work = _Pass(decoder, tree, spans, kept, pool)
    embedded = decoder.own.embed_tokens(torch.tensor(tree.tokens[work.first :]))
    before = prefix["layers"] if prefix and work.first else None
    hidden, kv = _Step.apply(work, embedded, before, *(weight for part in work.parts for weight in part.trainable))
    if prefix and not work.first:
        prefix.write("layers", kv)
    return hidden


class _Pass:
    """Nodes are numbered from the root, so a tile attends only to itself and to earlier tiles."""

    def __init__(
        self,
        decoder: FusedDecoder,
        tree: TokenTree,
        spans: Sequence[Span],
        kept: KeptActivations | None,
        pool: BufferPool,
    ) -> None:
        self._decoder, self._kept, self._pool = decoder, kept, pool
        self._size, self.first = len(tree), len(tree) - sum(span.count for span in spans)
        self.parts = [part for layer in decoder.layers for part in layer.parts]
        self._learning = torch.is_grad_enabled()
        places = kept.locate(tree, spans) if kept else np.full(len(tree), MISSING)
        self._places, dealt = torch.from_numpy(places), decoder.deal(spans)
        self._tiles = [decoder.tile(own) for own in dealt]
        missing = [_missing(own, places) for own in dealt]
        self._computed = {number: decoder.tile(own) for number, own in enumerate(missing) if own}
        self._arenas = {number: Arena(pool) for number in self._computed}
        self._saved: dict[tuple[int, int], Tensor] = {}

    def forward(self, embedded: Tensor, before: Tensor | None) -> tuple[Tensor, Tensor]:
        """The last layer's output, and all kv [layers, nodes, width]."""
        kv, hidden, first = self._all_kv(), torch.empty_like(embedded), self.first
        if before is not None:
            kv[:, :first] = before
        if kept := self._kept:  # A missing node takes the first's values, until it is computed.
            places = self._places[first:].clamp(min=0)
            torch.index_select(kept.store["leaving"], 0, places, out=hidden)
            for depth, rows in enumerate(kv):
                torch.index_select(kept.store[depth], 0, places, out=rows[first:])
        if self._computed:
            numbers, tiles = list(self._computed), list(self._computed.values())

            def keep(order: int, depth: int, rows: Tensor) -> None:
                self._saved[numbers[order], depth] = self._arenas[numbers[order]].like(rows).copy_(rows)

            nodes = torch.cat([tile.nodes for tile in tiles]) - first
            hidden[nodes] = self._decoder.forward(tiles, embedded[nodes], kv.unbind(), keep if self._learning else None)
        return hidden, kv

    def backward(self, kv: Tensor, of_hidden: Tensor, of_prefix: Tensor | None, embeds: bool) -> tuple[Tensor, Tensor]:
        """Leave the weights' gradients in `parts`. Return the embeddings', if `embeds`, and the earlier kv's."""
        decoder, of_kv = self._decoder, self._all_kv()
        frames = [decoder.frame(tile) for tile in self._tiles]
        for frame, rows in zip(frames, of_hidden.split([len(tile.nodes) for tile in self._tiles]), strict=True):
            frame.entering.copy_(rows)

        def work(from_last: int, from_top: int) -> None:
            number, depth = len(frames) - 1 - from_last, len(decoder.layers) - 1 - from_top
            if from_last == 0:
                of_kv[depth] = 0 if of_prefix is None else of_prefix[depth]
            with Arena(self._pool) as scratch:
                at = Frame(decoder.layout, self._activations(number, depth, scratch))
                decoder.layers[depth].backward(
                    self._tiles[number], at, frames[number], kv[depth], of_kv[depth], to_inputs=embeds or depth > 0
                )

        sweep(len(frames), len(decoder.layers), work)
        for arena in self._arenas.values():
            arena.release()
        return torch.cat([frame.entering for frame in frames]), of_kv[:, : self.first]

    def _activations(self, number: int, depth: int, scratch: Arena) -> Tensor:
        nodes, computed = self._tiles[number].nodes, self._saved.pop((number, depth), None)
        if computed is not None and len(computed) == len(nodes):
            return computed
        assert self._kept
        rows = scratch.empty(len(nodes), self._decoder.layout.kept)
        torch.index_select(self._kept.rows[depth], 0, self._places[nodes].clamp(min=0), out=rows)
        if computed is not None:
            self._decoder.kernels.elementwise.scatter(computed, self._computed[number].nodes - nodes[0], rows)
        return rows

    def _all_kv(self) -> Tensor:
        # Not from the shared pool: autograd and the prefix decide how long these live.
        return fresh(len(self._decoder.layers), self._size, self._decoder.kv_width)


def _missing(spans: Sequence[Span], places: np.ndarray) -> list[Span]:
    counts = [int(np.count_nonzero(places[span.path[-span.count :]] == MISSING)) for span in spans]
    return [Span(path=span.path, count=count) for span, count in zip(spans, counts, strict=True) if count]


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, work: _Pass, embedded: Tensor, before: Tensor | None, *_: Tensor) -> tuple[Tensor, ...]:
        hidden, kv = work.forward(embedded, before)
        context.work = work
        context.save_for_backward(hidden, kv)
        context.set_materialize_grads(False)
        return hidden, kv

    @staticmethod
    def backward(context: Any, of_hidden: Tensor | None, of_kv: Tensor | None) -> tuple[Tensor | None, ...]:
        (hidden, kv), work, wanted = context.saved_tensors, context.work, context.needs_input_grad
        del context.work
        for part in work.parts:  # Those of a pass that ran out of memory.
            part.forget_gradients()
        found = work.backward(kv, torch.zeros_like(hidden) if of_hidden is None else of_hidden, of_kv, wanted[1])
        gradients = [gradient for part in work.parts for gradient in part.take_gradients()]
        return None, found[0] if wanted[1] else None, found[1] if wanted[2] else None, *gradients
