"""The C files beside this one, built for this processor when they are first needed. They are optional."""

import ctypes
import platform
import shutil
import subprocess
import warnings
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int64, c_void_p
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from drillyard.core.errors import describe
from drillyard.engine.kernels.buffers import fresh
from drillyard.engine.model.attention import Layer
from drillyard.engine.model.tree import Block

_SOURCES = tuple(Path(__file__).with_name(name) for name in ("attention.c", "linear.c", "product.c"))
_FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-falign-loops=64", "-fopenmp", "-shared", "-fPIC")
_BUILD_SECONDS = 30
# The kernels read whole vectors, so each key's line of a mask is this many floats longer than there are rows.
_PADDING = 32

# (out, a, b) adds the matrix product of a and b to out, and returns it.
AddProduct = Callable[[Tensor, Tensor, Tensor], Tensor]


class _Block(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("nodes", "kv_heads", "group", "keys")),
        ("key_nodes", c_void_p),
        ("clear", c_int64),
        ("mask", c_void_p),
        ("scale", c_float),
    )


def compiler() -> str | None:
    """None on machines where the kernels have not been tried. Only GCC's OpenMP shares torch's threads."""
    suited = platform.system() == "Linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return shutil.which("gcc") if suited else None


def build(width: int) -> ctypes.CDLL | None:
    """The kernels for heads of this width. None where they do not apply, and torch's are used."""
    if not (width in (32, 64, 96, 128) and (program := compiler())):
        return None
    flags = [*_FLAGS, f"-DWIDTH={width}", f"-DPADDING={_PADDING}"]
    try:
        with TemporaryDirectory() as folder:
            library = Path(folder, "kernels.so")
            command = [program, *flags, *map(str, _SOURCES), "-o", str(library), "-lm"]
            subprocess.run(command, check=True, capture_output=True, timeout=_BUILD_SECONDS)
            return ctypes.CDLL(str(library))
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").splitlines()
        cause = f"{program} failed: " + next((line for line in lines if "error" in line), f"status {error.returncode}")
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = describe(error)
    warnings.warn(f"This model is slower without the compiled kernels. {cause:.300}", stacklevel=1)
    return None


class NativeBlock:
    """`SdpaBlock`, on one thread. Every tensor is contiguous fp32."""

    def __init__(self, block: Block, layer: Layer, kv_heads: int, group: int, library: ctypes.CDLL) -> None:
        seen, unseen = block.sight(layer.window)
        nodes, keys, clear = len(unseen), len(seen), len(seen) - unseen.shape[1]
        mask = np.zeros((keys - clear, nodes * group + _PADDING), dtype=np.float32)
        mask[:, :-_PADDING][unseen.T.repeat(group, 1)] = -np.inf
        self._arrays = seen.astype(np.int64), mask  # They must outlive their addresses.
        key_nodes, masked = (array.ctypes.data for array in self._arrays)
        self.record = _Block(nodes, kv_heads, group, keys, key_nodes, clear, masked, layer.scale)
        self._block = ctypes.pointer(self.record)
        self._library = library

    def forward(self, query: Tensor, kv: Tensor, out: Tensor, log_sums: Tensor) -> None:
        self._library.attend(self._block, *map(_address, (query, kv, out, log_sums)))

    def backward(
        self, query: Tensor, kv: Tensor, out: Tensor, log_sums: Tensor, gradient: Tensor, of_kv: Tensor
    ) -> None:
        self._library.attend_back(self._block, *map(_address, (query, kv, out, log_sums, gradient, of_kv)))


class NativeBlocks:
    """The forward pass of consecutive blocks, on all of torch's threads."""

    def __init__(self, blocks: Sequence[Block], layer: Layer, kv_heads: int, group: int, library: ctypes.CDLL) -> None:
        self._blocks = [NativeBlock(block, layer, kv_heads, group, library) for block in blocks]
        self._records = (_Block * len(blocks))(*(block.record for block in self._blocks))
        self._library = library

    def forward(self, query: Tensor, kv: Tensor, out: Tensor) -> None:
        sizes = map(c_int64, (torch.get_num_threads(), len(self._blocks)))
        self._library.attend_all(*sizes, self._records, *map(_address, (query, kv, out)))


class NativeLinear:
    """`functional.linear` with no bias, on a copy of `weight` that is cut into strips of its outputs."""

    def __init__(self, weight: Tensor, library: ctypes.CDLL) -> None:
        self._outputs, width = len(weight), ctypes.c_int.in_dll(library, "strip").value
        if spare := -self._outputs % width:
            weight = functional.pad(weight, (0, 0, 0, spare))
        strips = weight.unflatten(0, (-1, width)).mT
        self._strips = fresh(*strips.shape).copy_(strips)
        self._library = library

    def __call__(self, inputs: Tensor) -> Tensor:
        """[rows, inputs] -> [rows, outputs]."""
        strips, depth, width = self._strips.shape
        inputs = inputs.contiguous().view(len(inputs), depth)
        out = inputs.new_empty(len(inputs), strips * width)
        sizes = map(c_int64, (torch.get_num_threads(), len(inputs), depth, strips))
        self._library.linear(*sizes, *map(_address, (inputs, self._strips, out)))
        return out[:, : self._outputs]


def fastest_product(library: ctypes.CDLL | None) -> AddProduct:
    return partial(native_product, library) if library and library.outruns_blas() else Tensor.addmm_


def native_product(library: ctypes.CDLL, out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`out.addmm_(a, b)` for fp32 on the CPU, without gradients."""
    strips, spare = divmod(b.shape[1], ctypes.c_int.in_dll(library, "strip").value)
    if spare or a.stride(1) != 1 or out.stride(1) != 1:
        return out.addmm_(a, b)
    sizes = torch.get_num_threads(), *a.shape, strips, a.stride(0), *b.stride(), out.stride(0)
    library.add_product(*map(c_int64, sizes), *(c_void_p(tensor.data_ptr()) for tensor in (a, b, out)))
    return out


def _address(tensor: Tensor) -> c_void_p:
    if not (tensor.is_cpu and tensor.is_contiguous() and tensor.dtype == torch.float32):
        raise ValueError("The kernels take contiguous fp32 tensors on the CPU.")
    return c_void_p(tensor.data_ptr())
