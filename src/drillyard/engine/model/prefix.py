"""The tokens that every sample of a step begins with, computed once however many passes the step takes."""

import torch
from torch import Tensor


class SharedPrefix:
    """Each layer's keys and values. Passes add their gradients to a detached copy, and `backward` takes the sum on."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._kv: dict[object, tuple[Tensor, Tensor]] = {}

    def __getitem__(self, name: object) -> Tensor:
        return self._kv[name][1]

    def write(self, name: object, rows: Tensor) -> Tensor:
        """The first rows under a name are the prefix's own. Later ones are returned behind them."""
        if name in self._kv:
            return torch.cat([self[name], rows])
        self._kv[name] = rows, rows.detach().requires_grad_(rows.requires_grad)
        return rows

    def backward(self) -> None:
        if reached := [(rows, copy.grad) for rows, copy in self._kv.values() if copy.grad is not None]:
            torch.autograd.backward([rows for rows, _ in reached], [gradient for _, gradient in reached])
