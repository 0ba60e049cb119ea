"""Sampling on the token tree: a token that any episode has already reached is not computed again."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from drillyard.model.attention import NodeStore
from drillyard.model.folded import can_fold, fold
from drillyard.model.language_model import LanguageModel
from drillyard.model.tree import Span, TokenTree
from drillyard.samplers.choose import choose
from drillyard.samplers.row import Row


class TreeEngine:
    """Holds keys, values and the final hidden state of each node, for one version of the weights."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._tree = TokenTree()
        self._store = NodeStore()
        self._capacity = model.budget.cache_tokens
        self._decoder: nn.Module | None = None
        self._head = model.head
        model.prepare(tree=True, training=False)
        if can_fold(model):
            self._decoder, self._head = fold(model)

    @torch.inference_mode()
    def advance(self, rows: Sequence[Row]) -> None:
        if len(self._tree) + self._model.budget.tokens > self._capacity:
            self._evict(rows)
        self._model.prepare(tree=True, training=False)
        with self._model.autocast():
            ready = self._compute(rows)
            nodes, index = np.unique([row.path[-1] for row in ready], return_inverse=True)
            logits = self._head(self._store["hidden"][nodes.tolist()])
        seeds, positions = [row.request.seed for row in ready], [len(row.tokens) for row in ready]
        tokens, logprobs = choose(logits, index.tolist(), seeds, positions, rows[0].request.sampling)
        for row, token, logprob in zip(ready, tokens, logprobs, strict=True):
            row.append(token, logprob)

    def _compute(self, rows: Sequence[Row]) -> list[Row]:
        """Put rows' newest tokens on the tree until the budget is spent, compute them, and return those rows."""
        first, spans, ready = len(self._tree), [], []
        for row in sorted(rows, key=lambda row: row.tokens):
            if count := self._tree.extend(row.path, row.tokens[len(row.path) :]):
                spans.append(Span(path=np.array(row.path), count=count))
            ready.append(row)
            if len(self._tree) - first >= self._model.budget.tokens:
                break
        if spans:
            self._store.write("hidden", first, self._model.hidden(self._tree, spans, self._store, self._decoder))
        return ready

    def _evict(self, rows: Sequence[Row]) -> None:
        """Keep only what these rows stand on. An episode that is between turns computes its own part again."""
        tree, kept = TokenTree(), []
        for row in rows:
            old, row.path = row.path, []
            count = tree.extend(row.path, [self._tree.tokens[node] for node in old])
            kept += old[len(old) - count :]
        self._tree = tree
        self._store.keep(kept)
        self._capacity = max(self._capacity, 2 * (len(tree) + self._model.budget.tokens))
