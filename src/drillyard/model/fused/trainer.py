"""The decoder's pass for training under LoRA: tiles of nodes swept through the layers, as one step of autograd."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from drillyard.model.fused.blocks import TileAttention
from drillyard.model.fused.kernels import build
from drillyard.model.fused.layer import Feeder, Mixer, Tile
from drillyard.model.fused.pages import Arena, Pages
from drillyard.model.fused.wavefront import sweep, tile_count
from drillyard.model.tree import Block, Span, plan_blocks
from drillyard.model.trunk import Trunk

# More would waste more scores on the masked triangle; fewer would make each product slower.
_MOST_QUERIES = 72


def fused_hidden(
    decoder: Any,
    inputs: tuple[Tensor, Tensor],
    spans: Sequence[Span],
    trunk: Trunk | None,
    wanted: Tensor,
    pages: Pages,
) -> Tensor:
    """The final states [wanted, width] of the ascending `wanted` among the spans' nodes, whose `inputs` are given.

    The nodes before theirs are the trunk's. If there are none and there is a `trunk`, they become the trunk.
    """
    (tokens, positions), first = inputs, int(spans[0].path[-spans[0].count])
    embedded = decoder.embed_tokens(tokens).detach()
    work = _Pass(decoder, spans, first, decoder.rotary_emb(embedded, positions[None]), wanted, pages)
    before = trunk["layers"] if trunk and first else None
    hidden, pairs = _Step.apply(work, embedded, before, *(f for linears in work.linears for f in linears.factors))
    if trunk and not first:
        trunk.write("layers", 0, pairs)
    return decoder.norm(hidden)


class _Pass:
    """Nodes are numbered from the root, so a tile attends only to itself and to earlier tiles."""

    def __init__(
        self, decoder: Any, spans: Sequence[Span], first: int, turns: Sequence[Tensor], wanted: Tensor, pages: Pages
    ) -> None:
        config, self._first, self._pages = decoder.config, first, pages
        self._layers = [(Mixer(layer), Feeder(layer)) for layer in decoder.layers]
        self.linears = [linears for mixer, feeder in self._layers for linears in (mixer.linears, *feeder.linears)]
        self._learning = torch.is_grad_enabled()
        self._pair_shape = 2 * config.num_key_value_heads, turns[0].shape[-1]
        self._tiles: list[Tile] = []
        self._wanted: list[Tensor] = []
        start = 0
        for blocks in _deal(plan_blocks(spans, most_queries=_MOST_QUERIES, call_cost=1_000)):
            attention = TileAttention(blocks, build(self._pair_shape[1]))
            end = start + attention.nodes
            cos, sin = (part[0, start:end, None] for part in turns)
            self._tiles.append(Tile(nodes=slice(first + start, first + end), cos=cos, sin=sin, attention=attention))
            self._wanted.append(wanted[(start <= wanted) & (wanted < end)] - start)
            start = end
        self._arenas = [Arena(pages) for _ in self._tiles]
        self._saved: dict[tuple[int, int], Any] = {}

    def forward(self, embedded: Tensor, before: Tensor | None) -> tuple[Tensor, Tensor]:
        """The last layer's output at the wanted nodes, and all pairs [layers, nodes, 2 * kv heads, head width]."""
        pairs = self._all_pairs()
        if before is not None:
            pairs[:, : self._first] = before
        states = list(embedded.split([tile.attention.nodes for tile in self._tiles]))

        def work(number: int, depth: int) -> None:
            (mixer, feeder), hidden = self._layers[depth], states[number]
            with Arena(self._pages) as scratch:
                keep = self._arenas[number] if self._learning else scratch
                attended, mixed = mixer.forward(self._tiles[number], hidden, pairs[depth], scratch, keep)
                if depth == len(self._layers) - 1:
                    hidden, attended = hidden[self._wanted[number]], attended[self._wanted[number]]
                states[number] = keep.like(hidden) if self._learning else hidden
                fed = feeder.forward(hidden, attended, states[number], scratch, keep)
            if self._learning:
                self._saved[number, depth] = mixed, fed

        sweep(len(self._tiles), len(self._layers), work)
        return torch.cat(states), pairs

    def backward(self, pairs: Tensor, of_hidden: Tensor, of_trunk: Tensor | None) -> Tensor:
        """Leave the adapters' gradients in `linears`, and return that of the pairs before this pass's own."""
        of_pairs = self._all_pairs().zero_() if of_trunk is None else of_trunk.clone()
        gradients = list(of_hidden.clone().split([len(wanted) for wanted in self._wanted]))

        def work(from_last: int, from_top: int) -> None:
            number, depth = len(self._tiles) - 1 - from_last, len(self._layers) - 1 - from_top
            (mixer, feeder), (mixed, fed) = self._layers[depth], self._saved.pop((number, depth))
            with Arena(self._pages) as scratch:
                of_attended = feeder.backward(fed, gradients[number], scratch)
                if not from_top:
                    of_attended, gradients[number] = (self._spread(number, g) for g in (of_attended, gradients[number]))
                below = mixer.backward(self._tiles[number], mixed, pairs[depth], of_pairs[depth], of_attended, scratch)
                if below is not None:
                    gradients[number] += below

        sweep(len(self._tiles), len(self._layers), work)
        for arena in self._arenas:
            arena.release()
        return of_pairs[:, : self._first]

    def _all_pairs(self) -> Tensor:
        # Not from the shared pages: autograd and the trunk decide how long these live.
        return Arena(Pages()).empty(len(self._layers), self._tiles[-1].nodes.stop, *self._pair_shape)

    def _spread(self, number: int, rows: Tensor) -> Tensor:
        """From the tile's wanted nodes to all of its nodes."""
        everywhere = rows.new_zeros(self._tiles[number].attention.nodes, rows.shape[1])
        return everywhere.index_copy_(0, self._wanted[number], rows)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, work: _Pass, embedded: Tensor, before: Tensor | None, *_: Tensor) -> tuple[Tensor, ...]:
        hidden, pairs = work.forward(embedded, before)
        context.work = work
        context.save_for_backward(hidden, pairs)
        context.set_materialize_grads(False)
        return hidden, pairs

    @staticmethod
    def backward(context: Any, of_hidden: Tensor | None, of_pairs: Tensor | None) -> tuple[Tensor | None, ...]:
        (hidden, pairs), work = context.saved_tensors, context.work
        del context.work
        of_before = work.backward(pairs, torch.zeros_like(hidden) if of_hidden is None else of_hidden, of_pairs)
        gradients = [gradient for linears in work.linears for gradient in linears.take_gradients()]
        return None, None, of_before if context.needs_input_grad[2] else None, *gradients


def _deal(blocks: Sequence[Block]) -> Iterator[list[Block]]:
    """Consecutive blocks into tiles of about equal size."""
    ends = list(accumulate(len(block.distance) for block in blocks))
    tiles = tile_count(ends[-1])
    places = [
        (end - (len(block.distance) + 1) // 2) * tiles // ends[-1] for end, block in zip(ends, blocks, strict=True)
    ]
    for _, members in groupby(zip(places, blocks, strict=True), key=lambda pair: pair[0]):
        yield [block for _, block in members]
