"""The decoder of the Llama family: the one forward pass that both sampling and the update use."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from drillyard.engine.kernels.attention import WIDEST_HEAD, Attention
from drillyard.engine.kernels.buffers import ActivationBuffer, fresh
from drillyard.engine.kernels.cpu import Kernels, built_library, checked_kernels
from drillyard.engine.model.fused.layer import Activations, FusedLayer, Tile
from drillyard.engine.model.fused.linears import Linears
from drillyard.engine.model.fused.wavefront import sweep, tile_count
from drillyard.engine.tree import Span, deal

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def is_llama_like(config: Any) -> bool:
    return config.model_type in _FAMILIES and config.hidden_act == "silu"


class FusedDecoder:
    """It reads the model's own matrices, but holds copies of adapters and biases, which `refresh` takes up.

    The backward pass is left the first `kept` columns of each layer's activations. If it `recomputes` the rest, that is
    only the layer's input.
    """

    def __init__(self, module: Any, *, recomputes: bool) -> None:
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
        self.recomputes, self.kept = recomputes, self.layout.columns["entering" if recomputes else "kept"][1]
        self.activations = ActivationBuffer(len(self.layers), self.kept)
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

    def buffer(self, tile: Tile) -> Activations:
        return Activations(self.layout, fresh(len(tile.nodes), self.layout.width))

    def forward(
        self, tiles: Sequence[Tile], embedded: Tensor, kv: Sequence[Tensor], keep: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        """The tiles' nodes [nodes, width], through all but the final norm. A tile's ancestors come before it.

        `keep` is rows [layers, capacity, kept] for what the backward pass needs, and each node's place there, or -1.
        """
        buffers, sizes = [self.buffer(tile) for tile in tiles], [len(tile.nodes) for tile in tiles]
        for buffer, rows in zip(buffers, embedded.split(sizes), strict=True):
            buffer.leaving.copy_(rows)
        layers, places = (keep[0].unbind(), keep[1].split(sizes)) if keep else ((), ())

        def work(number: int, depth: int) -> None:
            buffer = buffers[number]
            buffer.entering.copy_(buffer.leaving)
            self.layers[depth].forward(tiles[number], buffer, kv[depth])
            if keep:
                self.kernels.elementwise.scatter(
                    buffer.entering if self.recomputes else buffer.kept, places[number], layers[depth]
                )

        sweep(len(tiles), len(self.layers), work)
        return torch.cat([buffer.leaving for buffer in buffers])


class FusedHead(nn.Module):
    """The output layer, without gradients."""

    def __init__(self, layer: Any, kernels: Kernels) -> None:
        super().__init__()
        self.linears = Linears(layer, products=kernels.products)

    def forward(self, hidden: Tensor) -> Tensor:
        out, low = (hidden.new_empty(len(hidden), width) for width in (self.linears.width, self.linears.rank))
        return self.linears.forward(hidden, out, low)
