"""The steps between matrix products, with their gradients: by torch, and by elementwise.c.

Every tensor is [rows, columns]. Where a step works on heads, they lie side by side in the columns.
"""

import torch
from torch import Tensor
from torch.nn import functional

from drillyard.engine.kernels.library import Library


class Elementwise:
    def norm(self, inputs: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
        """RMS norm, of each run of columns as wide as `weight`. `out` may be `inputs`."""
        normed = functional.rms_norm(inputs.unflatten(1, (-1, len(weight))), weight.shape, weight, epsilon)
        out.copy_(normed.flatten(1))

    def norm_back(self, inputs: Tensor, weight: Tensor, epsilon: float, gradient: Tensor, out: Tensor) -> None:
        """From the `gradient` of the result, add that of `inputs` to `out`, or if that is `gradient`, replace it."""
        heads, given = (tensor.unflatten(1, (-1, len(weight))) for tensor in (inputs, gradient))
        given, scale = given * weight, heads.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        along = (given * heads).mean(-1, keepdim=True) * scale.square()
        (out.copy_ if out is gradient else out.add_)(given.addcmul_(heads, along, value=-1).mul_(scale).flatten(1))

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor, sign: float) -> None:
        """The rotary embedding, in place. With a `sign` of -1 it is its own gradient. `cos` is [rows, half a head]."""
        first, second = heads.unflatten(1, (-1, 2, cos.shape[1])).unbind(2)
        cos, sin, held = cos[:, None], sin[:, None], first.clone()
        first.mul_(cos).addcmul_(second, sin, value=-sign)
        second.mul_(cos).addcmul_(held, sin, value=sign)

    def gate(self, gate_up: Tensor, out: Tensor) -> None:
        """SwiGLU."""
        gate, up = gate_up.chunk(2, 1)
        torch.mul(functional.silu(gate), up, out=out)

    def gate_back(self, gate_up: Tensor, gradient: Tensor) -> None:
        """The two trade places: `gate_up` becomes its gradient, and the result's `gradient` becomes the result."""
        gate, up = gate_up.chunk(2, 1)
        opened, of_opened = functional.silu(gate), gradient * up
        result = opened * up
        torch.mul(opened, gradient, out=up)
        gate.copy_(torch.ops.aten.silu_backward(of_opened, gate))
        gradient.copy_(result)

    def scatter(self, inputs: Tensor, places: Tensor, out: Tensor) -> None:
        """Each row to its place in `out`, unless that is negative."""
        out.index_copy_(0, places[places >= 0], inputs[places >= 0])


class NativeElementwise(Elementwise):
    def __init__(self, library: Library) -> None:
        self._call, self._lanes = library, library.strip // 2

    def norm(self, inputs: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
        self._call("norm", *inputs.shape, *weight.shape, inputs, weight, epsilon, out)

    def norm_back(self, inputs: Tensor, weight: Tensor, epsilon: float, gradient: Tensor, out: Tensor) -> None:
        adds = int(out is not gradient)
        self._call("norm_back", *inputs.shape, *weight.shape, inputs, weight, epsilon, gradient, adds, out)

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor, sign: float) -> None:
        self._call("rotate", *heads.shape, cos.shape[1], heads, cos, sin, sign)

    def gate(self, gate_up: Tensor, out: Tensor) -> None:
        if out.shape[1] % self._lanes:
            return super().gate(gate_up, out)
        return self._call("gate", *out.shape, gate_up, out)

    def gate_back(self, gate_up: Tensor, gradient: Tensor) -> None:
        if gradient.shape[1] % self._lanes:
            return super().gate_back(gate_up, gradient)
        return self._call("gate_back", *gradient.shape, gate_up, gradient)

    def scatter(self, inputs: Tensor, places: Tensor, out: Tensor) -> None:
        self._call("scatter", *inputs.shape, inputs, places, out)
