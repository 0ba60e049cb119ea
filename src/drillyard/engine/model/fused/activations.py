"""Where a layer's activations lie while it works on a tile."""

from collections.abc import Mapping
from functools import cache
from itertools import accumulate

from torch import Tensor

from drillyard.engine.kernels.buffers import CACHE_LINE, fresh
from drillyard.engine.kernels.library import pinned


class Layout:
    """Each activation's columns in a node's row, in the order of `widths`.

    The backward pass reads those up to the end of the query. It is given the `needed` ones, which come before `midway`.
    The `optional` rest follow from those by a few products, with no attention.
    """

    def __init__(self, widths: Mapping[str, int], query: int) -> None:
        starts = [0, *accumulate(width + -width % CACHE_LINE for width in widths.values())]
        self.width = starts[-1] | CACHE_LINE  # Rows that are a power of two apart would collide in the cache.
        self.columns = {name: (start, widths[name]) for name, start in zip(widths, starts, strict=False)}
        start, kv, needed = self.columns["qkv"][0], widths["qkv"] - query, self.columns["midway"][0]
        self.kept = needed, start + query - needed
        self.columns |= {"query": (start, query), "key": (start + query, kv // 2), "kv": (start + query, kv)}
        self.columns |= {"turning": (start, query + kv // 2), "needed": (0, needed), "optional": self.kept}


class Activations:
    """A tile's activations in one layer, or their gradients, as named views of `rows`."""

    def __init__(self, layout: Layout, rows: Tensor) -> None:
        self._layout, self._rows = layout, rows

    def __getattr__(self, name: str) -> Tensor:
        setattr(self, name, view := pinned(self._rows.narrow(1, *self._layout.columns[name])))
        return view


class Scratch:
    """Memory that one thread at a time uses for a layer's `activations` and `gradients`, of any number of rows."""

    def __init__(self, layout: Layout, most_rows: int) -> None:
        self.activations, self.gradients = (
            cache(lambda count, rows=rows: Activations(layout, rows[:count]))
            for rows in fresh(2, most_rows, layout.width)
        )
