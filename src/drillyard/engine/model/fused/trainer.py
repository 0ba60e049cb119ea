"""The decoder's pass for training under LoRA: tiles of nodes swept through the layers, as one step of autograd."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from drillyard.engine.kernels.buffers import Arena, BufferPool, fresh
from drillyard.engine.kernels.native import fastest_product
from drillyard.engine.model.fused.blocks import TileAttention, checked_kernels
from drillyard.engine.model.fused.layer import AttentionHalf, MlpHalf, Tile
from drillyard.engine.model.fused.wavefront import sweep, tile_count
from drillyard.engine.model.prefix import SharedPrefix
from drillyard.engine.model.tree import Block, Span, plan_blocks

# More would waste more scores on the masked triangle; fewer would make each product slower.
_MOST_QUERIES = 64


def fused_hidden(
    decoder: Any,
    inputs: tuple[Tensor, Tensor],
    spans: Sequence[Span],
    first: int,
    prefix: SharedPrefix | None,
    wanted: Tensor,
    pool: BufferPool,
) -> Tensor:
    """The final states [wanted, width] of the ascending `wanted` among the spans' nodes, whose `inputs` are given.

    The nodes before `first` are the prefix's. If there are none and there is a `prefix`, the spans' nodes become it.
    """
    tokens, positions = inputs
    embedded = decoder.embed_tokens(tokens).detach()
    work = _Pass(decoder, spans, first, decoder.rotary_emb(embedded, positions[None]), wanted, pool)
    before = prefix["layers"] if prefix and first else None
    hidden, kv = _Step.apply(work, embedded, before, *(f for linears in work.linears for f in linears.factors))
    if prefix and not first:
        prefix.write("layers", 0, kv)
    return decoder.norm(hidden)


class _Pass:
    """Nodes are numbered from the root, so a tile attends only to itself and to earlier tiles.

    The tiles go through half a layer at a time. The last half, an MLP, is computed only for the wanted nodes.
    """

    def __init__(
        self, decoder: Any, spans: Sequence[Span], first: int, turns: Sequence[Tensor], wanted: Tensor, pool: BufferPool
    ) -> None:
        config, self._first, self._pool = decoder.config, first, pool
        library = checked_kernels(turns[0].shape[-1])
        self._attentions = [AttentionHalf(layer, fastest_product(library)) for layer in decoder.layers]
        self._mlps = [MlpHalf(layer, fastest_product(library)) for layer in decoder.layers]
        self.linears = [
            linears for halves in (self._attentions, self._mlps) for half in halves for linears in half.linears
        ]
        self._learning = torch.is_grad_enabled()
        self._pair_shape = 2 * config.num_key_value_heads, turns[0].shape[-1]
        self._tiles: list[Tile] = []
        self._wanted: list[Tensor] = []
        start = 0
        for blocks in _deal(plan_blocks(spans, most_queries=_MOST_QUERIES, call_cost=1_000)):
            attention = TileAttention(blocks, library)
            end = start + attention.nodes
            cos, sin = (part[0, start:end, None] for part in turns)
            self._tiles.append(Tile(nodes=slice(first + start, first + end), cos=cos, sin=sin, attention=attention))
            self._wanted.append(wanted[(start <= wanted) & (wanted < end)] - start)
            start = end
        self._arenas = [Arena(pool) for _ in self._tiles]
        self._saved: dict[tuple[int, int], Any] = {}

    def forward(self, embedded: Tensor, before: Tensor | None) -> tuple[Tensor, Tensor]:
        """The last layer's output at the wanted nodes, and all kv [layers, nodes, 2 * kv heads, head width]."""
        kv = self._all_kv()
        streams = list(embedded.clone().split([tile.attention.nodes for tile in self._tiles]))

        def work(number: int, half: int) -> None:
            depth, tile = half // 2, self._tiles[number]
            saved: object
            with Arena(self._pool) as scratch:
                keep = self._arenas[number] if self._learning else scratch
                if half % 2:
                    if depth == len(self._mlps) - 1:
                        streams[number] = streams[number][self._wanted[number]]
                    saved = self._mlps[depth].forward(streams[number], scratch, keep)
                else:
                    if number == 0 and before is not None:
                        kv[depth, : self._first] = before[depth]
                    saved = self._attentions[depth].forward(tile, streams[number], kv[depth], scratch, keep)
            if self._learning:
                self._saved[number, half] = saved

        sweep(len(self._tiles), 2 * len(self._mlps), work)
        return torch.cat(streams), kv

    def backward(self, kv: Tensor, of_hidden: Tensor, of_prefix: Tensor | None) -> Tensor:
        """Leave the adapters' gradients in `linears`, and return that of the kv before this pass's own."""
        of_kv, halves = self._all_kv(), 2 * len(self._mlps)
        gradients = list(of_hidden.clone().split([len(wanted) for wanted in self._wanted]))

        def work(from_last: int, from_top: int) -> None:
            number, half = len(self._tiles) - 1 - from_last, halves - 1 - from_top
            depth, tile, saved = half // 2, self._tiles[number], self._saved.pop((number, half))
            with Arena(self._pool) as scratch:
                if half % 2:
                    self._mlps[depth].backward(saved, gradients[number], scratch)
                    if from_top == 0:
                        gradients[number] = self._spread(number, gradients[number])
                else:
                    if from_last == 0:
                        of_kv[depth] = 0 if of_prefix is None else of_prefix[depth]
                    self._attentions[depth].backward(tile, saved, gradients[number], kv[depth], of_kv[depth], scratch)

        sweep(len(self._tiles), halves, work)
        for arena in self._arenas:
            arena.release()
        return of_kv[:, : self._first]

    def _all_kv(self) -> Tensor:
        # Not from the shared pool: autograd and the prefix decide how long these live.
        return fresh(len(self._mlps), self._tiles[-1].nodes.stop, *self._pair_shape)

    def _spread(self, number: int, rows: Tensor) -> Tensor:
        """From the tile's wanted nodes to all of its nodes."""
        everywhere = rows.new_zeros(self._tiles[number].attention.nodes, rows.shape[1])
        return everywhere.index_copy_(0, self._wanted[number], rows)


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
        (hidden, kv), work = context.saved_tensors, context.work
        del context.work
        of_before = work.backward(kv, torch.zeros_like(hidden) if of_hidden is None else of_hidden, of_kv)
        gradients = [gradient for linears in work.linears for gradient in linears.take_gradients()]
        return None, None, of_before if context.needs_input_grad[2] else None, *gradients


def _deal(blocks: Sequence[Block]) -> Iterator[list[Block]]:
    """Consecutive blocks into tiles of about equal size."""
    ends = list(accumulate(block.queries for block in blocks))
    tiles = tile_count(ends[-1])
    places = [(end - (block.queries + 1) // 2) * tiles // ends[-1] for end, block in zip(ends, blocks, strict=True)]
    for _, members in groupby(zip(places, blocks, strict=True), key=lambda pair: pair[0]):
        yield [block for _, block in members]
