"""What the sampler keeps for each node of its tree: every layer's keys and values, and the final hidden state."""

from collections.abc import Sequence

import torch
from torch import Tensor


class NodeStore:
    """Named tensors [capacity, ...] with a row for each node. They stay where they are until `reserve` grows them."""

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
            for name, held in self._tensors.items():
                self._tensors[name] = self._allocate(held)
                self._tensors[name][: len(held)] = held

    def write(self, name: object, first: int, rows: Tensor) -> Tensor:
        """Store `rows` from node `first` on, and return the whole tensor."""
        if name not in self._tensors:
            self._tensors[name] = self._allocate(rows)
        self._tensors[name][first : first + len(rows)] = rows
        return self._tensors[name]

    def move(self, nodes: Sequence[int], first: int) -> None:
        """Renumber: `nodes` become `first`, `first` + 1, ..."""
        index = None
        for tensor in self._tensors.values():
            index = torch.tensor(nodes, dtype=torch.long, device=tensor.device) if index is None else index
            tensor[first : first + len(nodes)] = tensor[index]

    def _allocate(self, like: Tensor) -> Tensor:
        # Zeros, because a burst reads unused rows under its mask, and a NaN would get through that.
        return like.new_zeros((self.capacity, *like.shape[1:]))
