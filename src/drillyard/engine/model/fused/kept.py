"""What sampling has computed and the update would compute again: the activations of as many nodes as fit."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from drillyard.engine.kernels.buffers import MISSING, Lease
from drillyard.engine.model.store import NodeStore
from drillyard.engine.tree import Span, TokenTree


class KeptActivations:
    """The `lease` has a row for each of the first `room` nodes of the sampler's `tree`. Their kv is in its `store`."""

    def __init__(self, lease: Lease, room: int, tree: TokenTree, store: NodeStore, weights_id: object) -> None:
        self.lease, self.store, self.weights_id = lease, store, weights_id
        self._tree, self._room = tree, room

    def rows_for(self, nodes: Tensor) -> tuple[Lease, Tensor]:
        """Where to keep these new nodes. The rows that no node has reached are left to the update."""
        self.lease.grow(min(len(self._tree.tokens), self._room))
        return self.lease, torch.where(nodes < self._room, nodes + self.lease.start, MISSING)

    def locate(self, tree: TokenTree, spans: Sequence[Span]) -> NDArray[np.int64]:
        """For each node of another tree, its number in this one, or `MISSING`. So then are all of its descendants."""
        numbers = np.full(len(tree), MISSING, np.int64)
        for span in spans:
            self._tree.follow(path := list[int](), [tree.tokens[node] for node in span.path.tolist()])
            fits = np.logical_and.accumulate(np.array(path) < self._room)
            numbers[span.path[: len(path)][fits]] = np.array(path)[fits]
        return numbers
