"""The token tree, and its division into blocks of attention. Integers only: no model, no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

ROOT = -1

# Gathering a key costs about as much as letting this many queries attend to it.
_GATHER_COST = 8


class TokenTree:
    """Sequences with their common prefixes stored once. Nodes are numbered in the order they were added."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def follow(self, path: list[int], tokens: Sequence[int]) -> None:
        """Lengthen `path` along the rest of `tokens`, as far as the tree already has them."""
        for token in tokens[len(path) :]:
            if (node := self._children.get((path[-1] if path else ROOT, token))) is None:
                return
            path.append(node)

    def extend(self, path: list[int], tokens: Sequence[int]) -> int:
        """Walk `tokens` down from the end of `path`, appending each node to it. Return how many nodes are new."""
        before = len(self.tokens)
        node = path[-1] if path else ROOT
        for token in tokens:
            node = self._children.setdefault((node, token), len(self.tokens))
            if node == len(self.tokens):
                self.tokens.append(token)
                self.positions.append(len(path))
            path.append(node)
        return len(self.tokens) - before


@dataclass(frozen=True, kw_only=True)
class Span:
    """New nodes in a chain: the last `count` of `path`, which starts at the root."""

    path: NDArray[np.int64]
    count: int


@dataclass(frozen=True, kw_only=True)
class Block:
    """Consecutive new nodes, which are its queries, and the ancestors of any of them, which are its keys."""

    spans: Sequence[Span]
    keys: NDArray[np.int64]

    @property
    def queries(self) -> int:
        return sum(span.count for span in self.spans)

    @property
    def distance(self) -> NDArray[np.int32]:
        """[queries, keys]: how many positions a key lies behind a query, or -1 if it is not on that query's path."""
        distance, row = np.full((self.queries, len(self.keys)), -1, dtype=np.int32), 0
        for span in self.spans:
            positions = np.arange(len(span.path), dtype=np.int32)
            behind = positions[-span.count :, None] - positions
            distance[row : row + span.count, np.searchsorted(self.keys, span.path)] = np.maximum(behind, -1)
            row += span.count
        return distance

    def unseen(self, window: int | None) -> NDArray[np.bool_]:
        """[queries, keys], true where a key is hidden. With a `window`, a query sees that many positions."""
        distance = self.distance
        return distance < 0 if window is None else (distance < 0) | (distance >= window)

    def sight(self, window: int | None) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """`unseen` in little memory: the keys that any query sees, and its columns for the last of them.

        Every query sees the keys before those, and they are most of a deep path.
        """
        unseen = self.unseen(window)
        clear, hidden = ~unseen.any(0), unseen.all(0)
        partly = ~(clear | hidden)
        return np.concatenate([self.keys[clear], self.keys[partly]]), unseen[:, partly]


def plan_blocks(spans: Sequence[Span], *, most_queries: int, call_cost: int) -> list[Block]:
    """Group spans so that a shared prefix is read once, while unrelated branches do not attend across each other.

    `call_cost` is the overhead of one more block, in query-key kv. Any order of spans is correct; sorted order
    keeps relatives together. Memory is at most the number of queries times the keys of a block: linear in the tree.
    """
    groups: list[list[Span]] = []
    queries = keys = 0
    for span in _pieces(spans, most_queries):
        if groups and queries + span.count <= most_queries:
            previous = groups[-1][-1].path
            common = min(len(previous), len(span.path))
            joined = keys + len(span.path) - int(np.count_nonzero(previous[:common] == span.path[:common]))
            apart = (queries + _GATHER_COST) * keys + (span.count + _GATHER_COST) * len(span.path) + call_cost
            if (queries + span.count + _GATHER_COST) * joined <= apart:
                groups[-1].append(span)
                queries, keys = queries + span.count, joined
                continue
        groups.append([span])
        queries, keys = span.count, len(span.path)
    return [Block(spans=group, keys=np.unique(np.concatenate([span.path for span in group]))) for group in groups]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the common prefix."""
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def _pieces(spans: Sequence[Span], size: int) -> Iterator[Span]:
    for span in spans:
        for start in range(len(span.path) - span.count, len(span.path), size):
            path = span.path[: start + size]
            yield Span(path=path, count=len(path) - start)
