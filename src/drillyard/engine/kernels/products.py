"""Weights products in fp32, without gradients: by torch, and by products.c."""

import ctypes
from collections.abc import Sequence
from copy import copy
from ctypes import c_int64, c_void_p
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from drillyard.engine.kernels.buffers import fresh
from drillyard.engine.kernels.library import Library, rows


class Weights:
    """The matrices of linear layers that read the same input, each [its outputs, inputs], and both their products.

    Nothing else in the fused decoder knows the form in which a matrix is held.
    """

    def __init__(self, products: "Products", parts: Sequence[Tensor]) -> None:
        self._products, self._parts = products, [part.detach() for part in parts]
        self.outputs = sum(map(len, parts))

    @cached_property
    def _weight(self) -> Tensor:
        return _joined(self._parts)

    def slice(self, start: int, stop: int) -> "Weights":
        """Of the outputs of one matrix. `start` is a multiple of 32."""
        return Weights(self._products, [self._parts[0][start:stop]])

    def rows(self, outputs: Tensor) -> Tensor:
        """Of one matrix."""
        return self._parts[0][outputs]

    def add_back(self, of_out: Tensor, of_inputs: Tensor) -> None:
        """From the gradient of the outputs, add to that of the inputs."""
        for part, own in zip(self._parts, of_out.split([len(part) for part in self._parts], 1), strict=True):
            self._products.add_product(of_inputs, own, part)

    def multiply(self, inputs: Tensor, out: Tensor, base: Tensor | None = None, lora: Any = None) -> Tensor:
        """Fill `out` with the product, plus `base`, plus that of `lora`, which is more inputs and their matrix."""
        torch.mm(inputs, self._weight.T, out=out)
        if lora:
            out.addmm_(lora[0], lora[1]._weight.T)
        return out if base is None else out.add_(base)


class Products:
    def weights(self, *parts: Tensor, frozen: bool = False) -> Weights:
        return Weights(self, parts)

    def add_product(self, out: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return out.addmm_(a, b)


class _Packed(ctypes.Structure):
    _fields_ = (("strips", c_void_p), ("depth", c_int64), ("columns", c_int64), ("bf16", c_int64))


class PackedWeights(Weights):
    """A copy, cut into strips of its outputs. Most checkpoints are in bf16, so `frozen` weights often fit in that.

    If they do so exactly they are held in it, and the product, still in fp32, has half as much to read.
    """

    def __init__(self, products: "NativeProducts", parts: Sequence[Tensor], *, frozen: bool) -> None:
        super().__init__(products, parts)
        self._library = library = products.library
        weight = _joined(self._parts)
        (outputs, depth), half = weight.shape, library.strip // 2
        bf16 = frozen and not (weight.view(torch.int32) & 0xFFFF).any()
        if spare := -outputs % library.strip:
            weight = functional.pad(weight, (0, 0, 0, spare))
        strips = weight.unflatten(0, (-1, library.strip)).mT
        if bf16:
            low, high = strips.view(torch.int32).split(half, -1)
            strips = (low >> 16).bitwise_and_(0xFFFF).bitwise_or_(high).view(torch.float32)
        self._hold(fresh(*strips.shape).copy_(strips), depth, bf16)

    def slice(self, start: int, stop: int) -> Self:
        part, whole = copy(self), self._packed.contents
        Weights.__init__(part, self._products, [self._parts[0][start:stop]])
        part._hold(self._strips[start // self._library.strip :], whole.depth, whole.bf16)
        return part

    def multiply(self, inputs: Tensor, out: Tensor, base: Tensor | None = None, lora: Any = None) -> Tensor:
        if (inputs.shape[1], out.shape[1]) != self._shape or inputs.shape[0] != out.shape[0]:
            raise ValueError(f"A matrix of {self._shape} cannot take {inputs.shape} to {out.shape}.")
        low, ups = (lora[0], lora[1]._packed) if lora else (None, None)
        self._library("multiply", out.shape[0], inputs, self._packed, rows(low), ups, rows(base), out)
        return out

    def _hold(self, strips: Tensor, depth: int, bf16: bool) -> None:
        self._strips, self._shape = strips, (depth, self.outputs)
        self._packed = ctypes.pointer(_Packed(strips.data_ptr(), depth, self.outputs, bf16))


class NativeProducts(Products):
    def __init__(self, library: Library) -> None:
        self.library = library

    def weights(self, *parts: Tensor, frozen: bool = False) -> Weights:
        return PackedWeights(self, parts, frozen=frozen)

    def add_product(self, out: Tensor, a: Tensor, b: Tensor) -> Tensor:
        self.library("add_product", *a.shape, b.shape[1], rows(a, a.stride(0)), a.stride(1), b, out)
        return out


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
