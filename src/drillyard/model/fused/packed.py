"""Linear layers for sampling: LoRA folded into a copy of the weights, which are joined and packed for oneDNN.

Only fp32 is folded. In 16 bits the sum would round away most of a small update.
"""

from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

# oneDNN lays a weight out for a typical number of rows; any number then works.
_TYPICAL_ROWS = 32


def can_pack() -> bool:
    """The operators are those that `torch.compile` itself uses on an x86 CPU."""
    operators = all(hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise"))
    return operators and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


class PackedLinears(nn.Module):
    """Layers that read the same input, as they are now. Where oneDNN cannot be used they are only folded and joined."""

    @torch.no_grad()
    def __init__(self, *layers: Any) -> None:
        super().__init__()
        weight = layers[0].weight.detach()
        if len(layers) > 1 or isinstance(layers[0], LoraLinear):
            weight = torch.cat([layer.weight for layer in layers])
        for layer, rows in zip(layers, weight.split([layer.out_features for layer in layers]), strict=True):
            if isinstance(layer, LoraLinear):
                factors = layer.lora_B["default"].weight, layer.lora_A["default"].weight
                rows.addmm_(*factors, alpha=layer.scaling["default"])
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS) if can_pack() else weight
        self._bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])

    def forward(self, inputs: Tensor) -> Tensor:
        if self._weight.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._bias, "none", [], "")
        return nn.functional.linear(inputs, self._weight, self._bias)
