"""The decoder of the Llama family for sampling, on a folded and packed copy of its weights."""

from collections.abc import Sequence
from ctypes import CDLL
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from drillyard.engine.kernels.native import NativeBlocks
from drillyard.engine.model.attention import Layer, Store, TreePass, blocks_on
from drillyard.engine.model.fused.elementwise import Norm, rotate
from drillyard.engine.model.fused.packed import PackedLinears
from drillyard.engine.model.tree import Span

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True, kw_only=True)
class _Block:
    layer: Layer
    first_norm: Norm
    qkv: PackedLinears
    query_norm: nn.Module | None
    key_norm: nn.Module | None
    out: PackedLinears
    second_norm: Norm
    gate_up: PackedLinears
    down: PackedLinears


def is_llama_like(config: Any) -> bool:
    return config.model_type in _FAMILIES and config.hidden_act == "silu"


class FusedDecoder:
    def __init__(self, decoder: Any, library: CDLL | None) -> None:
        self._decoder = decoder
        self._heads, self._kv_heads = decoder.config.num_attention_heads, decoder.config.num_key_value_heads
        self._blocks = [_block(layer, library) for layer in decoder.layers]

    def __call__(self, tokens: Tensor, positions: Tensor, tree_pass: TreePass) -> Tensor:
        """tokens and positions [nodes] -> final hidden states [nodes, width]."""
        hidden = self._decoder.embed_tokens(tokens)
        cos, sin = (part[0, :, None] for part in self._decoder.rotary_emb(hidden, positions[None]))
        heads, kv_heads = self._heads, self._kv_heads
        for block in self._blocks:
            projected = block.qkv(block.first_norm(hidden).result()).unflatten(1, (-1, cos.shape[-1]))
            turning, value = projected.split([heads + kv_heads, kv_heads], 1)
            if block.query_norm and block.key_norm:
                query, key = turning.split([heads, kv_heads], 1)
                turning = torch.cat([block.query_norm(query), block.key_norm(key)], 1)
            query, key = rotate(turning, cos, sin, torch.empty_like(turning)).split([heads, kv_heads], 1)
            attended = tree_pass.attend(block.layer, query, torch.cat([key, value], 1)).flatten(1)
            hidden = block.out(attended).add_(hidden)
            gate, up = block.gate_up(block.second_norm(hidden).result()).chunk(2, 1)
            hidden = block.down(functional.silu(gate).mul_(up)).add_(hidden)
        return self._decoder.norm(hidden)


class NativePass:
    """`BlockPass` without gradients, in one call of the `library` for each layer."""

    def __init__(self, spans: Sequence[Span], first: int, store: Store | None, library: CDLL) -> None:
        self._blocks = blocks_on(torch.device("cpu"), spans)
        self._first, self._store, self._library = first, store, library
        self._ready: dict[tuple[int | None, float], NativeBlocks] = {}

    def attend(self, layer: Layer, query: Tensor, kv: Tensor) -> Tensor:
        if self._store is not None:
            kv = self._store.write(layer.index, self._first, kv)
        if (kind := (layer.window, layer.scale)) not in self._ready:
            kv_heads = kv.shape[1] // 2
            self._ready[kind] = NativeBlocks(self._blocks, layer, kv_heads, query.shape[1] // kv_heads, self._library)
        out = query.new_empty(query.shape)
        self._ready[kind].forward(query.contiguous(), kv, out)
        return out


def _block(layer: Any, library: CDLL | None) -> _Block:
    attention, mlp = layer.self_attn, layer.mlp
    return _Block(
        layer=Layer.of(attention, attention.scaling),
        first_norm=Norm.of(layer.input_layernorm),
        qkv=PackedLinears(attention.q_proj, attention.k_proj, attention.v_proj, library=library),
        query_norm=getattr(attention, "q_norm", None),
        key_norm=getattr(attention, "k_norm", None),
        out=PackedLinears(attention.o_proj, library=library),
        second_norm=Norm.of(layer.post_attention_layernorm),
        gate_up=PackedLinears(mlp.gate_proj, mlp.up_proj, library=library),
        down=PackedLinears(mlp.down_proj, library=library),
    )
