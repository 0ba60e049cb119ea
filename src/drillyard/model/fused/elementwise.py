"""The cheap steps between matrix products, with their gradients. They are computed again rather than stored."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Norm:
    """RMS norm over the last dimension. Its weight gets no gradient."""

    weight: Tensor
    epsilon: float

    @classmethod
    def of(cls, module: Any) -> "Norm":
        return cls(module.weight, module.variance_epsilon)

    def forward(self, inputs: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.mul(inputs, self._scale(inputs), out=out).mul_(self.weight)

    def backward(self, inputs: Tensor, gradient: Tensor, spare: Tensor) -> Tensor:
        """Turn the result's `gradient` into that of `inputs`, in place. `spare` has their shape, and is overwritten."""
        scale = self._scale(inputs)
        along = torch.mul(gradient.mul_(self.weight), inputs, out=spare).mean(-1, keepdim=True) * scale.square()
        return gradient.addcmul_(inputs, along, value=-1).mul_(scale)

    def _scale(self, inputs: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        return length.square_().div_(inputs.shape[-1]).add_(self.epsilon).rsqrt_()


def rotate(inputs: Tensor, cos: Tensor, sin: Tensor, out: Tensor, *, back: bool = False) -> Tensor:
    """The rotary embedding of inputs [..., width], or with `back` its inverse, which is also its gradient.

    `cos` and `sin` are transformers' own, whose two halves are alike. `out` is not `inputs`.
    """
    (first, second), half_sin, sign = inputs.chunk(2, -1), sin.chunk(2, -1)[0], -1 if back else 1
    new_first, new_second = torch.mul(inputs, cos, out=out).chunk(2, -1)
    new_first.addcmul_(second, half_sin, value=-sign)
    new_second.addcmul_(first, half_sin, value=sign)
    return out
