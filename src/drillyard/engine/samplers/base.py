"""What every sampler takes and gives."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Protocol

from drillyard.core.tokenset import TokenSet


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Temperature 0 is greedy; `top_k` 0 and `top_p` 1 cut nothing."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1.0)


class Constraint(Protocol):
    """What one turn may consist of."""

    def allowed(self, guesses: Sequence[int] = ()) -> list[TokenSet]:
        """The tokens that may come next, then those that may follow each of `guesses`, as far as these are allowed."""

    def take(self, token: int, room: int) -> int:
        """Move past an allowed token. If the turn could then not end within `room`, take and return another."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """`tokens` is the whole episode so far. `seed` and a token's position fix the randomness that picks it."""

    tokens: Sequence[int]
    max_tokens: int
    stop_ids: Set[int]
    seed: int
    sampling: Sampling
    constraint: Constraint | None = None


@dataclass(frozen=True, kw_only=True)
class Completion:
    """`tokens` include the stop token. `logprobs` are at the temperature, over the tokens that were `allowed`.

    Those are what the `grammar` let through, less what `top_k` and `top_p` cut. None, or no entry, stands for all.
    Without `exact`, another implementation of the model gave them: they may differ from the trainer's, or be NaN.
    """

    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    policy_version: int
    exact: bool = True
    allowed: tuple[TokenSet | None, ...] = ()
    grammar: tuple[TokenSet, ...] = ()


class Sampler(Protocol):
    async def sample(self, request: Request) -> Completion: ...

    def release(self) -> None:
        """Forget every cached token. Call it between batches of episodes, when nothing is being sampled."""
