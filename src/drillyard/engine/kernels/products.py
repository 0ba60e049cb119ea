"""Matrix products in fp32, without gradients: by torch, and by products.c."""

import ctypes
from copy import copy
from ctypes import c_int64, c_void_p
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from drillyard.engine.kernels.buffers import fresh
from drillyard.engine.kernels.library import Library, rows


class Matrix:
    """The weights of linear layers that read the same input, each [its outputs, inputs], as they are now."""

    def __init__(self, *parts: Tensor) -> None:
        self._weight = _joined(parts)

    def outputs(self, start: int, stop: int) -> "Matrix":
        """`start` is a multiple of 32."""
        return Matrix(self._weight[start:stop])

    def multiply(self, inputs: Tensor, out: Tensor, base: Tensor | None = None, lora: Any = None) -> Tensor:
        """Fill `out` with the product, plus `base`, plus that of `lora`, which is more inputs and their matrix."""
        torch.mm(inputs, self._weight.T, out=out)
        if lora:
            out.addmm_(lora[0], lora[1]._weight.T)
        return out if base is None else out.add_(base)


class Products:
    def matrix(self, *parts: Tensor, frozen: bool = False) -> Matrix:
        return Matrix(*parts)

    def add_product(self, out: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return out.addmm_(a, b)


class _Packed(ctypes.Structure):
    _fields_ = (("strips", c_void_p), ("depth", c_int64), ("columns", c_int64), ("bf16", c_int64))


class PackedMatrix(Matrix):
    """A copy, cut into strips of its outputs. Most checkpoints are in bf16, so `frozen` weights often fit in that.

    If they do so exactly they are held in it, and the product, still in fp32, has half as much to read.
    """

    def __init__(self, library: Library, parts: tuple[Tensor, ...], *, frozen: bool) -> None:
        self._library, weight = library, _joined(parts)
        (outputs, depth), half = weight.shape, library.strip // 2
        bf16 = frozen and not (weight.view(torch.int32) & 0xFFFF).any()
        if spare := -outputs % library.strip:
            weight = functional.pad(weight, (0, 0, 0, spare))
        strips = weight.unflatten(0, (-1, library.strip)).mT
        if bf16:
            low, high = strips.view(torch.int32).split(half, -1)
            strips = (low >> 16).bitwise_and_(0xFFFF).bitwise_or_(high).view(torch.float32)
        self._hold(fresh(*strips.shape).copy_(strips), outputs, depth, bf16)

    def outputs(self, start: int, stop: int) -> Self:
        part, whole = copy(self), self._packed.contents
        part._hold(
            self._strips[start // self._library.strip :], min(stop, whole.columns) - start, whole.depth, whole.bf16
        )
        return part

    def multiply(self, inputs: Tensor, out: Tensor, base: Tensor | None = None, lora: Any = None) -> Tensor:
        if (inputs.shape[1], out.shape[1]) != self._shape or inputs.shape[0] != out.shape[0]:
            raise ValueError(f"A matrix of {self._shape} cannot take {inputs.shape} to {out.shape}.")
        low, ups = (lora[0], lora[1]._packed) if lora else (None, None)
        self._library("multiply", out.shape[0], inputs, self._packed, rows(low), ups, rows(base), out)
        return out

    def _hold(self, strips: Tensor, outputs: int, depth: int, bf16: bool) -> None:
        self._strips, self._shape = strips, (depth, outputs)
        self._packed = ctypes.pointer(_Packed(strips.data_ptr(), depth, outputs, bf16))


class NativeProducts(Products):
    def __init__(self, library: Library) -> None:
        self._library = library

    def matrix(self, *parts: Tensor, frozen: bool = False) -> Matrix:
        return PackedMatrix(self._library, parts, frozen=frozen)

    def add_product(self, out: Tensor, a: Tensor, b: Tensor) -> Tensor:
        self._library("add_product", *a.shape, b.shape[1], rows(a, a.stride(0)), a.stride(1), b, out)
        return out


def _joined(parts: tuple[Tensor, ...]) -> Tensor:
    return parts[0].detach() if len(parts) == 1 else torch.cat([part.detach() for part in parts])
