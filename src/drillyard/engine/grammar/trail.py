"""Following an earlier episode for some turns, to explore from where it got to."""

from collections.abc import Sequence
from random import Random

from drillyard.core.episode import Episode
from drillyard.core.tokenset import TokenSet

# An episode's turns, each as the tokens that it was shown and those that it wrote.
Trail = Sequence[tuple[tuple[int, ...], tuple[int, ...]]]

_WHOLE = 0.25


def trail_of(episode: Episode) -> Trail:
    return [(turn.context_tokens, turn.sampled_tokens) for turn in episode.turns]


def prefix(trail: Trail, seed: int) -> Trail:
    """Some players follow all of it. The others leave it, more often late than early."""
    rng = Random(seed)
    if rng.random() < _WHOLE:
        return trail
    return trail[: rng.choices(range(len(trail)), weights=range(1, len(trail) + 1))[0]]


class Verbatim:
    """A sampler's `Constraint` that forces a whole turn. So only the format loss trains it, which imitates it."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._left = list(tokens)

    def allowed(self, guesses: Sequence[int] = ()) -> list[TokenSet]:
        return [TokenSet.of(self._left[:1])]

    def take(self, token: int, room: int) -> int:
        return self._left.pop(0)
