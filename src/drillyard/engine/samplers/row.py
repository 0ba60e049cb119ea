"""A request in progress, and the interface of the engines that move it on."""

from collections.abc import Sequence
from typing import Protocol

from drillyard.core.tokenset import TokenSet
from drillyard.engine.samplers.base import Request
from drillyard.engine.samplers.drafts import Guess


class Row:
    """`tokens` is the request's, then those sampled so far. `path` holds their nodes, as far as the tree has them."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = list(request.tokens)
        self.logprobs: list[float] = []
        self.allowed: list[TokenSet | None] = []
        self.grammar: list[TokenSet] = []
        self.path: list[int] = []
        self.cancelled = False  # Set from another thread, while an engine may be at work on the row.
        self._ended = False
        self.skip_forced()

    @property
    def finished(self) -> bool:
        return self._ended or self.cancelled

    @property
    def room(self) -> int:
        return self.request.max_tokens - len(self.logprobs)

    def possible(self, chain: Sequence[Guess]) -> list[Guess]:
        """The guesses up to the first that would end the turn."""
        stop = next((place for place, guess in enumerate(chain) if guess.token in self.request.stop_ids), len(chain))
        return list(chain[: min(stop + 1, self.room)])

    def ahead(self, guesses: Sequence[Guess] = ()) -> Sequence[TokenSet | None]:
        """What may be drawn next, and after each guess up to the first that the grammar rules out."""
        if constraint := self.request.constraint:
            return constraint.allowed([guess.token for guess in guesses])
        return [None] * (len(guesses) + 1)

    def append(self, token: int, logprob: float, allowed: TokenSet | None = None) -> None:
        """The constraint may put another token in its place, to close a call in time."""
        if constraint := self.request.constraint:
            grammar = constraint.allowed()[0]
            if (taken := constraint.take(token, self.room)) != token:
                grammar = allowed = TokenSet.of([taken])
                token, logprob = taken, 0.0
            self.grammar.append(grammar)
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.allowed.append(allowed)
        self._ended = token in self.request.stop_ids or self.room <= 0

    def skip_forced(self) -> None:
        """Add the tokens that need no draw. They are computed with the next that does, if there is one."""
        while not self.finished and (allowed := self.ahead()[0]) and allowed.size == 1:
            self.append(int(allowed.ids()[0]), 0.0, allowed)


class Engine(Protocol):
    def advance(self, rows: Sequence[Row]) -> None:
        """Add tokens to some of the rows, which are unfinished."""
