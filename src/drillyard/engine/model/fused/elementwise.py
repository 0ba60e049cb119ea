"""The cheap steps between matrix products, with their gradients."""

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

    def __call__(self, inputs: Tensor, unit: Tensor | None = None) -> "Normed":
        """`unit` has the inputs' shape, and holds what is kept of them. It may be `inputs` itself."""
        length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        scale = length.square_().div_(inputs.shape[-1]).add_(self.epsilon).rsqrt_()
        return Normed(unit=torch.mul(inputs, scale, out=unit), scale=scale, weight=self.weight)


@dataclass(frozen=True, kw_only=True)
class Normed:
    """A norm's inputs, as the `scale` of each row and the `unit` rows that it gave."""

    unit: Tensor
    scale: Tensor
    weight: Tensor

    def result(self, out: Tensor | None = None) -> Tensor:
        return torch.mul(self.unit, self.weight, out=out)

    def backward(self, gradient: Tensor, spare: Tensor) -> Tensor:
        """Turn the result's `gradient` into that of the inputs, in place. `spare` has their shape, and is lost."""
        along = torch.mul(gradient.mul_(self.weight), self.unit, out=spare).sum(-1, keepdim=True)
        return gradient.addcmul_(self.unit, along, value=-1 / spare.shape[-1]).mul_(self.scale)


def rotate(inputs: Tensor, cos: Tensor, sin: Tensor, out: Tensor, *, back: bool = False) -> Tensor:
    """The rotary embedding of inputs [..., width], or with `back` its transpose, which gives its gradient.

    `cos` and `sin` are transformers' own, whose two halves are alike. `out` is not `inputs`.
    """
    (first, second), half_sin, sign = inputs.chunk(2, -1), sin.chunk(2, -1)[0], -1 if back else 1
    new_first, new_second = torch.mul(inputs, cos, out=out).chunk(2, -1)
    new_first.addcmul_(second, half_sin, value=-sign)
    new_second.addcmul_(first, half_sin, value=sign)
    return out
