"""A request in progress, and the interface of the engines that move it on."""

from collections.abc import Sequence
from typing import Protocol

from drillyard.samplers.base import Request
from drillyard.samplers.drafts import Guess


class Row:
    """`tokens` is the request's, then those sampled so far. `path` holds their nodes, as far as the tree has them."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = list(request.tokens)
        self.logprobs: list[float] = []
        self.path: list[int] = []
        self.finished = False

    @property
    def room(self) -> int:
        return self.request.max_tokens - len(self.logprobs)

    def possible(self, chain: Sequence[Guess]) -> list[Guess]:
        """The guesses up to the first that would end the turn."""
        stop = next((place for place, guess in enumerate(chain) if guess.token in self.request.stop_ids), len(chain))
        return list(chain[: min(stop + 1, self.room)])

    def append(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.finished = token in self.request.stop_ids or self.room <= 0


class Engine(Protocol):
    def advance(self, rows: Sequence[Row]) -> None:
        """Add tokens to some of the rows, which are unfinished and have the same `Sampling`."""
