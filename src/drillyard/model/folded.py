"""A copy of the model for sampling on a CPU: LoRA folded into the weights, and the weights packed for oneDNN.

Only fp32 is folded. In 16 bits the sum would round away most of a small update.
"""

import copy
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from drillyard.model.head import Head
from drillyard.model.language_model import LanguageModel

# oneDNN lays a weight out for a typical number of rows; any number then works.
_TYPICAL_ROWS = 32


class PackedLinear(nn.Module):
    """`nn.Linear` for inference, by the operators that `torch.compile` itself uses on a CPU."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        self.offset = bias

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.offset, "none", [], "")


def can_fold(model: LanguageModel) -> bool:
    return (
        model.device.type == "cpu"
        and model.dtype == torch.float32
        and not getattr(model.module, "is_quantized", False)
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


@torch.no_grad()
def fold(model: LanguageModel) -> tuple[nn.Module, Head]:
    """The decoder and head as they are now. Weights outside linear layers are shared with the model, not copied."""
    decoder = model.module.get_decoder()
    stand_ins: dict[int, Any] = {id(tensor): tensor for tensor in (*model.module.parameters(), *model.module.buffers())}
    pending: list[nn.Module] = [decoder, model.head]
    while pending:
        layer = pending.pop()
        if (packed := _pack(layer)) is not None:
            stand_ins[id(layer)] = packed
        elif not isinstance(layer, LoraLinear):
            pending += layer.children()
    return copy.deepcopy((decoder, model.head), stand_ins)


def _pack(layer: Any) -> PackedLinear | None:
    if type(layer) is nn.Linear:
        return PackedLinear(layer.weight.detach(), layer.bias)
    if type(layer) is LoraLinear and type(layer.base_layer) is nn.Linear:
        return PackedLinear(layer.base_layer.weight + layer.get_delta_weight("default"), layer.base_layer.bias)
    return None
