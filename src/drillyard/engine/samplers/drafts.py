"""Guessing a row's next tokens from what followed the same tokens before. Integers only: no model, no torch.

A guess is only a token to compute early. The sampler still draws every token itself, so guesses change no episode.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from drillyard.core.tokenset import FIRST_IMAGE_TOKEN

_ORDERS = (16, 8, 4, 2, 1)
_MOST_CONTEXTS = 1 << 19
_LONGEST_DRAFT = 24
_MEMORY = 64

# The length of the matching context, the votes for its likeliest next token, and whether any other has followed it.
Kind = tuple[int, int, bool]


@dataclass(frozen=True, kw_only=True)
class Guess:
    token: int
    kind: Kind


class Drafter:
    """Every guess is scored, used or not, and its kind's record is the chance given to the next of that kind."""

    def __init__(self) -> None:
        self._sequels: dict[tuple[int, ...], tuple[int, int, bool]] = {}
        self._records: dict[Kind, tuple[float, float]] = defaultdict(lambda: (1.0, 2.0))

    def learn(self, tokens: Sequence[int], start: int) -> None:
        """Note each token from position `start` on as the sequel of those before it, by a running majority vote."""
        if len(self._sequels) > _MOST_CONTEXTS:
            self._sequels.clear()
        for position in range(start, len(tokens)):
            if (token := tokens[position]) >= FIRST_IMAGE_TOKEN:
                continue
            for context in _contexts(tokens[max(position - _ORDERS[0], 0) : position]):
                likeliest, votes, varied = self._sequels.get(context, (token, 0, False))
                if likeliest == token:
                    self._sequels[context] = (token, min(votes + 1, 4), varied)
                else:
                    self._sequels[context] = (likeliest, votes - 1, True) if votes > 1 else (token, 1, True)

    def guess(self, tokens: Sequence[int], least_chance: float) -> list[Guess]:
        """A chain of guesses. All but the last are right together with at least that chance, so worth computing."""
        tail, chance, chain = list(tokens[-_ORDERS[0] :]), 1.0, list[Guess]()
        while chance >= least_chance and len(chain) <= _LONGEST_DRAFT:
            context = next((context for context in _contexts(tail) if context in self._sequels), None)
            if context is None:
                return [*chain, Guess(token=-1, kind=(0, 0, False))]
            token, votes, varied = self._sequels[context]
            chain.append(Guess(token=token, kind=(len(context), votes, varied)))
            right, tried = self._records[chain[-1].kind]
            chance *= right / tried
            tail.append(token)
        return chain

    def score(self, guess: Guess, token: int) -> None:
        right, tried = self._records[guess.kind]
        fade = 1 - 1 / _MEMORY
        self._records[guess.kind] = (right * fade + (guess.token == token), tried * fade + 1)


def _contexts(tail: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Longest first."""
    return (tuple(tail[-order:]) for order in _ORDERS if order <= len(tail))
