"""Matrix products in fp32, without gradients: by torch, and by products.c."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from drillyard.engine.kernels.library import Library, rows

NF4_BLOCK = 64
_STRIPS_MOVED = 32
_NO_ROWS = rows(None)


@dataclass(frozen=True, kw_only=True)
class Nf4:
    """A matrix in 4 bits, row after row. A byte of `codes` picks two numbers from `pairs` [256, 2].

    Each block of `NF4_BLOCK` numbers is multiplied by its own of the `scales`.
    """

    codes: Tensor
    pairs: Tensor
    scales: Tensor
    shape: tuple[int, int]

    def float(self) -> Tensor:
        scales = self.scales.repeat_interleave(NF4_BLOCK)[: 2 * len(self.codes)]
        return (self.pairs[self.codes.long()].flatten() * scales).view(self.shape)


# A tensor is in fp32 or bf16. It is [rows, columns], or as `Products.pack` left it.
Stored = Tensor | Nf4


def _packed(matrix: Tensor, strip: int) -> Tensor:
    """The matrix as [strips, 2, strip / 2, columns], rearranged in its own memory.

    A strip of rows lies there column by column, as the C kernels read it. In bf16 the two halves of a strip are
    interleaved, so that a shift and a mask widen them.
    """
    strips, half, columns = len(matrix) // strip, strip // 2, matrix.shape[1]
    if matrix.dtype == torch.bfloat16:
        result = matrix.view(strips, columns, half, 2).permute(0, 3, 2, 1)
    else:
        result = matrix.view(strips, columns, 2, half).permute(0, 2, 3, 1)
    for to, part in zip(result.split(_STRIPS_MOVED), matrix.reshape(result.shape).split(_STRIPS_MOVED), strict=True):
        to.copy_(part.clone())
    return result


def shape_of(stored: Stored) -> tuple[int, int]:
    return prod(stored.shape[:-1]), stored.shape[-1]


def rows_of(matrix: Tensor, numbers: Tensor) -> Tensor:
    """In fp32, whether or not the matrix is packed."""
    if matrix.ndim == 2:
        return matrix[numbers].float()
    half = matrix.shape[2]
    return matrix[numbers // (2 * half), numbers // half % 2, numbers % half].float()


class Weights:
    """The matrices of linear layers that read the same input, each [its outputs, inputs], and both their products.

    They are read in place. Nothing else in the fused decoder knows their form. After `adapt`, they have LoRA too.
    """

    def __init__(self, products: "Products", parts: Sequence[Stored]) -> None:
        self._products, self._parts = products, parts
        self._widths = [shape_of(part)[0] for part in parts]
        self.outputs = sum(self._widths)
        self._down: Tensor | None = None
        self._ups: Sequence[Tensor] = ()

    def adapt(self, down: Tensor, ups: Sequence[Tensor]) -> None:
        """`ups` has a matrix [its outputs, its rank] for each part. `down` is [all those ranks, inputs]."""
        self._down, self._ups = down, ups

    def slice(self, start: int, stop: int) -> "Weights":
        """Of the outputs of one matrix. `start` is a multiple of 32."""
        strip = prod((matrix := self._tensor()).shape[1:-1])
        return self._products.weights(matrix[start // strip : stop // strip])

    def rows(self, outputs: Tensor) -> Tensor:
        return rows_of(self._tensor(), outputs)

    def add_back(self, of_out: Tensor, of_inputs: Tensor) -> None:
        """From the gradient of the outputs, add to that of the inputs. LoRA is left out."""
        for part, own in zip(self._parts, of_out.split(self._widths, 1), strict=True):
            self._products.add_product(of_inputs, own, part)

    def multiply(self, inputs: Tensor, out: Tensor, base: Tensor | None = None, low: Tensor | None = None) -> Tensor:
        """Fill `out` with the product plus `base`, and with LoRA, `low` with the product of its `down`."""
        outs = out.split(self._widths, 1)
        for part, own in zip(self._parts, outs, strict=True):
            torch.mm(inputs, part.float().flatten(0, -2).T, out=own)
        if self._down is not None:
            lows = torch.mm(inputs, self._down.T, out=low).split([up.shape[1] for up in self._ups], 1)
            for up, own_low, own in zip(self._ups, lows, outs, strict=True):
                own.addmm_(own_low, up.T)
        return out if base is None else out.add_(base)

    def _tensor(self) -> Tensor:
        (part,) = self._parts
        assert isinstance(part, Tensor)
        return part


class Products:
    def pack(self, matrix: Tensor) -> Tensor:
        """The matrix in the order that is fastest to read. It may be rearranged in its own memory."""
        return matrix

    def weights(self, *parts: Stored) -> Weights:
        return Weights(self, parts)

    def add_product(self, out: Tensor, a: Tensor, b: Stored) -> Tensor:
        return out.addmm_(a, b.float().flatten(0, -2))


class _Matrix(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("rows", "columns", "step", "bits", "packed")),
        *((name, c_void_p) for name in ("data", "pairs", "scales")),
    )


def _matrix(stored: Stored) -> _Matrix:
    height, width = shape_of(stored)
    if isinstance(stored, Nf4):
        return _Matrix(
            height, width, width, 4, False, *(t.data_ptr() for t in (stored.codes, stored.pairs, stored.scales))
        )
    down, along = stored.stride() if stored.ndim == 2 else (width, 1)
    if stored.dtype not in (torch.float32, torch.bfloat16) or not stored.is_cpu or (along != 1 and width > 1):
        raise ValueError("The kernels take bf16 or fp32 matrices on the CPU, with adjacent columns.")
    return _Matrix(height, width, down, 8 * stored.itemsize, stored.ndim > 2, stored.data_ptr())


def _matrices(parts: Sequence[Stored]) -> "ctypes.Array[_Matrix]":
    return (_Matrix * len(parts))(*map(_matrix, parts))


class NativeWeights(Weights):
    def __init__(self, products: "NativeProducts", parts: Sequence[Stored]) -> None:
        super().__init__(products, parts)
        self._library, self._inputs = products.library, shape_of(parts[0])[1]
        self._matrices: tuple[object, ...] = (len(parts), _matrices(parts), None, None)

    def adapt(self, down: Tensor, ups: Sequence[Tensor]) -> None:
        """The kernel reads whole strips of `ups`, so they are padded."""
        pack, strip = self._products.pack, self._library.strip
        padded = (functional.pad(up, (0, 0, 0, -len(up) % strip)).clone() for up in ups)
        self._down, self._ups = pack(down.clone()), [pack(up) if up.numel() else up for up in padded]
        self._matrices = (*self._matrices[:2], _matrices([self._down]), _matrices(self._ups))

    def multiply(self, inputs: Tensor, out: Tensor, base: Tensor | None = None, low: Tensor | None = None) -> Tensor:
        count, width = inputs.shape
        if width != self._inputs or out.shape != (count, self.outputs) or (low is None and self._down is not None):
            raise ValueError(f"A matrix of {self.outputs} by {self._inputs} cannot take {inputs.shape} to {out.shape}.")
        low_rows, base_rows = _NO_ROWS if low is None else low, _NO_ROWS if base is None else base
        self._library("multiply", count, inputs, *self._matrices, low_rows, base_rows, out)
        return out


class NativeProducts(Products):
    def __init__(self, library: Library) -> None:
        self.library = library

    def pack(self, matrix: Tensor) -> Tensor:
        fits = matrix.ndim == 2 and len(matrix) % self.library.strip == 0 and matrix.is_contiguous()
        return _packed(matrix, self.library.strip) if fits else matrix

    def weights(self, *parts: Stored) -> Weights:
        return NativeWeights(self, parts)

    def add_product(self, out: Tensor, a: Tensor, b: Stored) -> Tensor:
        self.library("add_product", a.shape[0], rows(a, a.stride(0)), a.stride(1), _matrix(b), out)
        return out
