"""Memory for activations that is used again, because touching a page for the first time costs more than filling it."""

from math import prod
from typing import Self

import numpy as np
import torch
from torch import Tensor

# In floats: 64 MiB and 64 bytes.
_CHUNK = 1 << 24
_CACHE_LINE = 16


def fresh(*shape: int) -> Tensor:
    """fp32, empty, and of no arena. NumPy asks Linux for huge pages, which torch does not."""
    size = prod(shape)
    room = torch.from_numpy(np.empty(size + _CACHE_LINE, dtype=np.float32))
    return room[-room.data_ptr() // 4 % _CACHE_LINE :][:size].view(shape)


class BufferPool:
    """Chunks of fp32 that are free. They go back to the system with this object. Any thread may use it."""

    def __init__(self) -> None:
        self._free: list[Tensor] = []

    def borrow(self, size: int) -> Tensor:
        try:
            return self._free.pop() if size <= _CHUNK else fresh(size)
        except IndexError:
            return fresh(_CHUNK)

    def give_back(self, chunk: Tensor) -> None:
        if len(chunk) == _CHUNK:
            self._free.append(chunk)


class Arena:
    """Tensors that are given up together. For one thread at a time."""

    def __init__(self, pool: BufferPool) -> None:
        self._pool = pool
        self._chunks: list[Tensor] = []
        self._used = 0

    def empty(self, *shape: int) -> Tensor:
        size = prod(shape)
        if not self._chunks or self._used + size > len(self._chunks[-1]):
            self._chunks.append(self._pool.borrow(size))
            self._used = 0
        start, self._used = self._used, self._used + size + -size % _CACHE_LINE
        return self._chunks[-1][start : start + size].view(shape)

    def like(self, tensor: Tensor) -> Tensor:
        return self.empty(*tensor.shape)

    def release(self) -> None:
        """No tensor of this arena may be used afterwards."""
        while self._chunks:
            self._pool.give_back(self._chunks.pop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
