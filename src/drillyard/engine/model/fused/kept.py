"""What sampling has computed and the update would compute again: the activations of as many nodes as fit."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from drillyard.engine.kernels.buffers import fresh
from drillyard.engine.model.fused.decoder import FusedDecoder, Keep
from drillyard.engine.model.fused.layer import Tile
from drillyard.engine.model.store import NodeStore
from drillyard.engine.model.tree import Span, TokenTree

MISSING = -1


class KeptActivations:
    """`rows` [layers, capacity, kept] are for the first nodes of the sampler's `tree`. Their kv is in its `store`."""

    def __init__(self, decoder: FusedDecoder, capacity: int, tree: TokenTree, store: NodeStore, version: int) -> None:
        self.rows = fresh(len(decoder.layers), capacity, decoder.layout.kept)
        self.store, self.version = store, version
        self._tree, self._scatter = tree, decoder.kernels.elementwise.scatter

    def keeper(self, tiles: Sequence[Tile]) -> Keep:
        layers = self.rows.unbind()
        fitting = [tile.nodes < self.rows.shape[1] for tile in tiles]
        places = [tile.nodes[fits] for tile, fits in zip(tiles, fitting, strict=True)]

        def keep(number: int, depth: int, rows: Tensor) -> None:
            if len(places[number]) < len(rows):
                rows = rows[fitting[number]]
            self._scatter(rows, places[number], layers[depth])

        return keep

    def locate(self, tree: TokenTree, spans: Sequence[Span]) -> NDArray[np.int64]:
        """For each node of another tree, its place here, or `MISSING`. So then are all of its descendants."""
        places = np.full(len(tree), MISSING)
        for span in spans:
            self._tree.follow(path := list[int](), [tree.tokens[node] for node in span.path])
            fits = np.logical_and.accumulate(np.array(path) < self.rows.shape[1])
            places[span.path[: len(path)][fits]] = np.array(path)[fits]
        return places
