"""The two halves of a Llama-family layer under LoRA, forward and backward, on one tile of nodes.

Each half adds to the tile's residual stream in place going forward, and to that stream's gradient going back.
`keep` holds what the backward pass needs, and `scratch` what is needed only until the half returns.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from drillyard.engine.kernels.buffers import Arena
from drillyard.engine.kernels.native import AddProduct
from drillyard.engine.model.attention import Layer
from drillyard.engine.model.fused.adapted import AdaptedLinears
from drillyard.engine.model.fused.blocks import TileAttention
from drillyard.engine.model.fused.elementwise import Norm, Normed, rotate


@dataclass(frozen=True, kw_only=True)
class Tile:
    """Consecutive `nodes` of the tree. `cos` and `sin` are [nodes, 1, head width]."""

    nodes: slice
    cos: Tensor
    sin: Tensor
    attention: TileAttention


@dataclass(frozen=True, kw_only=True)
class _Attended:
    """`attention` is the query, what it attended to, and the softmax's log-sums."""

    normed: Normed
    normed_heads: list[Normed]
    attention: tuple[Tensor, Tensor, Tensor]
    lows: tuple[Tensor, Tensor]


@dataclass(frozen=True, kw_only=True)
class _Gated:
    normed: Normed
    gate: Tensor
    up: Tensor
    lows: tuple[Tensor, Tensor]


class AttentionHalf:
    """A stream is [the tile's nodes, width], and kv are [all nodes, 2 * kv heads, head width]."""

    def __init__(self, layer: Any, add_product: AddProduct) -> None:
        attention = layer.self_attn
        self._layer = Layer.of(attention, attention.scaling)
        self._qkv = AdaptedLinears(attention.q_proj, attention.k_proj, attention.v_proj, add_product=add_product)
        self._out = AdaptedLinears(attention.o_proj, add_product=add_product)
        self.linears = self._qkv, self._out
        self._norm = Norm.of(layer.input_layernorm)
        self._head_norms = [Norm.of(getattr(attention, n)) for n in ("q_norm", "k_norm") if hasattr(attention, n)]

    def forward(self, tile: Tile, stream: Tensor, kv: Tensor, scratch: Arena, keep: Arena) -> _Attended:
        """The tile's rows of `kv` are filled. Those of earlier tiles must have been."""
        (key, value), normed = kv[tile.nodes].chunk(2, 1), self._norm(stream, keep.like(stream))
        turning = [scratch.zeros(len(key), total // key.shape[2], key.shape[2]) for total in self._qkv.widths[:2]]
        outputs = [part.flatten(1) for part in (*turning, value.zero_())]
        first = self._qkv.forward(normed.result(scratch.like(stream)), outputs)
        normed_heads = [norm(part, keep.like(part)) for norm, part in zip(self._head_norms, turning, strict=False)]
        for head, part in zip(normed_heads, turning, strict=False):
            head.result(part)
        query = rotate(turning[0], tile.cos, tile.sin, keep.like(turning[0]))
        rotate(turning[1], tile.cos, tile.sin, key)
        attention = query, keep.zeros(*query.shape), keep.empty(*query.shape[:2], 1)
        tile.attention.forward(self._layer, kv, *attention)
        second = self._out.forward(attention[1].flatten(1), [stream])
        return _Attended(normed=normed, normed_heads=normed_heads, attention=attention, lows=(first, second))

    def backward(
        self, tile: Tile, saved: _Attended, gradient: Tensor, kv: Tensor, of_kv: Tensor, scratch: Arena
    ) -> None:
        """Later tiles must have added theirs to `of_kv`. No gradient is taken below the first layer."""
        attended, (of_key, of_value) = saved.attention[1], of_kv[tile.nodes].chunk(2, 1)
        of_query = scratch.like(attended)
        self._out.backward(attended.flatten(1), saved.lows[1], [gradient], of_query.flatten(1))
        tile.attention.backward(self._layer, kv, saved.attention, of_query, of_kv)
        of_turning = [rotate(part, tile.cos, tile.sin, scratch.like(part), back=True) for part in (of_query, of_key)]
        for head, part in zip(saved.normed_heads, of_turning, strict=False):
            head.backward(part, scratch.like(part))
        ready, of_outputs = saved.normed.result(scratch.like(gradient)), [p.flatten(1) for p in (*of_turning, of_value)]
        self._qkv.backward(ready, saved.lows[0], of_outputs, ready if self._layer.index else None)
        if self._layer.index:
            gradient += saved.normed.backward(ready, scratch.like(ready))


class MlpHalf:
    def __init__(self, layer: Any, add_product: AddProduct) -> None:
        self._gate_up = AdaptedLinears(layer.mlp.gate_proj, layer.mlp.up_proj, add_product=add_product)
        self._down = AdaptedLinears(layer.mlp.down_proj, add_product=add_product)
        self.linears = self._gate_up, self._down
        self._norm = Norm.of(layer.post_attention_layernorm)

    def forward(self, stream: Tensor, scratch: Arena, keep: Arena) -> _Gated:
        normed = self._norm(stream, keep.like(stream))
        gate, up = (keep.zeros(len(stream), width) for width in self._gate_up.widths)
        first = self._gate_up.forward(normed.result(scratch.like(stream)), [gate, up])
        second = self._down.forward(torch.ops.aten.silu.out(gate, out=scratch.like(gate)).mul_(up), [stream])
        return _Gated(normed=normed, gate=gate, up=up, lows=(first, second))

    def backward(self, saved: _Gated, gradient: Tensor, scratch: Arena) -> None:
        gate, up = saved.gate, saved.up
        opened = torch.ops.aten.silu.out(gate, out=scratch.like(gate))
        inner = torch.mul(opened, up, out=scratch.like(gate))
        self._down.backward(inner, saved.lows[1], [gradient], inner)
        of_up = opened.mul_(inner)
        of_gate = torch.ops.aten.silu_backward.grad_input(inner.mul_(up), gate, grad_input=inner)
        ready = saved.normed.result(scratch.like(gradient))
        self._gate_up.backward(ready, saved.lows[0], [of_gate, of_up], ready)
        gradient += saved.normed.backward(ready, scratch.like(ready))
