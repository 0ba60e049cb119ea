"""One decoder layer of the Llama family under LoRA, forward and backward, on one tile of nodes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from drillyard.model.attention import Layer
from drillyard.model.fused.adapted import AdaptedLinears
from drillyard.model.fused.blocks import TileAttention
from drillyard.model.fused.elementwise import Norm, rotate
from drillyard.model.fused.pages import Arena


@dataclass(frozen=True, kw_only=True)
class Tile:
    """Consecutive `nodes` of the tree. `cos` and `sin` are [nodes, 1, head width]."""

    nodes: slice
    cos: Tensor
    sin: Tensor
    attention: TileAttention


@dataclass(frozen=True, kw_only=True)
class _Mixed:
    """What attention's first half leaves for its backward pass. `raw` is the query and key before their norms."""

    hidden: Tensor
    low: Tensor
    raw: list[Tensor]
    attention: tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True, kw_only=True)
class _Fed:
    """What the rest of the layer leaves. `lows` are those of the output, gate and up, and down projections."""

    attended: Tensor
    middle: Tensor
    gate: Tensor
    up: Tensor
    lows: tuple[Tensor, Tensor, Tensor]


class Mixer:
    """From a layer's input to what its heads attended to: the half in which nodes see each other."""

    def __init__(self, layer: Any) -> None:
        attention = layer.self_attn
        self.layer = Layer.of(attention, attention.scaling)
        self.linears = AdaptedLinears(attention.q_proj, attention.k_proj, attention.v_proj)
        self._norm = Norm.of(layer.input_layernorm)
        self._head_norms = [Norm.of(getattr(attention, n)) for n in ("q_norm", "k_norm") if hasattr(attention, n)]

    def forward(self, tile: Tile, hidden: Tensor, pairs: Tensor, scratch: Arena, keep: Arena) -> tuple[Tensor, _Mixed]:
        """hidden [nodes, width] -> [nodes, heads * head width]. The tile's rows of `pairs` are filled."""
        key, value = pairs[tile.nodes].chunk(2, 1)
        arena, width = keep if self._head_norms else scratch, key.shape[2]
        turning = raw = [arena.zeros(len(hidden), total // width, width) for total in self.linears.widths[:2]]
        outputs = [part.flatten(1) for part in (*raw, value.zero_())]
        low = self.linears.forward(self._norm.forward(hidden, scratch.like(hidden)), outputs)
        if self._head_norms:
            turning = [norm.forward(part, scratch.like(part)) for norm, part in zip(self._head_norms, raw, strict=True)]
        query = rotate(turning[0], tile.cos, tile.sin, keep.like(raw[0]))
        rotate(turning[1], tile.cos, tile.sin, key)
        attention = query, keep.like(query), keep.empty(*query.shape[:2], 1)
        tile.attention.forward(self.layer, pairs, *attention)
        return attention[1].flatten(1), _Mixed(hidden=hidden, low=low, raw=raw, attention=attention)

    def backward(
        self, tile: Tile, saved: _Mixed, pairs: Tensor, of_pairs: Tensor, of_attended: Tensor, scratch: Arena
    ) -> Tensor | None:
        """The gradient of `hidden`, or None in the first layer. Later tiles must have added theirs to `of_pairs`."""
        of_query, (of_key, of_value) = of_attended.view_as(saved.attention[0]), of_pairs[tile.nodes].chunk(2, 1)
        tile.attention.backward(self.layer, pairs, saved.attention, of_query, of_pairs)
        of_raw = [rotate(part, tile.cos, tile.sin, scratch.like(part), back=True) for part in (of_query, of_key)]
        for norm, part, gradient in zip(self._head_norms, saved.raw, of_raw, strict=False):
            norm.backward(part, gradient, scratch.like(part))
        ready = self._norm.forward(saved.hidden, scratch.like(saved.hidden))
        of_outputs = [part.flatten(1) for part in (*of_raw, of_value)]
        self.linears.backward(ready, saved.low, of_outputs, ready if self.layer.index else None)
        return self._norm.backward(saved.hidden, ready, scratch.like(ready)) if self.layer.index else None


class Feeder:
    """The output projection and the MLP, with both residual sums: the half in which each node is alone."""

    def __init__(self, layer: Any) -> None:
        self._out = AdaptedLinears(layer.self_attn.o_proj)
        self._gate_up = AdaptedLinears(layer.mlp.gate_proj, layer.mlp.up_proj)
        self._down = AdaptedLinears(layer.mlp.down_proj)
        self.linears = self._out, self._gate_up, self._down
        self._norm = Norm.of(layer.post_attention_layernorm)

    def forward(self, hidden: Tensor, attended: Tensor, out: Tensor, scratch: Arena, keep: Arena) -> _Fed:
        """Fill `out` [nodes, width], which may be `hidden` itself, with the layer's output."""
        middle = keep.like(hidden).copy_(hidden)
        first = self._out.forward(attended, [middle])
        gate, up = (keep.zeros(len(hidden), width) for width in self._gate_up.widths)
        second = self._gate_up.forward(self._norm.forward(middle, scratch.like(hidden)), [gate, up])
        third = self._down.forward(torch.ops.aten.silu.out(gate, out=scratch.like(gate)).mul_(up), [out.copy_(middle)])
        return _Fed(attended=attended, middle=middle, gate=gate, up=up, lows=(first, second, third))

    def backward(self, saved: _Fed, gradient: Tensor, scratch: Arena) -> Tensor:
        """Turn the output's `gradient` into that of `hidden`, in place, and return that of `attended`."""
        gate, up, (first, second, third) = saved.gate, saved.up, saved.lows
        opened = torch.ops.aten.silu.out(gate, out=scratch.like(gate))
        inner = torch.mul(opened, up, out=scratch.like(gate))
        self._down.backward(inner, third, [gradient], inner)
        of_up = opened.mul_(inner)
        of_gate = torch.ops.aten.silu_backward.grad_input(inner.mul_(up), gate, grad_input=inner)
        ready = self._norm.forward(saved.middle, scratch.like(gradient))
        self._gate_up.backward(ready, second, [of_gate, of_up], ready)
        gradient += self._norm.backward(saved.middle, ready, scratch.like(ready))
        of_attended = scratch.like(saved.attended)
        self._out.backward(saved.attended, first, [gradient], of_attended)
        return of_attended
