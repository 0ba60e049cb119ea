"""The decoder of the Llama family, written once for sampling and training, which bring their own linear layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from drillyard.model.attention import Layer, TreePass
from drillyard.model.fused.elementwise import Elementwise, Norm, Same, SwiGlu

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


class Linears(Protocol):
    def __call__(self, inputs: Tensor) -> Tensor:
        """[nodes, width] -> the outputs of linear layers that read the same input, side by side."""


# (what is done to the input first, the model's own linear layers) -> the two together.
Fuse = Callable[[Elementwise, Sequence[Any]], Linears]


@dataclass(frozen=True, kw_only=True)
class _Block:
    layer: Layer
    qkv: Linears
    query_norm: nn.Module | None
    key_norm: nn.Module | None
    out: Linears
    gate_up: Linears
    down: Linears


def is_llama_like(config: Any) -> bool:
    return config.model_type in _FAMILIES and config.hidden_act == "silu"


class FusedDecoder:
    def __init__(self, decoder: Any, fuse: Fuse) -> None:
        self._decoder = decoder
        self._heads, self._kv_heads = decoder.config.num_attention_heads, decoder.config.num_key_value_heads
        self._blocks = [_block(layer, fuse) for layer in decoder.layers]

    def __call__(self, tokens: Tensor, positions: Tensor, tree_pass: TreePass, wanted: Tensor | None = None) -> Tensor:
        """tokens and positions [nodes] -> final hidden states [nodes, width], or only those of the `wanted` nodes."""
        hidden = self._decoder.embed_tokens(tokens)
        cos, sin = (part[0, :, None] for part in self._decoder.rotary_emb(hidden, positions[None]))
        half = sin.shape[-1] // 2
        sin = torch.cat([-sin[..., :half], sin[..., half:]], -1)
        heads, kv_heads = self._heads, self._kv_heads
        for block in self._blocks:
            turning, value = block.qkv(hidden).unflatten(1, (-1, 2 * half)).split([heads + kv_heads, kv_heads], 1)
            if block.query_norm and block.key_norm:
                query, key = turning.split([heads, kv_heads], 1)
                turning = torch.cat([block.query_norm(query), block.key_norm(key)], 1)
            query, key = (turning * cos).addcmul_(turning.roll(half, -1), sin).split([heads, kv_heads], 1)
            attended = tree_pass.attend(block.layer, query, torch.cat([key, value], 1)).flatten(1)
            if wanted is not None and block is self._blocks[-1]:
                hidden, attended = hidden.index_select(0, wanted), attended.index_select(0, wanted)
            hidden = block.out(attended).add_(hidden)
            hidden = block.down(block.gate_up(hidden)).add_(hidden)
        return self._decoder.norm(hidden)


def _block(layer: Any, fuse: Fuse) -> _Block:
    attention, mlp = layer.self_attn, layer.mlp
    first, second = (
        Norm(n.weight, n.variance_epsilon) for n in (layer.input_layernorm, layer.post_attention_layernorm)
    )
    return _Block(
        layer=Layer.of(attention, attention.scaling),
        qkv=fuse(first, [attention.q_proj, attention.k_proj, attention.v_proj]),
        query_norm=getattr(attention, "q_norm", None),
        key_norm=getattr(attention, "k_norm", None),
        out=fuse(Same(), [attention.o_proj]),
        gate_up=fuse(second, [mlp.gate_proj, mlp.up_proj]),
        down=fuse(SwiGlu(), [mlp.down_proj]),
    )
