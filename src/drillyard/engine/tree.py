"""The token tree, and two ways to divide its attention. Integers only: no model, no torch."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

ROOT = -1

# Gathering a key costs about as much as letting this many queries attend to it.
_GATHER_COST = 8


class TokenTree:
    """Sequences with their common prefixes stored once.

    Nodes are numbered in the order they were added. A number that is freed is used again before any new one.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._children)

    def follow(self, path: list[int], tokens: Sequence[int]) -> None:
        """Lengthen `path` along the rest of `tokens`, as far as the tree already has them."""
        for token in tokens[len(path) :]:
            if (node := self._children.get((path[-1] if path else ROOT, token))) is None:
                return
            path.append(node)

    def extend(self, path: list[int], tokens: Sequence[int]) -> int:
        """Walk `tokens` down from the end of `path`, appending each node to it. Return how many nodes are new."""
        before = len(self)
        for token in tokens:
            known = self._children.get((path[-1] if path else ROOT, token))
            path.append(self._attach(path, token, self.spare()) if known is None else known)
        return len(self) - before

    def spare(self) -> int:
        """A number that no node has. It is the caller's, until given to `adopt` or `release`."""
        if self._free:
            return self._free.pop()
        self.tokens.append(0)
        self.positions.append(0)
        return len(self.tokens) - 1

    def adopt(self, path: list[int], token: int, spare: int) -> None:
        """`extend` by a token that has been computed as `spare`."""
        if (known := self._children.get((path[-1], token))) is not None:
            self.release(spare)
        path.append(self._attach(path, token, spare) if known is None else known)

    def release(self, spare: int) -> None:
        self._free.append(spare)

    def prune(self, kept: Set[int]) -> None:
        """Free every node but these, which include their ancestors."""
        self._children = {edge: node for edge, node in self._children.items() if node in kept}
        self._free = [node for node in reversed(range(len(self.tokens))) if node not in kept]

    def _attach(self, path: list[int], token: int, node: int) -> int:
        self._children[path[-1] if path else ROOT, token] = node
        self.tokens[node], self.positions[node] = token, len(path)
        return node


@dataclass(frozen=True, kw_only=True)
class Span:
    """New nodes in a chain: the last `count` of `path`, which starts at the root."""

    path: NDArray[np.int64]
    count: int


def new_nodes(spans: Sequence[Span]) -> NDArray[np.int64]:
    return np.concatenate([span.path[-span.count :] for span in spans])


def new_positions(spans: Sequence[Span]) -> NDArray[np.int64]:
    return np.concatenate([np.arange(len(span.path) - span.count, len(span.path)) for span in spans])


def deal(spans: Sequence[Span], hands: int) -> list[list[Span]]:
    """The new nodes, in their order, into runs of equal size. A span is cut where a run ends."""
    size, dealt = -(-sum(span.count for span in spans) // hands), list[list[Span]]()
    room = 0
    for span in spans:
        left = span.count
        while left:
            if not room:
                dealt, room = [*dealt, []], size
            count = min(left, room)
            left, room = left - count, room - count
            dealt[-1].append(Span(path=span.path[: len(span.path) - left], count=count))
    return dealt


@dataclass(frozen=True, kw_only=True)
class Segments:
    """The spans' paths, cut where they part, so that each key is listed once for all the queries under it.

    A row of `table` is a chain: its start in `keys`, its length, the position of its first key, and the range of
    the queries under it. Such a query sees the keys up to its own position. A chain comes after its ancestors.
    """

    table: NDArray[np.int64]
    keys: NDArray[np.int64]
    positions: NDArray[np.int64]


def plan_segments(spans: Sequence[Span]) -> Segments:
    """Any order of spans is correct; sorted order keeps relatives together."""
    common = [_common(before.path, after.path) for before, after in pairwise(spans)]
    starts, pending = [0, *accumulate(span.count for span in spans)], [(0, len(spans), 0)]
    table, chains, listed = [], [], 0
    while pending:
        low, high, depth = pending.pop()
        if (end := min(common[low : high - 1], default=len(spans[low].path))) > depth:
            table.append((listed, end - depth, depth, starts[low], starts[high]))
            chains.append(spans[low].path[depth:end])
            listed += end - depth
        if high - low > 1:
            cuts = [low, *(place for place in range(low + 1, high) if common[place - 1] == end), high]
            pending += [(*run, end) for run in pairwise(cuts)][::-1]
    return Segments(
        table=np.array(table, np.int64),
        keys=np.concatenate(chains, dtype=np.int64),
        positions=new_positions(spans).astype(np.int64),
    )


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

    `call_cost` is the overhead of one more block, in query-key pairs. Any order of spans is correct; sorted order
    keeps relatives together. Memory is at most the number of queries times the keys of a block: linear in the tree.
    """
    groups: list[list[Span]] = []
    queries = keys = 0
    for span in _pieces(spans, most_queries):
        if groups and queries + span.count <= most_queries:
            joined = keys + len(span.path) - _common(groups[-1][-1].path, span.path)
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


def _common(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    """Of two paths in a tree, which never meet again once they have parted."""
    return int(np.count_nonzero(first[: len(second)] == second[: len(first)]))


def _pieces(spans: Sequence[Span], size: int) -> Iterator[Span]:
    for span in spans:
        for start in range(len(span.path) - span.count, len(span.path), size):
            path = span.path[: start + size]
            yield Span(path=path, count=len(path) - start)
