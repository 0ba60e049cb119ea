"""Linear layers that read the same input, with any LoRA on them, forward and backward as one."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from drillyard.engine.kernels.products import Products, Weights
from drillyard.engine.model.packed_layers import stored

_FACTORS = ("lora_A", "lora_B")


class Linears:
    """Their outputs lie side by side. So do the adapters' narrow results, in `low` [nodes, rank]."""

    def __init__(self, *layers: Any, products: Products) -> None:
        self._products = products
        self._bases = [layer.get_base_layer() if isinstance(layer, LoraLayer) else layer for layer in layers]
        self._adapted = [isinstance(layer, LoraLayer) for layer in layers]
        self._widths = [layer.out_features for layer in layers]
        self._biases = [base.bias for base in self._bases if base.bias is not None]
        self._all_train = self._bases[0].weight.requires_grad
        columns = (slice(*ends) for ends in pairwise([0, *accumulate(self._widths)]))
        adapted = [(layer, own) for layer, own in zip(layers, columns, strict=True) if isinstance(layer, LoraLayer)]
        self._downs, self._ups = ([getattr(a, name)["default"].weight for a, _ in adapted] for name in _FACTORS)
        self._scales, self._columns = [a.scaling["default"] for a, _ in adapted], [own for _, own in adapted]
        self._ranks = [slice(*ends) for ends in pairwise([0, *accumulate(map(len, self._downs))])]
        self.width, self.rank = sum(self._widths), sum(map(len, self._downs))
        own = [*(base.weight for base in self._bases), *self._biases]
        self.trainable: list[nn.Parameter] = own if self._all_train else [*self._downs, *self._ups]
        self._sums: list[Tensor] = []
        self.weights = products.weights(*(stored(base.weight) for base in self._bases))

    def refresh(self) -> None:
        """Take up the trainable weights as they are now."""
        self._bias = torch.cat(self._biases) if self._biases else None
        if self.rank:
            downs = torch.cat([down * scale for down, scale in zip(self._downs, self._scales, strict=True)])
            ups = (up.detach() for up in self._ups)
            widths = zip(self._adapted, self._widths, strict=True)
            self.weights.adapt(downs, [next(ups) if adapted else downs.new_empty(n, 0) for adapted, n in widths])
            self._down_back, *self._ups_back = (self._copy(matrix.T) for matrix in (downs, *self._ups))

    def forward(self, inputs: Tensor, out: Tensor, low: Tensor, base: Tensor | None = None) -> Tensor:
        """Fill `low`, and `out` with the outputs plus `base`."""
        self.weights.multiply(inputs, out, base, low)
        return out if self._bias is None else out.add_(self._bias)

    def pass_back(self, of_out: Tensor, of_low: Tensor, of_inputs: Tensor | None) -> None:
        """Fill the gradients of `low` and of the inputs."""
        if self.rank:
            for up, columns, ranks in zip(self._ups_back, self._columns, self._ranks, strict=True):
                up.multiply(of_out[:, columns], of_low[:, ranks])
        if of_inputs is not None:
            of_inputs = self._down_back.multiply(of_low, of_inputs) if self.rank else of_inputs.zero_()
            self.weights.add_back(of_out, of_inputs)

    def add_gradients(self, inputs: Tensor, low: Tensor, of_out: Tensor, of_low: Tensor) -> None:
        add_product, depth = self._products.add_product, inputs.shape[1]
        if self._all_train:
            self._sums = self._sums or [inputs.new_zeros(self.width, depth), inputs.new_zeros(self.width)]
            add_product(self._sums[0], of_out.T, inputs)
            if self._biases:
                self._sums[1] += of_out.sum(0)
        elif self.rank:
            self._sums = self._sums or [low.new_zeros(self.rank, depth), *(low.new_zeros(u.T.shape) for u in self._ups)]
            add_product(self._sums[0], of_low.T, inputs)
            for total, columns, ranks in zip(self._sums[1:], self._columns, self._ranks, strict=True):
                add_product(total, low[:, ranks].T, of_out[:, columns])

    def take_gradients(self) -> list[Tensor]:
        """Those of `trainable`, summed over the calls of `add_gradients` since they were last taken."""
        sums, self._sums = self._sums, []
        if self._all_train:
            return [part for total in sums[: 1 + bool(self._biases)] for part in total.split(self._widths)]
        of_downs = [sums[0][ranks] * scale for ranks, scale in zip(self._ranks, self._scales, strict=True)]
        return [*of_downs, *(total.T for total in sums[1:])]

    def forget_gradients(self) -> None:
        self._sums = []

    def _copy(self, matrix: Tensor) -> Weights:
        return self._products.weights(self._products.pack(matrix.clone(memory_format=torch.contiguous_format)))
