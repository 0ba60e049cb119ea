"""The decoder of the Llama family: the one forward pass that both sampling and the update use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from drillyard.engine.kernels.buffers import ActivationBuffer, fresh
from drillyard.engine.kernels.cpu import Kernels
from drillyard.engine.model.fused.layer import Frame, FusedLayer, Tile
from drillyard.engine.model.fused.linears import Linears
from drillyard.engine.model.fused.wavefront import sweep, tile_count
from drillyard.engine.model.tree import Span, deal

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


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
        self.activations = ActivationBuffer(len(self.layers), self.layout.kept)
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

    def forward(
        self, tiles: Sequence[Tile], embedded: Tensor, kv: Sequence[Tensor], keep: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        """The tiles' nodes [nodes, width], through all but the final norm. A tile's ancestors come before it.

        `keep` is rows [layers, capacity, kept] for what the backward pass needs, and each node's place there, or -1.
        """
        frames, sizes = [self.frame(tile) for tile in tiles], [len(tile.nodes) for tile in tiles]
        for frame, rows in zip(frames, embedded.split(sizes), strict=True):
            frame.leaving.copy_(rows)
        layers, places = (keep[0].unbind(), keep[1].split(sizes)) if keep else ((), ())

        def work(number: int, depth: int) -> None:
            frame = frames[number]
            frame.entering.copy_(frame.leaving)
            self.layers[depth].forward(tiles[number], frame, kv[depth])
            if keep:
                self.kernels.elementwise.scatter(frame.kept, places[number], layers[depth])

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
