"""Frozen linear layers with LoRA, for training. Only their input is kept for the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from drillyard.model.fused.elementwise import Elementwise
from drillyard.model.fused.pages import empty


class AdaptedLinears:
    """Each of `layers` is peft's LoRA layer around an `nn.Linear`."""

    def __init__(self, before: Elementwise, layers: Sequence[Any]) -> None:
        self.before = before
        self.layers = layers
        self.widths = [layer.out_features for layer in layers]

    def __call__(self, inputs: Tensor) -> Tensor:
        downs = torch.cat([layer.lora_A["default"].weight * layer.scaling["default"] for layer in self.layers])
        return _Product.apply(self, inputs, downs, *(layer.lora_B["default"].weight for layer in self.layers))


class _Product(torch.autograd.Function):
    """`downs` [layers * rank, width] stacks the adapters' scaled first factors; each of `ups` is [outputs, rank]."""

    @staticmethod
    def forward(context: Any, linears: AdaptedLinears, inputs: Tensor, downs: Tensor, *ups: Tensor) -> Tensor:
        ready = linears.before.forward(inputs)
        low = ready @ downs.T
        outputs = empty(len(inputs), sum(linears.widths))
        parts = zip(linears.layers, outputs.split(linears.widths, 1), low.chunk(len(ups), 1), ups, strict=True)
        for layer, output, narrow, up in parts:
            torch.mm(ready, layer.weight.T, out=output).addmm_(narrow, up.T)
            if layer.bias is not None:
                output += layer.bias
        context.linears = linears
        context.save_for_backward(inputs, low, downs, *ups)
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        linears, (inputs, low, downs, *ups) = context.linears, context.saved_tensors
        parts = gradient.split(linears.widths, 1)
        of_low = torch.cat([part @ up for part, up in zip(parts, ups, strict=True)], 1)
        of_ups = [part.T @ narrow for part, narrow in zip(parts, low.chunk(len(ups), 1), strict=True)]
        of_downs = of_low.T @ linears.before.forward(inputs)
        if not context.needs_input_grad[1]:
            return None, None, of_downs, *of_ups
        of_ready = of_low @ downs
        for layer, part in zip(linears.layers, parts, strict=True):
            of_ready.addmm_(part, layer.weight)
        return None, linears.before.backward(inputs, of_ready), of_downs, *of_ups
