"""One layer of the Llama family, forward and backward, on a tile of nodes."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from drillyard.engine.kernels.attention_shapes import Layer
from drillyard.engine.kernels.buffers import CACHE_LINE
from drillyard.engine.kernels.cpu import Kernels
from drillyard.engine.model.fused.linears import Linears
from drillyard.engine.tree import Span, new_nodes, new_positions

_LINEARS = ("qkv", "out", "gate_up", "down")


class Tile:
    """The new `nodes` of some spans, with what every layer needs to know of them."""

    def __init__(self, spans: Sequence[Span], rotary: Any, kernels: Kernels) -> None:
        self.nodes = torch.from_numpy(new_nodes(spans).astype(np.int64))
        self.attention = kernels.attention(spans)
        turns = rotary(torch.empty(0), torch.from_numpy(new_positions(spans))[None])
        self.cos, self.sin = (part[0].chunk(2, 1)[0] for part in turns)  # transformers gives each half twice.


class Layout:
    """Where each activation lies in a node's row. The backward pass needs the first `kept` columns."""

    def __init__(self, widths: Mapping[str, int], query: int) -> None:
        starts = [0, *accumulate(width + -width % CACHE_LINE for width in widths.values())]
        self.width = starts[-1] | CACHE_LINE  # Rows that are a power of two apart would collide in the cache.
        self.columns = {name: (start, widths[name]) for name, start in zip(widths, starts, strict=False)}
        start, kv = self.columns["qkv"][0], widths["qkv"] - query
        self.kept = start + query
        self.columns |= {"query": (start, query), "key": (self.kept, kv // 2), "kv": (self.kept, kv)}
        self.columns |= {"turning": (start, query + kv // 2), "kept": (0, self.kept)}


class Activations:
    """A tile's activations in one layer, or their gradients, as named views of `rows`."""

    def __init__(self, layout: Layout, rows: Tensor) -> None:
        self._layout, self._rows = layout, rows

    def __getattr__(self, name: str) -> Tensor:
        setattr(self, name, view := self._rows.narrow(1, *self._layout.columns[name]))
        return view


class _Norm:
    def __init__(self, module: Any, kernels: Kernels) -> None:
        self._arguments, self._steps = (module.weight.detach(), float(module.variance_epsilon)), kernels.elementwise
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
    """kv is [all nodes, 2 * kv heads * head width]. The residual stream is `entering`, `midway`, then `leaving`."""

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
        widths = {"entering": stream, "midway": stream, "gate_up": self._gate_up.width, "attended": query}
        widths |= {f"low_{name}": part.rank for name, part in zip(_LINEARS, self.linears, strict=True)}
        widths |= {"raw_query": query * bool(self._head_norms), "raw_key": key * bool(self._head_norms)}
        widths |= {"log_sums": query // attention.head_dim, "qkv": self._qkv.width}
        self.layout = Layout(widths | {"normed": stream, "inner": self._gate_up.width // 2, "leaving": stream}, query)

    def forward(self, tile: Tile, at: Activations, kv: Tensor) -> None:
        """Fill `at` from `entering`, and the tile's rows of `kv`. Those of its ancestors must have been."""
        self._qkv.forward(self._first_norm.forward(at.entering, at.normed), at.qkv, at.low_qkv)
        if self._head_norms:
            self._head_norms[0].forward(at.raw_query.copy_(at.query), at.query)
            self._head_norms[1].forward(at.raw_key.copy_(at.key), at.key)
        self._steps.rotate(at.turning, tile.cos, tile.sin, 1.0)
        self._steps.scatter(at.kv, tile.nodes, kv)
        tile.attention.forward(self._layer, kv, at.query, at.attended, at.log_sums)
        self._out.forward(at.attended, at.midway, at.low_out, at.entering)
        self._gate_up.forward(self._second_norm.forward(at.midway, at.normed), at.gate_up, at.low_gate_up)
        self._steps.gate(at.gate_up, at.inner)
        self._down.forward(at.inner, at.leaving, at.low_down, at.midway)

    def backward(
        self, tile: Tile, at: Activations, of: Activations, kv: Tensor, of_kv: Tensor, *, to_inputs: bool
    ) -> None:
        """`of.entering` is the stream's gradient, which moves from the layer's output to its input.

        `at` is what was kept, and is used up. The tile's descendants must have added to `of_kv`.
        """
        stream, spare = of.entering, of.leaving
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
