"""Decoding for an accelerator: several tokens at a time with no wait for the device, replayed as a CUDA graph.

Every shape is fixed. Each row attends to the whole store under its own mask, which reads a shared prefix once and
gathers nothing. A step writes to spare rows past the end of the tree; the tokens that are kept then move onto it.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from drillyard.core.errors import describe
from drillyard.engine.model.attention import Layer, additive_mask, attend_by_products, by_kv_head, by_node
from drillyard.engine.model.head import Head
from drillyard.engine.model.language_model import Decoder, LanguageModel
from drillyard.engine.model.memory import is_out_of_memory
from drillyard.engine.model.store import NodeStore
from drillyard.engine.model.tree import TokenTree
from drillyard.engine.samplers.base import Sampling
from drillyard.engine.samplers.choose import exponentials, kept_sets, pick, require_finite
from drillyard.engine.samplers.row import Row

# A row that ends early wastes the rest of its burst, and an episode that is ready waits for the next.
BURST_TOKENS = 8
_UNSEEN = -1


class Bursts:
    def __init__(self, model: LanguageModel, decoder: Decoder, head: Head, store: NodeStore) -> None:
        self._model = model
        self._parts = decoder, head, store
        self._store = store
        self._steps: dict[tuple[int, int, Sampling], Step] = {}
        self._capacity = 0

    def run(self, tree: TokenTree, rows: Sequence[Row]) -> None:
        """Add up to `BURST_TOKENS` to each row, all of whose tokens are on the tree and computed."""
        first, width = len(tree), 1 << max(len(rows) - 1, 3).bit_length()
        count = min(BURST_TOKENS, max(row.room for row in rows))
        step = self._step(width, first + width * count, rows[0].request.sampling)
        padded = [*rows, *[rows[-1]] * (width - len(rows))]
        step.begin(padded, first)
        starts = np.array([len(row.tokens) for row in padded])
        seeds, positions = [row.request.seed for row in padded] * count, (starts + np.arange(count)[:, None]).ravel()
        noise = exponentials(seeds, positions.tolist(), step.vocabulary).to(self._model.device).view(count, width, -1)
        drawn, kept = [], []
        for one in noise:
            step.noise.copy_(one)
            drawn.append(self._take(step).clone())
            kept.append(step.kept[: len(rows)].clone())
        tokens, logprobs = torch.stack(drawn, -1).cpu()  # The one wait.
        sets = [kept_sets(bits) for bits in kept] if step.kept.numel() else None
        moved = []
        for number, row in enumerate(rows):
            for place in range(count):
                if not row.finished:
                    require_finite(logprob := logprobs[number, place].item())
                    row.append(int(tokens[number, place]), logprob, sets[place][number] if sets else None)
                    if row.finished:
                        break
                    if tree.extend(row.path, row.tokens[-1:]):
                        moved.append(first + place * width + number)
        self._store.move(moved, first)

    def _step(self, width: int, end: int, sampling: Sampling) -> "Step":
        self._store.reserve(end)
        if self._capacity != self._store.capacity:  # The store has moved, and a graph holds its old address.
            self._steps, self._capacity = {}, self._store.capacity
        key = (width, min(1 << max(end - 1, 255).bit_length(), self._capacity), sampling)
        if key not in self._steps:
            self._steps[key] = Step(*self._parts, *key)
        return self._steps[key]

    def _take(self, step: "Step") -> Tensor:
        """A shape's first two steps run plainly, which warms it up and spares a rare shape the cost of a graph."""
        step.taken += 1
        if self._model.graphs and step.taken == 3:
            try:
                step.replay = _captured(step.compute)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                self._model.graphs = False
                warnings.warn(f"This model samples without CUDA graphs. {describe(error):.200}", stacklevel=1)
        (step.replay or step.compute)()
        return step.drawn


class Step:
    """Draws a token for each of `width` rows and computes it. Its state is in tensors that never move."""

    def __init__(
        self, decoder: Decoder, head: Head, store: NodeStore, width: int, keys: int, sampling: Sampling
    ) -> None:
        self._decoder, self._head, self._store, self._sampling = decoder, head, store, sampling
        like = store["hidden"]
        self._rows = torch.arange(width, device=like.device)
        self._hidden = like.new_zeros((width, like.shape[1]))
        self._positions, self._last_positions, self._slots = like.new_zeros((3, width), dtype=torch.long)
        self._key_positions = like.new_zeros((width, keys), dtype=torch.long)
        self._masks: dict[int | None, Tensor] = {}
        self.vocabulary = head(like[:1]).shape[1]
        self.noise = exponentials([0] * width, [0] * width, self.vocabulary).to(like.device)
        self.drawn = like.new_zeros((2, width), dtype=torch.float32)  # Exact for any vocabulary below 16 million.
        bits = pick(head(self._hidden), self._rows, self.noise, sampling)[2] if sampling.truncates else None
        self.kept = like.new_zeros((width, 0)) if bits is None else bits
        self.taken = 0
        self.replay: Callable[[], None] | None = None

    def begin(self, rows: Sequence[Row], first: int) -> None:
        key_positions = np.full(self._key_positions.shape, _UNSEEN)
        for held, row in zip(key_positions, rows, strict=True):
            held[row.path] = np.arange(len(row.path))
        self._key_positions.copy_(torch.from_numpy(key_positions))
        self._hidden.copy_(self._store["hidden"][[row.path[-1] for row in rows]])
        self._positions.copy_(torch.tensor([len(row.tokens) for row in rows]))
        self._last_positions.copy_(torch.tensor([len(row.tokens) + row.room - 1 for row in rows]))
        self._slots.copy_(self._rows + first)

    def compute(self) -> None:
        tokens, logprobs, kept = pick(self._head(self._hidden), self._rows, self.noise, self._sampling)
        if kept is not None:
            self.kept.copy_(kept)
        self.drawn.copy_(torch.stack([tokens.float(), logprobs]))
        self._key_positions.scatter_(1, self._slots[:, None], self._positions[:, None])
        self._masks.clear()
        self._hidden.copy_(self._decoder(tokens, self._positions, self))
        self._store["hidden"].index_copy_(0, self._slots, self._hidden)
        # A row that has run out of tokens goes on with the rest, but not past the model's last position.
        self._positions.copy_(torch.minimum(self._positions + 1, self._last_positions))
        self._slots += len(self._rows)

    def attend(self, layer: Layer, query: Tensor, kv: Tensor) -> Tensor:
        held = self._store[layer.index].index_copy_(0, self._slots, kv)[: self._key_positions.shape[1]]
        kv_heads = kv.shape[1] // 2
        if layer.window not in self._masks:
            unseen = self._key_positions == _UNSEEN
            if layer.window is not None:
                unseen |= self._positions[:, None] - self._key_positions >= layer.window
            self._masks[layer.window] = additive_mask(unseen, query.shape[1] // kv_heads, query.dtype)
        # Not SDPA, whose kernels leave most of a GPU idle when there are few queries and many keys.
        output = attend_by_products(layer, by_kv_head(query, kv_heads), held, self._masks[layer.window])
        return by_node(output, len(query))


def _captured(compute: Callable[[], None]) -> Callable[[], None]:
    """Capturing records the kernels and runs none."""
    graph = torch.cuda.CUDAGraph()
    # The outer context puts the stream back even when a failed capture does not.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        compute()
    return graph.replay
