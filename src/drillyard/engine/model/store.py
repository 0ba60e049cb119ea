"""What the sampler keeps for each node of its tree: every layer's keys and values, and the final hidden state."""

import numpy as np
import torch
from torch import Tensor

from drillyard.engine.kernels.buffers import fresh


class NodeStore:
    """Named tensors [capacity, ...], paged by the token: a node's number is its row, and the tree has the free list.

    A row never moves, and neither does a tensor until `reserve` grows it.
    """

    def __init__(self) -> None:
        self.capacity = 0
        self._tensors: dict[object, Tensor] = {}

    def __getitem__(self, name: object) -> Tensor:
        return self._tensors[name]

    def reserve(self, nodes: int) -> None:
        """Make room for this many, rounded up to a quarter over a power of two.

        The sampler's budget is a power of two, and drafts and bursts go a little past it.
        """
        if nodes > self.capacity:
            self.capacity = 5 << max((nodes - 1) // 5, 255).bit_length()
            for name, held in list(self._tensors.items()):
                del self._tensors[name]
                self.tensor(name, held)[: len(held)] = held

    @torch.inference_mode()
    def clear(self) -> None:
        for held in self._tensors.values():
            held.zero_()

    def tensor(self, name: object, like: Tensor) -> Tensor:
        """The whole tensor, which is made for rows `like` these if it is new."""
        if name not in self._tensors:
            # Zeros, because a burst reads unwritten rows under its mask, and a NaN would get through that.
            shape, lazy = (self.capacity, *like.shape[1:]), like.is_cpu and like.dtype == torch.float32
            self._tensors[name] = fresh(*shape, make=np.zeros) if lazy else like.new_zeros(shape)
        return self._tensors[name]

    def write(self, name: object, rows: Tensor, nodes: Tensor) -> Tensor:
        """Store the nodes' `rows`, and return the whole tensor."""
        return self.tensor(name, rows).index_copy_(0, nodes, rows)
