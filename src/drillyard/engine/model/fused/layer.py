"""One layer of the Llama family, forward and backward, on a tile of nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from drillyard.engine.kernels.attention_shapes import Layer
from drillyard.engine.kernels.cpu import Kernels
from drillyard.engine.kernels.library import pinned
from drillyard.engine.model.fused.activations import Activations, Layout
from drillyard.engine.model.fused.linears import Linears
from drillyard.engine.tree import Span, new_nodes, new_positions


class Tile:
    """The new `nodes` of some spans, with what every layer needs to know of them."""

    def __init__(self, spans: Sequence[Span], rotary: Any, kernels: Kernels) -> None:
        self.nodes = pinned(torch.from_numpy(new_nodes(spans).astype(np.int64)))
        self.attention = kernels.attention(spans)
        turns = rotary(torch.empty(0), torch.from_numpy(new_positions(spans))[None])
        self.cos, self.sin = (pinned(part[0].chunk(2, 1)[0]) for part in turns)  # transformers gives each half twice.


class _Norm:
    def __init__(self, module: Any, kernels: Kernels) -> None:
        self._arguments = pinned(module.weight.detach()), float(module.variance_epsilon)
        self._steps = kernels.elementwise
        self.trainable = [module.weight] if module.weight.requires_grad else []
        self._sum: Any = 0

    def forward(self, inputs: Tensor, out: Tensor) -> Tensor:
        self._steps.norm(inputs, *self._arguments, out)
        return out

    def backward(self, inputs: Tensor, gradient: Tensor, out: Tensor) -> None:
        if self.trainable:
            weight, epsilon = self._arguments
            unit = functional.rms_norm(inputs.reshape(-1, len(weight)), weight.shape, eps=epsilon)
            self._sum += (unit * gradient.reshape(unit.shape)).sum(0)
        self._steps.norm_back(inputs, *self._arguments, gradient, out)

    def take_gradients(self) -> list[Tensor]:
        total, self._sum = self._sum, 0
        return [total] * len(self.trainable)

    def forget_gradients(self) -> None:
        self._sum = 0


class FusedLayer:
    """kv is [all nodes, 2 * kv heads * head width]. The residual stream is `entering`, and after attention `midway`."""

    def __init__(self, layer: Any, kernels: Kernels) -> None:
        attention, mlp, products = layer.self_attn, layer.mlp, kernels.products
        self._layer, self._steps = Layer.of(attention, attention.scaling), kernels.elementwise
        self._qkv = Linears(attention.q_proj, attention.k_proj, attention.v_proj, products=products)
        self._out = Linears(attention.o_proj, products=products)
        self._gate_up = Linears(mlp.gate_proj, mlp.up_proj, products=products)
        self._down = Linears(mlp.down_proj, products=products)
        self._first_norm = _Norm(layer.input_layernorm, kernels)
        self._second_norm = _Norm(layer.post_attention_layernorm, kernels)
        self._head_norms = [
            _Norm(getattr(attention, n), kernels) for n in ("q_norm", "k_norm") if hasattr(attention, n)
        ]
        self.linears = self._qkv, self._out, self._gate_up, self._down
        self.parts: list[Linears | _Norm] = [*self.linears, self._first_norm, self._second_norm, *self._head_norms]
        stream, query, key = self._out.width, attention.q_proj.out_features, attention.k_proj.out_features
        widths = {"entering": stream, "attended": query, "log_sums": query // attention.head_dim}
        widths |= {"low_down": self._down.rank, "midway": stream, "gate_up": self._gate_up.width}
        widths |= {"low_qkv": self._qkv.rank, "low_out": self._out.rank, "low_gate_up": self._gate_up.rank}
        widths |= {"raw_query": query * bool(self._head_norms), "raw_key": key * bool(self._head_norms)}
        widths |= {"qkv": self._qkv.width, "normed": stream, "inner": self._gate_up.width // 2}
        self.layout = Layout(widths, query)

    def forward(self, tile: Tile, stream: Tensor, at: Activations, kv: Tensor) -> None:
        """Move the `stream` through the layer. Fill `at`, and the tile's rows of `kv`, which has its ancestors'."""
        at.entering.copy_(stream)
        self._before_attention(at, tile.cos, tile.sin)
        self._steps.scatter(at.kv, tile.nodes, kv)
        tile.attention.forward(self._layer, kv, at.query, at.attended, at.log_sums)
        self._after_attention(at)
        self._steps.gate(at.gate_up, at.inner)
        self._down.forward(at.inner, stream, at.low_down, at.midway)

    def recompute(self, at: Activations, cos: Tensor, sin: Tensor) -> None:
        """The optional activations, from the needed ones."""
        self._before_attention(at, cos, sin)
        self._after_attention(at)

    def _before_attention(self, at: Activations, cos: Tensor, sin: Tensor) -> None:
        self._qkv.forward(self._first_norm.forward(at.entering, at.normed), at.qkv, at.low_qkv)
        if self._head_norms:
            self._head_norms[0].forward(at.raw_query.copy_(at.query), at.query)
            self._head_norms[1].forward(at.raw_key.copy_(at.key), at.key)
        self._steps.rotate(at.turning, cos, sin, 1.0)

    def _after_attention(self, at: Activations) -> None:
        self._out.forward(at.attended, at.midway, at.low_out, at.entering)
        self._gate_up.forward(self._second_norm.forward(at.midway, at.normed), at.gate_up, at.low_gate_up)

    def backward(
        self, tile: Tile, stream: Tensor, at: Activations, of: Activations, kv: Tensor, of_kv: Tensor, to_inputs: bool
    ) -> None:
        """Move the `stream`'s gradient from the layer's output to its input.

        `at` is used up, and `of` is for its gradients. The tile's descendants must have added to `of_kv`.
        """
        spare = of.entering
        self._down.pass_back(stream, of.low_down, of.inner)
        self._steps.gate_back(at.gate_up, of.inner)
        of_gate_up, inner = at.gate_up, of.inner
        self._down.add_gradients(inner, at.low_down, stream, of.low_down)
        self._gate_up.pass_back(of_gate_up, of.low_gate_up, of.normed)
        self._gate_up.add_gradients(
            self._second_norm.forward(at.midway, spare), at.low_gate_up, of_gate_up, of.low_gate_up
        )
        self._second_norm.backward(at.midway, of.normed, stream)

        self._out.pass_back(stream, of.low_out, of.query)
        self._out.add_gradients(at.attended, at.low_out, stream, of.low_out)
        tile.attention.backward(self._layer, kv, at.query, at.attended, at.log_sums, of.query, of_kv)
        of.kv.copy_(of_kv.narrow(0, int(tile.nodes[0]), len(tile.nodes)))
        self._steps.rotate(of.turning, tile.cos, tile.sin, -1.0)
        if self._head_norms:
            self._head_norms[0].backward(at.raw_query, of.query, of.query)
            self._head_norms[1].backward(at.raw_key, of.key, of.key)
        self._qkv.pass_back(of.qkv, of.low_qkv, of.normed if to_inputs else None)
        self._qkv.add_gradients(self._first_norm.forward(at.entering, spare), at.low_qkv, of.qkv, of.low_qkv)
        if to_inputs:
            self._first_norm.backward(at.entering, of.normed, stream)
