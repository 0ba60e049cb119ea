"""The cheap steps between matrix products, with their gradients. They are computed again rather than stored."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from drillyard.model.fused.pages import empty


class Elementwise(Protocol):
    def forward(self, inputs: Tensor) -> Tensor:
        """[nodes, width] -> [nodes, some width]."""

    def backward(self, inputs: Tensor, gradient: Tensor) -> Tensor:
        """The gradient of `inputs`, from that of the result, which may be overwritten."""


class Same:
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs

    def backward(self, inputs: Tensor, gradient: Tensor) -> Tensor:
        return gradient


@dataclass(frozen=True)
class Norm:
    """RMS norm. Its weight gets no gradient."""

    weight: Tensor
    epsilon: float

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs * self._scale(inputs)).mul_(self.weight)

    def backward(self, inputs: Tensor, gradient: Tensor) -> Tensor:
        scale = self._scale(inputs)
        along = torch.linalg.vecdot(gradient.mul_(self.weight), inputs)[:, None] * scale.square() / inputs.shape[1]
        return gradient.addcmul_(inputs, along, value=-1).mul_(scale)

    def _scale(self, inputs: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(inputs, dim=1, keepdim=True)
        return length.square_().div_(inputs.shape[1]).add_(self.epsilon).rsqrt_()


class SwiGlu:
    """Its input is the gate and the value, side by side."""

    def forward(self, inputs: Tensor) -> Tensor:
        gate, up = inputs.chunk(2, 1)
        return functional.silu(gate).mul_(up)

    def backward(self, inputs: Tensor, gradient: Tensor) -> Tensor:
        gate, up = inputs.chunk(2, 1)
        result = empty(*inputs.shape)
        of_gate, of_up = result.chunk(2, 1)
        torch.ops.aten.silu.out(gate, out=of_up).mul_(gradient)
        torch.ops.aten.silu_backward.grad_input(gradient.mul_(up), gate, grad_input=of_gate)
        return result
