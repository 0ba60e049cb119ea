"""Linear layers for sampling: LoRA folded into a copy of the weights, which are joined and packed.

Only fp32 is folded. In 16 bits the sum would round away most of a small update.
"""

from collections.abc import Callable
from ctypes import CDLL
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from drillyard.engine.kernels.native import NativeLinear


class PackedLinears(nn.Module):
    """Layers that read the same input, as they are now. With no `library` of kernels they are not packed."""

    @torch.no_grad()
    def __init__(self, *layers: Any, library: CDLL | None) -> None:
        super().__init__()
        weight = layers[0].weight.detach()
        if len(layers) > 1 or isinstance(layers[0], LoraLinear):
            weight = torch.cat([layer.weight for layer in layers])
        for layer, rows in zip(layers, weight.split([layer.out_features for layer in layers]), strict=True):
            if isinstance(layer, LoraLinear):
                factors = layer.lora_B["default"].weight, layer.lora_A["default"].weight
                rows.addmm_(*factors, alpha=layer.scaling["default"])
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self._product = _product(weight, bias, library)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._product(inputs)


def _product(weight: Tensor, bias: Tensor | None, library: CDLL | None) -> Callable[[Tensor], Tensor]:
    if library:
        native = NativeLinear(weight, library)
        return native if bias is None else lambda inputs: native(inputs).add_(bias)
    return lambda inputs: nn.functional.linear(inputs, weight, bias)
