"""The compiled kernels for this processor, and how they are called."""

import ctypes
from collections.abc import Callable
from ctypes import c_float, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drillyard.engine.kernels.build import instruction_sets


def usable_instructions() -> list[str]:
    """The best first."""
    capability = torch.backends.cpu.get_cpu_capability()
    present = {"AVX512": ("avx512", "avx2"), "AVX2": ("avx2",)}.get(capability, ("neon",))
    return [name for name in instruction_sets() if name in present]


class _Rows(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("step", c_int64))


class Library:
    def __init__(self, file: Path) -> None:
        self._functions = ctypes.CDLL(str(file))
        self.strip = ctypes.c_int.in_dll(self._functions, "strip").value

    def __call__(self, name: str, *arguments: object) -> None:
        """On torch's threads. A matrix goes as `Rows`, a vector as its address, and None as a null pointer."""
        given = [_CONVERSIONS.get(type(argument), _as_it_is)(argument) for argument in arguments]
        getattr(self._functions, name)(c_int64(torch.get_num_threads()), *given)


def rows(matrix: Tensor | None, step: int | None = None) -> _Rows:
    """Its columns are adjacent, unless the caller gives a `step`, and tells the kernel of the other stride too."""
    if matrix is None:
        return _Rows()
    down, along = matrix.stride()
    if matrix.dtype is not torch.float32 or not matrix.is_cpu or (step is None and along != 1 and matrix.shape[1] > 1):
        raise ValueError("The kernels take fp32 matrices on the CPU, with adjacent columns.")
    return _Rows(matrix.data_ptr(), down if step is None else step)


def _tensor(tensor: Tensor) -> _Rows | c_void_p:
    return c_void_p(tensor.data_ptr()) if tensor.ndim == 1 else rows(tensor)


def _as_it_is(argument: object) -> object:
    return argument


_CONVERSIONS: dict[type, Callable[[Any], object]] = {int: c_int64, float: c_float, Tensor: _tensor}
