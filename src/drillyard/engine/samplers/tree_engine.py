"""Sampling on the token tree: a token that any episode has already reached is not computed again."""

from collections.abc import Sequence
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from drillyard.core.tokenset import TokenSet
from drillyard.engine.kernels.head import union
from drillyard.engine.model.cache import TreeCache
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.samplers.burst import run_burst
from drillyard.engine.samplers.choose import choose
from drillyard.engine.samplers.drafts import Drafter, Guess
from drillyard.engine.samplers.graphs import GraphDecoder
from drillyard.engine.samplers.row import Row
from drillyard.engine.tree import Span, TokenTree

# On a CPU, reading the weights for a pass takes about as long as computing this many tokens.
_PASS_COST = 14


class TreeEngine:
    """For one version of the weights.

    With a `drafter`, a pass also computes the tokens that probably come next. With `graphs`, which write to the same
    `cache`, a small pass is replayed. Bursts of tokens are then drawn without waiting for the device, unless a grammar
    has to see each or the rows' sampling settings differ.
    """

    def __init__(
        self, model: LanguageModel, cache: TreeCache, *, drafter: Drafter | None, graphs: GraphDecoder | None
    ) -> None:
        self._model = model
        self._cache = cache
        self._tree, self._head = self._cache.tree, self._cache.head
        self._rows: WeakSet[Row] = WeakSet()  # Those that the store has no room for wait, with their paths.
        self._drafter = drafter
        self.graphs = graphs

    def advance(self, rows: Sequence[Row]) -> None:
        self._model.prepare(tree=True, training=False)
        with self._model.inference(inference_mode=self._cache.inference_mode):
            chains = self._compute(self._admit(rows))
            alike = len({row.request.sampling for row in chains}) == 1
            if self.graphs and alike and not any(row.request.constraint for row in chains):
                run_burst(self._model, self.graphs, list(chains))
            else:
                self._draw(chains)

    def _admit(self, rows: Sequence[Row]) -> list[Row]:
        """The rows that the store has room for, oldest first. The first always has, however long it is."""
        room = self._model.budget.cache_tokens
        self._rows.update(rows)
        for row in rows:
            if not row.path:
                self._tree.follow(row.path, row.tokens)
        if len(self._tree) + sum(len(row.tokens) - len(row.path) for row in rows) <= room:
            return list(rows)
        # A quarter is left for them to grow into, so that this is not needed again at the next token.
        tree, admitted, needed = TokenTree(), list[Row](), 0
        for row in rows:
            tree.extend([], row.tokens)
            if admitted and len(tree) > room * 3 // 4:
                break
            admitted, needed = [*admitted, row], len(tree)
        if len(self._tree) + needed - len({node for row in admitted for node in row.path}) > room:
            self._evict(admitted)
        return admitted

    def _evict(self, kept: Sequence[Row]) -> None:
        """Keep only what the `kept` rows stand on. Any other episode computes its own part again."""
        self._tree.prune({node for row in kept for node in row.path})
        for row in set(self._rows) - set(kept):
            row.path = []

    def _compute(self, rows: Sequence[Row]) -> dict[Row, list[Guess]]:
        """Put rows' newest tokens and drafts on the tree until the budget is spent, and compute them."""
        tree, first, spans, chains = self._tree, len(self._tree), [], dict[Row, list[Guess]]()
        # A right guess saves its row's share of a pass; a wrong one wastes a token.
        distinct = len({(row.path[-1] if row.path else None, row.tokens[-1]) for row in rows})
        least_chance = distinct / (distinct + _PASS_COST)
        for row in sorted(rows, key=lambda row: row.tokens):
            known = len(row.path)
            count = tree.extend(row.path, row.tokens[known:])
            chains[row] = []
            if self._drafter:
                self._drafter.learn(row.tokens, max(len(row.tokens) - count, known + bool(row.logprobs)))
                chains[row] = row.possible(self._drafter.guess(row.tokens, least_chance))
                del chains[row][len(row.ahead(chains[row][:-1])) :]
                count += tree.extend(row.path, [guess.token for guess in chains[row][:-1]])
            if count:
                spans.append(Span(path=np.array(row.path), count=count))
            if len(tree) - first >= self._model.budget.tokens:
                break
        if spans:
            (self.graphs or self._cache).compute(spans)
        return chains

    def _draw(self, chains: dict[Row, list[Guess]]) -> None:
        """Draw after each row's last token and each of its drafts, and keep up to the first draw not drafted."""
        draws = [(row, length) for row in chains for length in range(len(row.tokens), len(row.path) + 1)]
        sets = [allowed for row, chain in chains.items() for allowed in row.ahead(chain[:-1])]
        choices: dict[tuple[int, TokenSet | None], int] = {}
        index = [
            choices.setdefault((row.path[length - 1], allowed), len(choices))
            for (row, length), allowed in zip(draws, sets, strict=True)
        ]
        distinct = [allowed for _, allowed in choices]
        logits = self._logits(self._cache.store["hidden"][[node for node, _ in choices]], distinct)
        seeds, positions = [row.request.seed for row, _ in draws], [length for _, length in draws]
        drawn = choose(logits, index, seeds, positions, [row.request.sampling for row, _ in draws], distinct)
        guesses, seen = {row: iter(chain) for row, chain in chains.items()}, set()
        for (row, length), wanted, token, logprob, among in zip(draws, sets, *drawn, strict=True):
            if length > len(row.path):
                continue
            if wanted and row.ahead()[0] != wanted:  # The call has begun to close since this was drawn.
                del row.path[length:]
                continue
            row.append(token, logprob, among)
            token, guess = row.tokens[-1], next(guesses[row], None)
            if self._drafter and guess and (row.path[length - 1], token) not in seen:
                seen.add((row.path[length - 1], token))
                self._drafter.score(guess, token)
                self._drafter.learn(row.tokens, length)
            if guess is None or guess.token != token:
                del row.path[length:]
        for row in chains:
            row.skip_forced()

    def _logits(self, hidden: Tensor, allowed: Sequence[TokenSet | None]) -> Tensor:
        """Where few tokens are allowed, only their logits are computed, and the rest are 0."""
        few = {place: among for place, among in enumerate(allowed) if among and among.few}
        if not few:
            return self._head(hidden)
        logits = hidden.new_zeros((len(hidden), self._model.head.vocabulary), dtype=torch.float32)
        if wide := [place for place in range(len(allowed)) if place not in few]:
            logits[wide] = self._head(hidden[wide])
        columns, places = union(few.values(), hidden.device), torch.tensor(list(few), device=hidden.device)
        logits[places[:, None], columns] = self._model.head(hidden[places], columns)
        return logits
