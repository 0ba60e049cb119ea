"""The decoder of the Llama family: the one forward pass that both sampling and the update use."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from drillyard.engine.kernels.attention import WIDEST_HEAD, Attention
from drillyard.engine.kernels.buffers import Arena, Lease
from drillyard.engine.kernels.cpu import Kernels, built_library, checked_kernels
from drillyard.engine.kernels.library import pinned
from drillyard.engine.model.fused.activations import Scratch
from drillyard.engine.model.fused.layer import FusedLayer, Tile
from drillyard.engine.model.fused.linears import Linears
from drillyard.engine.model.fused.wavefront import MOST_ROWS, sweep, tile_count
from drillyard.engine.tree import Span, deal

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# Room in an arena for later leases. It takes no memory until it is written.
_SPARE_ROWS = 4096


def is_llama_like(config: Any) -> bool:
    return config.model_type in _FAMILIES and config.hidden_act == "silu"


class FusedDecoder:
    """It reads the model's own matrices, but holds copies of adapters and biases, which `refresh` takes up."""

    def __init__(self, module: Any) -> None:
        kernels, self.own = checked_kernels(built_library()), module.get_decoder()
        if self.own.layers[0].self_attn.head_dim > WIDEST_HEAD:
            kernels = replace(kernels, attention=Attention)
        self.kernels = kernels
        self._weights_id: object = None
        self.layers = [FusedLayer(layer, kernels) for layer in self.own.layers]
        self.layout = self.layers[0].layout
        if any(layer.layout.columns != self.layout.columns for layer in self.layers):
            raise NotImplementedError("its layers are not adapted alike")
        self.kv_width = self.layout.columns["kv"][1]
        self._arena = Arena(len(self.layers), self.layout.kept, floats=0, capacity=0)
        self._scratches: list[Scratch] = []
        self.head = FusedHead(module.get_output_embeddings(), kernels)

    @torch.no_grad()
    def refresh(self, weights_id: object) -> None:
        if weights_id is not self._weights_id:
            for linears in (self.head.linears, *(linears for layer in self.layers for linears in layer.linears)):
                linears.refresh()
            self._weights_id = weights_id

    def deal(self, spans: Sequence[Span]) -> list[list[Span]]:
        return deal(spans, tile_count(sum(span.count for span in spans)))

    def tile(self, spans: Sequence[Span]) -> Tile:
        return Tile(spans, self.own.rotary_emb, self.kernels)

    def lease(self, count: int, floats: int, *, resize: bool = False) -> Lease:
        """For up to `count` nodes. If the arena has no room, or is to be resized, one of `floats` takes over."""
        if not self._arena.has_room(count) or (resize and floats != self._arena.floats):
            capacity = count + max(floats // self.layout.kept[0], _SPARE_ROWS)
            self._arena = Arena(len(self.layers), self.layout.kept, floats, capacity)
        return Lease(self._arena)

    def sweep(self, tiles: int, work: Callable[[int, int, Scratch], None]) -> None:
        """Call `work(tile, layer, scratch)` for all of both."""

        def with_scratch(tile: int, depth: int) -> None:
            try:
                scratch = self._scratches.pop()
            except IndexError:
                scratch = Scratch(self.layout, MOST_ROWS)
            work(tile, depth, scratch)
            self._scratches.append(scratch)

        sweep(tiles, len(self.layers), with_scratch)

    def forward(
        self, tiles: Sequence[Tile], embedded: Tensor, kv: Sequence[Tensor], keep: tuple[Lease, Tensor] | None
    ) -> Tensor:
        """The tiles' nodes [nodes, width], through all but the final norm. A tile's ancestors come before it.

        `keep` is a lease for what the backward pass reads, and each node's row there, or `MISSING`.
        """
        stream, sizes = embedded.detach().clone(), [len(tile.nodes) for tile in tiles]
        streams, scatter = [*map(pinned, stream.split(sizes))], self.kernels.elementwise.scatter
        if keep:
            lease, places = keep
            needed, optional = ([*map(pinned, own.split(sizes))] for own in (places, lease.optional_places(places)))

        def work(number: int, depth: int, scratch: Scratch) -> None:
            at = scratch.activations(sizes[number])
            self.layers[depth].forward(tiles[number], streams[number], at, kv[depth])
            if keep:
                scatter(at.needed, needed[number], lease.arena.needed[depth])
                scatter(at.optional, optional[number], lease.arena.optional[depth])

        self.sweep(len(tiles), work)
        return stream


class FusedHead(nn.Module):
    """The output layer, without gradients."""

    def __init__(self, layer: Any, kernels: Kernels) -> None:
        super().__init__()
        self.linears = Linears(layer, products=kernels.products)

    def forward(self, hidden: Tensor) -> Tensor:
        out, low = (hidden.new_empty(len(hidden), width) for width in (self.linears.width, self.linears.rank))
        return self.linears.forward(hidden, out, low)
