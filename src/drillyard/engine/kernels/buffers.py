"""Memory for activations. Touching a page for the first time can cost more than all that is then computed in it."""

from collections.abc import Callable
from math import prod
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

# In floats.
CACHE_LINE = 16


def fresh(*shape: int, make: Callable[..., np.ndarray] = np.empty) -> Tensor:
    """In fp32. It takes no memory until it is touched. NumPy asks Linux for huge pages, which torch does not."""
    size = prod(shape)
    room = torch.from_numpy(make(size + CACHE_LINE, dtype=np.float32))
    return room[-room.data_ptr() // 4 % CACHE_LINE :][:size].view(shape)


class Lease:
    """The rows from `start` to `end` of each layer of `rows` are its holder's, for as long as it lives."""

    def __init__(self, rows: Tensor, start: int, end: int) -> None:
        self.rows, self.start, self.end = rows, start, end


class ActivationBuffer:
    """[layers, capacity, width], used again at every step, and always from its first free row."""

    def __init__(self, layers: int, width: int) -> None:
        self._rows = fresh(layers, 0, width)
        self._leases: WeakSet[Lease] = WeakSet()

    def lease(self, count: int, spare: int) -> Lease:
        """If there is no room, a new tensor takes over, with `spare` rows for later leases."""
        start, (layers, capacity, width) = self._first_free(), self._rows.shape
        if start + count > capacity:
            self._rows, self._leases, start = fresh(layers, count + spare, width), WeakSet(), 0
        self._leases.add(lease := Lease(self._rows, start, start + count))
        return lease

    def fits_beside(self, lease: Lease, count: int) -> bool:
        return lease.rows is self._rows and self._first_free() + count <= self._rows.shape[1]

    def _first_free(self) -> int:
        return max((lease.end for lease in self._leases), default=0)
