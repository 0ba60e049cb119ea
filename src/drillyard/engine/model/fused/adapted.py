"""Frozen linear layers with LoRA, forward and backward, on tensors that the caller provides."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from drillyard.engine.kernels.native import AddProduct


class AdaptedLinears:
    """Each of `layers` is peft's LoRA layer around an `nn.Linear`, and all read the same input."""

    def __init__(self, *layers: Any, add_product: AddProduct) -> None:
        self._add_product = add_product
        self.widths: list[int] = [layer.out_features for layer in layers]
        downs, self._ups = (
            [getattr(layer, name)["default"].weight for layer in layers] for name in ("lora_A", "lora_B")
        )
        self.factors: list[Tensor] = [*downs, *self._ups]
        self._frozen = [(layer.weight, layer.bias) for layer in layers]
        self._scales = [layer.scaling["default"] for layer in layers]
        self._downs = torch.cat([down.detach() * scale for down, scale in zip(downs, self._scales, strict=True)])
        self._sums: list[Tensor] = []

    def forward(self, inputs: Tensor, outputs: Sequence[Tensor]) -> Tensor:
        """Add to each layer's output [nodes, its width]. Return `low` [nodes, layers * rank], for `backward`."""
        low = inputs @ self._downs.T
        for (weight, bias), up, narrow, output in zip(
            self._frozen, self._ups, low.chunk(len(outputs), 1), outputs, strict=True
        ):
            self._add_product(output.addmm_(narrow, up.T), inputs, weight.T)
            if bias is not None:
                output += bias
        return low

    def backward(self, inputs: Tensor, low: Tensor, of_outputs: Sequence[Tensor], of_inputs: Tensor | None) -> None:
        """Add to the factors' gradients, and fill `of_inputs`, which may be `inputs` itself."""
        self._sums = self._sums or [torch.zeros_like(self._downs), *(up.new_zeros(up.T.shape) for up in self._ups)]
        of_low = torch.cat([part @ up for part, up in zip(of_outputs, self._ups, strict=True)], 1)
        self._sums[0].addmm_(of_low.T, inputs)
        for total, narrow, part in zip(self._sums[1:], low.chunk(len(of_outputs), 1), of_outputs, strict=True):
            total.addmm_(narrow.T, part)
        if of_inputs is not None:
            torch.mm(of_low, self._downs, out=of_inputs)
            for (weight, _), part in zip(self._frozen, of_outputs, strict=True):
                self._add_product(of_inputs, part, weight)

    def take_gradients(self) -> list[Tensor]:
        """Those of `factors`, summed over the calls of `backward` since they were last taken."""
        (of_downs, *of_ups), self._sums = self._sums, []
        scaled = [part * scale for part, scale in zip(of_downs.chunk(len(of_ups)), self._scales, strict=True)]
        return [*scaled, *(part.T for part in of_ups)]
