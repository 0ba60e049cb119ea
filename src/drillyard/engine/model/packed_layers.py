"""Stand-ins for a model's own frozen layers, which compute in fp32 from a matrix in any stored form."""

from typing import Any

import torch
from torch import Tensor, nn

from drillyard.engine.kernels.products import Nf4, Products, Stored, Weights, rows_of


def stored(weight: Tensor) -> Stored:
    if (state := getattr(weight, "quant_state", None)) is None:
        return weight.detach()
    from bitsandbytes.functional import dequantize_blockwise

    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    codes, pairs = weight.data.view(torch.uint8).flatten(), torch.cartesian_prod(state.code, state.code)
    return Nf4(codes=codes, pairs=pairs.float(), scales=scales.float(), shape=tuple(state.shape))


class PackedEmbedding(nn.Embedding):
    def __init__(self, layer: nn.Embedding) -> None:
        super().__init__(layer.num_embeddings, layer.embedding_dim, layer.padding_idx, _weight=layer.weight)
        self.weight = layer.weight

    def forward(self, tokens: Tensor) -> Tensor:
        return rows_of(self.weight, tokens)


class PackedLinear(nn.Linear):
    def __init__(self, layer: nn.Linear, products: Products) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        self.weight, self.bias, self._products = layer.weight, layer.bias, products

    def forward(self, inputs: Tensor) -> Tensor:
        flat = _Product.apply(inputs.reshape(-1, self.in_features), self._products.weights(stored(self.weight)))
        out = flat.view(*inputs.shape[:-1], self.out_features)
        return out if self.bias is None else out + self.bias


class _Product(torch.autograd.Function):
    """Torch's own would keep an fp32 copy of the matrix until the backward pass."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weights: Weights) -> Tensor:
        context.weights, context.shape = weights, inputs.shape
        return weights.multiply(inputs.contiguous(), inputs.new_empty(len(inputs), weights.outputs))

    @staticmethod
    def backward(context: Any, of_out: Tensor) -> tuple[Tensor, None]:
        context.weights.add_back(of_out, of_inputs := of_out.new_zeros(context.shape))
        return of_inputs, None
