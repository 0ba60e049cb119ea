"""What every sampler takes and gives."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Temperature 0 is greedy; `top_k` 0 and `top_p` 1 cut nothing."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Request:
    """`tokens` is the whole episode so far. `seed` and a token's position fix the randomness that picks it."""

    tokens: Sequence[int]
    max_tokens: int
    stop_ids: Set[int]
    seed: int
    sampling: Sampling


@dataclass(frozen=True, kw_only=True)
class Completion:
    """`tokens` include the stop token. `logprobs` are at the temperature, over the whole vocabulary.

    Without `exact`, another implementation of the model gave them: they may differ from the trainer's, or be NaN.
    """

    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    policy_version: int
    exact: bool = True


class Sampler(Protocol):
    async def sample(self, request: Request) -> Completion: ...

    def release(self) -> None:
        """Drop all cached state. Call it between batches of episodes, when nothing is being sampled."""
