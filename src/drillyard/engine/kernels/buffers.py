"""Memory for activations. Touching a page for the first time can cost more than all that is then computed in it."""

from collections.abc import Callable
from math import prod
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from drillyard.engine.kernels.library import pinned

# In floats.
CACHE_LINE = 16
MISSING = -1


def fresh(*shape: int, make: Callable[..., np.ndarray] = np.empty) -> Tensor:
    """In fp32. It takes no memory until it is touched. NumPy asks Linux for huge pages, which torch does not."""
    size = prod(shape)
    room = torch.from_numpy(make(size + CACHE_LINE, dtype=np.float32))
    return room[-room.data_ptr() // 4 % CACHE_LINE :][:size].view(shape)


class Arena:
    """Each layer's activations of some nodes. A node has `needed` columns, and `optional` ones that can be recomputed.

    The two kinds share a layer's first `floats`: needed rows fill them from the front and optional rows from the back.
    So as nodes are added, the optional rows of the newest are overwritten, and memory grows only past `floats`.
    """

    def __init__(self, layers: int, widths: tuple[int, int], floats: int, capacity: int) -> None:
        memory = fresh(layers, max(floats, capacity * widths[0]))
        self.floats, self.leases = floats, WeakSet[Lease]()
        self.needed, self.optional = (
            [pinned(layer[: count * width].view(count, width)) for layer in memory]
            for count, width in zip((capacity, floats // widths[1]), widths, strict=True)
        )

    def first_free(self) -> int:
        return max((lease.end for lease in self.leases), default=0)

    def has_room(self, count: int) -> bool:
        return self.first_free() + count <= len(self.needed[0])


class Lease:
    """Rows `start` to `end` of an arena are its holder's while it lives. Those below `whole` have both kinds."""

    def __init__(self, arena: Arena) -> None:
        self.arena, self.whole = arena, arena.optional[0].shape[0]
        self.start = self.end = arena.first_free()
        arena.leases.add(self)

    def grow(self, count: int) -> None:
        """To that many rows in all, before they are written."""
        self.end, (rows, width) = self.start + count, self.arena.optional[0].shape
        clear = rows - -(-self.end * self.arena.needed[0].shape[1] // width)
        for lease in self.arena.leases:
            lease.whole = min(lease.whole, clear)

    def optional_places(self, places: Tensor) -> Tensor:
        """For these rows of the needed columns, those of the optional ones. `MISSING` is for none, in both."""
        kept = (places != MISSING) & (places < self.whole)
        return torch.where(kept, self.arena.optional[0].shape[0] - 1 - places, MISSING)
