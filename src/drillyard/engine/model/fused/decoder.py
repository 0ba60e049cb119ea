"""The decoder of the Llama family: the one forward pass that both sampling and the update use."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from drillyard.engine.kernels.buffers import fresh
from drillyard.engine.kernels.cpu import Kernels
from drillyard.engine.model.fused.layer import Frame, FusedLayer, Tile
from drillyard.engine.model.fused.linears import Linears
from drillyard.engine.model.fused.wavefront import sweep, tile_count
from drillyard.engine.model.tree import Span, deal

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")

# Is given a tile's number, a layer's, and the activations [the tile's nodes, kept] that its backward pass needs.
Keep = Callable[[int, int, Tensor], object]


def is_llama_like(config: Any) -> bool:
    return config.model_type in _FAMILIES and config.hidden_act == "silu"


class FusedDecoder:
    """It holds copies of the weights. `refresh` takes up those that train."""

    def __init__(self, module: Any, kernels: Kernels) -> None:
        self.kernels, self.own = kernels, module.get_decoder()
        self.layers = [FusedLayer(layer, kernels) for layer in self.own.layers]
        self.layout = self.layers[0].layout
        if any(layer.layout.columns != self.layout.columns for layer in self.layers):
            raise NotImplementedError("its layers are not adapted alike")
        self.kv_width = self.layout.columns["kv"][1]
        self.head = FusedHead(module.get_output_embeddings(), kernels)

    def refresh(self) -> None:
        for linears in (self.head.linears, *(linears for layer in self.layers for linears in layer.linears)):
            linears.refresh()

    def deal(self, spans: Sequence[Span]) -> list[list[Span]]:
        return deal(spans, tile_count(sum(span.count for span in spans)))

    def tile(self, spans: Sequence[Span]) -> Tile:
        return Tile(spans, self.own.rotary_emb, self.kernels)

    def frame(self, tile: Tile) -> Frame:
        return Frame(self.layout, fresh(len(tile.nodes), self.layout.width))

    def forward(self, tiles: Sequence[Tile], embedded: Tensor, kv: Sequence[Tensor], keep: Keep | None) -> Tensor:
        """The tiles' nodes [nodes, width], through all but the final norm. A tile's ancestors come before it."""
        frames = [self.frame(tile) for tile in tiles]
        for frame, rows in zip(frames, embedded.split([len(tile.nodes) for tile in tiles]), strict=True):
            frame.leaving.copy_(rows)

        def work(number: int, depth: int) -> None:
            frame = frames[number]
            frame.entering.copy_(frame.leaving)
            self.layers[depth].forward(tiles[number], frame, kv[depth])
            if keep:
                keep(number, depth, frame.kept)

        sweep(len(tiles), len(self.layers), work)
        return torch.cat([frame.leaving for frame in frames])


class FusedHead(nn.Module):
    """The output layer, without gradients."""

    def __init__(self, layer: Any, kernels: Kernels) -> None:
        super().__init__()
        self.linears = Linears(layer, products=kernels.products)

    def forward(self, hidden: Tensor) -> Tensor:
        out, low = (hidden.new_empty(len(hidden), width) for width in (self.linears.width, self.linears.rank))
        return self.linears.forward(hidden, out, low)
