"""Decoding for an accelerator: several tokens at a time with no wait for the device, replayed as a CUDA graph.

Every shape is fixed. Each row is given spare nodes for the whole burst, and those that it keeps then join the tree.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from drillyard.core.errors import describe
from drillyard.engine.model.cache import DecodingPass, TreeCache
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.memory import is_out_of_memory
from drillyard.engine.samplers.base import Sampling
from drillyard.engine.samplers.choose import exponentials, kept_sets, pick, require_finite
from drillyard.engine.samplers.row import Row
from drillyard.engine.tree import Span

# A row that ends early wastes the rest of its burst, and an episode that is ready waits for the next.
BURST_TOKENS = 8
_MOST_GRAPHS = 16


class Graphs:
    """Captures CUDA graphs, until that fails once."""

    def __init__(self, model: LanguageModel) -> None:
        self._works = model.device.type == "cuda" and not model.sharded

    def capture(self, compute: Callable[[], None]) -> Callable[[], None] | None:
        """What replays `compute`. Capturing records the kernels and runs none."""
        if not self._works:
            return None
        try:
            graph = torch.cuda.CUDAGraph()
            # The outer context puts the stream back even when a failed capture does not.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, capture_error_mode="thread_local"),
            ):
                compute()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self._works = False
            warnings.warn(f"This model samples without CUDA graphs. {describe(error):.200}", stacklevel=1)
            return None
        return graph.replay


class Bursts:
    def __init__(self, model: LanguageModel, cache: TreeCache, graphs: Graphs) -> None:
        self._model, self._cache, self._graphs = model, cache, graphs
        self._steps: dict[object, Step] = {}
        self._capacity = 0

    def run(self, rows: Sequence[Row]) -> None:
        """Add up to `BURST_TOKENS` to each row, all of whose tokens are on the tree and computed."""
        tree, width = self._cache.tree, 1 << max(len(rows) - 1, 3).bit_length()
        count, padded = min(BURST_TOKENS, max(row.room for row in rows)), [*rows, *[rows[-1]] * (width - len(rows))]
        spare = np.array([[tree.spare() for _ in range(count)] for _ in padded])
        spans = [Span(path=np.r_[row.path, own], count=1) for row, own in zip(padded, spare, strict=True)]
        tables = [torch.from_numpy(table) for table in self._cache.decoding.tables(spans)]
        step = self._step(width, tables, rows[0].request.sampling)
        step.begin(padded, tables)
        starts = np.array([len(row.tokens) for row in padded])
        seeds, positions = [row.request.seed for row in padded] * count, (starts + np.arange(count)[:, None]).ravel()
        noise = exponentials(seeds, positions.tolist(), step.vocabulary).to(self._model.device).view(count, width, -1)
        drawn, kept = [], []
        for one, nodes in zip(noise, torch.from_numpy(spare.T).to(noise.device), strict=True):
            step.noise.copy_(one)
            step.nodes.copy_(nodes)
            drawn.append(self._take(step).clone())
            kept.append(step.kept[: len(rows)].clone())
        tokens, logprobs = torch.stack(drawn, -1).cpu()  # The one wait.
        sets = [kept_sets(bits) for bits in kept] if step.kept.numel() else None
        for (number, place), node in np.ndenumerate(spare):
            if not (row := padded[number]).finished and number < len(rows):
                require_finite(logprob := logprobs[number, place].item())
                row.append(int(tokens[number, place]), logprob, sets[place][number] if sets else None)
            if row.finished or number >= len(rows):
                tree.release(int(node))
            else:
                tree.adopt(row.path, row.tokens[-1], int(node))

    def _step(self, width: int, tables: Sequence[Tensor], sampling: Sampling) -> "Step":
        store = self._cache.store
        store.reserve(len(self._cache.tree.tokens))
        # A graph holds the store's address, and memory of its own.
        if self._capacity != store.capacity or len(self._steps) > _MOST_GRAPHS:
            self._steps, self._capacity = {}, store.capacity
        if (key := (width, sampling, *(table.shape for table in tables))) not in self._steps:
            self._steps[key] = Step(self._model, self._cache, width, tables, sampling)
        return self._steps[key]

    def _take(self, step: "Step") -> Tensor:
        """A shape's first two steps run plainly, which warms it up and spares a rare shape the cost of a graph."""
        step.taken += 1
        if step.taken == 3:
            step.replay = self._graphs.capture(step.compute)
        (step.replay or step.compute)()
        return step.drawn


class Step:
    """Draws a token for each of `width` rows and computes it. Its state is in tensors that never move."""

    def __init__(
        self, model: LanguageModel, cache: TreeCache, width: int, tables: Sequence[Tensor], sampling: Sampling
    ) -> None:
        self._model, self._store, self._sampling = model, cache.store, sampling
        like, head = cache.store["hidden"], model.head
        self._rows = torch.arange(width, device=like.device)
        self._hidden = like.new_zeros((width, like.shape[1]))
        self._positions, self._last_positions, self.nodes = like.new_zeros((3, width), dtype=torch.long)
        self._pass = DecodingPass(cache, self.nodes, self._positions, [t.to(like.device, copy=True) for t in tables])
        self.vocabulary = head(like[:1]).shape[1]
        self.noise = exponentials([0] * width, [0] * width, self.vocabulary).to(like.device)
        self.drawn = like.new_zeros((2, width), dtype=torch.float32)  # Exact for any vocabulary below 16 million.
        bits = pick(head(self._hidden), self._rows, self.noise, sampling)[2] if sampling.truncates else None
        self.kept = like.new_zeros((width, 0)) if bits is None else bits
        self.taken = 0
        self.replay: Callable[[], None] | None = None

    def begin(self, rows: Sequence[Row], tables: Sequence[Tensor]) -> None:
        for held, table in zip(self._pass.tables, tables, strict=True):
            held.copy_(table)
        self._hidden.copy_(self._store["hidden"][[row.path[-1] for row in rows]])
        self._positions.copy_(torch.tensor([len(row.tokens) for row in rows]))
        self._last_positions.copy_(torch.tensor([len(row.tokens) + row.room - 1 for row in rows]))

    def compute(self) -> None:
        tokens, logprobs, kept = pick(self._model.head(self._hidden), self._rows, self.noise, self._sampling)
        if kept is not None:
            self.kept.copy_(kept)
        self.drawn.copy_(torch.stack([tokens.float(), logprobs]))
        self._hidden.copy_(self._model.own_decoder(tokens, self._positions, self._pass))
        self._store.write("hidden", self._hidden, self.nodes)
        # A row that has run out of tokens goes on with the rest, but not past the model's last position.
        self._positions.copy_(torch.minimum(self._positions + 1, self._last_positions))
