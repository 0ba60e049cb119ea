"""The decoder's pass for training, as one step of autograd. It computes only the nodes that sampling has not kept."""

from collections.abc import Sequence
from threading import local
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drillyard.engine.kernels.buffers import fresh
from drillyard.engine.model.fused.decoder import FusedDecoder
from drillyard.engine.model.fused.kept import MISSING, KeptActivations
from drillyard.engine.model.fused.layer import Activations
from drillyard.engine.model.fused.wavefront import sweep
from drillyard.engine.model.prefix import SharedPrefix
from drillyard.engine.tree import Span, TokenTree


def fused_hidden(
    decoder: FusedDecoder,
    tokens: Tensor,
    tree: TokenTree,
    spans: Sequence[Span],
    prefix: SharedPrefix | None,
    kept: KeptActivations | None,
    spare: int,
) -> Tensor:
    """The last layer's output [nodes, width] for the spans' nodes, which have these `tokens` and are the tree's last.

    The nodes before them are the prefix's. If there are none and there is a `prefix`, the spans' nodes become it.
    If the buffer of activations has to grow, it takes `spare` rows more.
    """
    work = _Pass(decoder, tree, spans, kept, spare)
    embedded = decoder.own.embed_tokens(tokens)
    before = prefix["layers"] if prefix and work.first else None
    hidden, kv = _Step.apply(work, embedded, before, *(weight for part in work.parts for weight in part.trainable))
    if prefix and not work.first:
        prefix.write("layers", kv)
    return hidden


class _Pass:
    """Nodes are numbered from the root, so a tile attends only to itself and to earlier tiles."""

    def __init__(
        self, decoder: FusedDecoder, tree: TokenTree, spans: Sequence[Span], kept: KeptActivations | None, spare: int
    ) -> None:
        self._size, self.first = len(tree), len(tree) - sum(span.count for span in spans)
        self.parts = [part for layer in decoder.layers for part in layer.parts]
        sampled = kept.locate(tree, spans) if kept else np.full(len(tree), MISSING, np.int64)
        if kept and not decoder.activations.fits_beside(kept.lease, int(np.sum(sampled[self.first :] == MISSING))):
            kept, sampled[:] = None, MISSING
        count = int(np.sum(sampled[self.first :] == MISSING))
        self._lease = decoder.activations.lease(count, spare) if torch.is_grad_enabled() else None
        self._decoder, self._kept, self._sampled = decoder, kept, torch.from_numpy(sampled[self.first :])
        self._tiles = [decoder.tile(own) for own in decoder.deal(spans)]
        self._to_compute = self._tiles
        if kept:
            missing = _missing(spans, sampled)
            self._to_compute = [decoder.tile(own) for own in decoder.deal(missing)] if missing else []
        self._places = self._sampled + (kept.lease.start if kept else 0)

    def forward(self, embedded: Tensor, before: Tensor | None) -> tuple[Tensor, Tensor]:
        """The last layer's output, and all kv [layers, nodes, width]."""
        kv, hidden, missing, keep = self._all_kv(), torch.empty_like(embedded), self._sampled == MISSING, None
        if before is not None:
            kv[:, : self.first] = before
        if kept := self._kept:
            nodes = self._sampled.clamp(min=0)  # A missing node takes the first's values, until it is computed.
            torch.index_select(kept.store["leaving"], 0, nodes, out=hidden)
            for depth, rows in enumerate(kv):
                torch.index_select(kept.store[depth], 0, nodes, out=rows[self.first :])
        if lease := self._lease:
            self._places[missing] = torch.arange(lease.start, lease.end)
            keep = lease.rows, self._places[missing]
        if self._to_compute:
            hidden[missing] = self._decoder.forward(self._to_compute, embedded[missing], kv.unbind(), keep)
        return hidden, kv

    def backward(self, kv: Tensor, of_hidden: Tensor, of_prefix: Tensor | None, embeds: bool) -> tuple[Tensor, Tensor]:
        """Leave the weights' gradients in `parts`. Return the embeddings', if `embeds`, and the earlier kv's."""
        assert self._lease
        decoder, of_kv, rows = self._decoder, self._all_kv(), self._lease.rows
        buffers, sizes = [decoder.buffer(tile) for tile in self._tiles], [len(tile.nodes) for tile in self._tiles]
        for buffer, given in zip(buffers, of_hidden.split(sizes), strict=True):
            buffer.entering.copy_(given)
        places, scratch = self._places.split(sizes), local()

        def work(from_last: int, from_top: int) -> None:
            number, depth = len(buffers) - 1 - from_last, len(decoder.layers) - 1 - from_top
            if from_last == 0:
                of_kv[depth] = 0 if of_prefix is None else of_prefix[depth]
            if not hasattr(scratch, "rows"):
                scratch.rows = fresh(max(sizes), decoder.layout.width if decoder.recomputes else decoder.kept)
            own = scratch.rows[: sizes[number]]
            torch.index_select(rows[depth], 0, places[number], out=own[:, : decoder.kept])
            tile, at, to_inputs = self._tiles[number], Activations(decoder.layout, own), embeds or depth > 0
            if decoder.recomputes:
                decoder.layers[depth].forward(tile, at, kv[depth].data)  # It writes the keys that are there already.
            decoder.layers[depth].backward(tile, at, buffers[number], kv[depth], of_kv[depth], to_inputs=to_inputs)

        sweep(len(buffers), len(decoder.layers), work)
        return torch.cat([buffer.entering for buffer in buffers]), of_kv[:, : self.first]

    def _all_kv(self) -> Tensor:
        return fresh(len(self._decoder.layers), self._size, self._decoder.kv_width)


def _missing(spans: Sequence[Span], sampled: np.ndarray) -> list[Span]:
    counts = [int(np.count_nonzero(sampled[span.path[-span.count :]] == MISSING)) for span in spans]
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
