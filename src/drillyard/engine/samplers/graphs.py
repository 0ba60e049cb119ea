"""The decoder for a few new tokens of each row, replayed as a CUDA graph. Masks and draws stay outside it.

A graph reads each tensor at the address that it had during the capture. So the inputs, the store and the cast adapter
are only written in place, as the weights are, and the graphs then serve every version of the weights.
"""

import warnings
from collections.abc import Callable, Sequence
from weakref import WeakSet

import torch
from torch import Tensor

from drillyard.core.errors import describe
from drillyard.core.tokenset import FIRST_IMAGE_TOKEN
from drillyard.engine.model.cache import DecodingPass, TreeCache
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.memory import is_out_of_memory
from drillyard.engine.tree import Span, new_nodes

_MOST_GRAPHS = 48


class Graphs:
    """Captures CUDA graphs, until that fails once. One runs at a time, so they share their working memory."""

    def __init__(self, model: LanguageModel) -> None:
        self._works = model.device.type == "cuda" and not model.sharded
        self._alive: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def capture(self, compute: Callable[[], None]) -> Callable[[], None] | None:
        """What replays `compute`. Capturing records the kernels and runs none."""
        if not self._works:
            return None
        try:
            graph, other = torch.cuda.CUDAGraph(), next(iter(self._alive), None)  # A pool ends with its last graph.
            # The outer context puts the stream back even when a failed capture does not.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, pool=other.pool() if other else None, capture_error_mode="thread_local"),
            ):
                compute()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self._works = False
            warnings.warn(f"This model samples without CUDA graphs. {describe(error):.200}", stacklevel=1)
            return None
        self._alive.add(graph)
        return graph.replay


class GraphDecoder:
    """Computes nodes into the `cache`, with a `FixedPass` for each shape that was used lately."""

    def __init__(self, model: LanguageModel, cache: TreeCache, graphs: Graphs) -> None:
        self.cache = cache
        self._model, self._graphs = model, graphs
        self._passes: dict[object, FixedPass] = {}
        self._capacity = 0

    @property
    def has_graphs(self) -> bool:
        return any(each.replay for each in self._passes.values())

    def compute(self, spans: Sequence[Span]) -> None:
        """As `TreeCache.compute`, to which it leaves prompts and images."""
        tree, nodes = self.cache.tree, new_nodes(spans).tolist()
        few = len(nodes) <= max(64, 4 * len(spans))  # A grammar may force several tokens of a row at once.
        if few and all(tree.tokens[node] < FIRST_IMAGE_TOKEN for node in nodes):
            tokens, positions = self._model.inputs(tree, nodes)
            self.pass_for(spans).run(tokens, positions, torch.tensor(nodes, device=tokens.device))
        else:
            self.cache.compute(spans)

    def pass_for(self, spans: Sequence[Span]) -> "FixedPass":
        """Ready to attend along these paths. The last node is repeated, to make their number a power of two."""
        cache, count = self.cache, sum(span.count for span in spans)
        width = 1 << max(count - 1, 7).bit_length()
        padding = [Span(path=spans[-1].path, count=1)] * (width - count)
        tables = [torch.from_numpy(table) for table in cache.decoding.tables([*spans, *padding])]
        cache.store.reserve(len(cache.tree.tokens))
        if self._capacity != cache.store.capacity:  # It has grown, and so moved.
            self._passes, self._capacity = {}, cache.store.capacity
        shape = (width, *(table.shape for table in tables))
        fixed = self._passes.pop(shape, None) or FixedPass(cache, self._graphs, width, tables, self._model.device)
        self._passes[shape] = fixed  # The most recently used come last.
        if len(self._passes) > _MOST_GRAPHS:
            del self._passes[next(iter(self._passes))]
        for held, table in zip(fixed.tables, tables, strict=True):
            held.copy_(table)
        return fixed


class FixedPass:
    """One pass of the decoder over `width` nodes. Its inputs are in tensors that never move."""

    def __init__(
        self, cache: TreeCache, graphs: Graphs, width: int, tables: Sequence[Tensor], device: torch.device
    ) -> None:
        self._cache, self._graphs = cache, graphs
        self._inputs = torch.zeros((3, width), dtype=torch.long, device=device)
        self.tables = [torch.empty_like(table, device=device) for table in tables]
        self.replay: Callable[[], None] | None = None
        self._runs = 0

    def run(self, tokens: Tensor, positions: Tensor, nodes: Tensor) -> None:
        """Each is [nodes], without the padding. It does not wait for the device."""
        given = torch.stack([tokens, positions, nodes])
        self._inputs[:, : len(nodes)], self._inputs[:, len(nodes) :] = given, given[:, -1:]
        self._runs += 1
        if self._runs == 3:  # The first two warm it up, and spare a rare shape the cost of a graph.
            self.replay = self._graphs.capture(self.compute)
        (self.replay or self.compute)()

    def compute(self) -> None:
        cache, (tokens, positions, nodes) = self._cache, self._inputs
        hidden = cache.decode(tokens, positions, DecodingPass(cache, nodes, positions, self.tables))
        cache.store.write("hidden", hidden, nodes)
