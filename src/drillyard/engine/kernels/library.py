"""The compiled kernels for this processor, and how they are called."""

import ctypes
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
        given = [(vars(each).get("address") or _address(each)) if type(each) is Tensor else each for each in arguments]
        if (function := getattr(self._functions, name)).argtypes is None:
            function.argtypes = [c_int64, *map(_c_type, given)]
        function(torch.get_num_threads(), *given)


def pinned(tensor: Tensor) -> Tensor:
    """A tensor that will never move or change shape is converted for the kernels once, and not at every call."""
    vars(tensor)["address"] = _address(tensor)
    return tensor


def rows(matrix: Tensor | None, step: int | None = None) -> _Rows:
    """Its columns are adjacent, unless the caller gives a `step`, and tells the kernel of the other stride too."""
    if matrix is None:
        return _Rows()
    down, along = matrix.stride()
    if matrix.dtype is not torch.float32 or not matrix.is_cpu or (step is None and along != 1 and matrix.shape[1] > 1):
        raise ValueError("The kernels take fp32 matrices on the CPU, with adjacent columns.")
    return _Rows(matrix.data_ptr(), down if step is None else step)


def _address(tensor: Tensor) -> _Rows | c_void_p:
    return c_void_p(tensor.data_ptr()) if tensor.ndim == 1 else rows(tensor)


def _c_type(argument: object) -> Any:
    if isinstance(argument, ctypes.Structure):
        return type(argument)
    return c_int64 if isinstance(argument, int) else c_float if isinstance(argument, float) else c_void_p
