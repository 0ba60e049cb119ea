"""Feedback, and which secrets it leaves possible."""

from collections.abc import Sequence
from functools import lru_cache

from drillyard.envs.wordle.words import Lexicon

# The legal guesses so far, each with its marks: (("eerie", "XXYXG"), ...).
History = tuple[tuple[str, str], ...]


def feedback(secret: str, guess: str) -> str:
    """A mark for each letter. A letter of the secret earns one mark: G first, then Y from the left."""
    spare = [hidden for hidden, letter in zip(secret, guess, strict=True) if hidden != letter]
    marks = ""
    for hidden, letter in zip(secret, guess, strict=True):
        if hidden == letter:
            marks += "G"
        elif letter in spare:
            spare.remove(letter)
            marks += "Y"
        else:
            marks += "X"
    return marks


def fits(word: str, history: History) -> bool:
    """Whether `word`, as the secret, would have given all of this feedback."""
    return all(feedback(word, guess) == marks for guess, marks in history)


@lru_cache(maxsize=4096)
def candidates(lexicon: Lexicon, history: History) -> Sequence[str]:
    """The secrets, of either split, that fit. Games that begin alike share the work."""
    if not history:
        return lexicon.secrets
    return tuple(word for word in candidates(lexicon, history[:-1]) if fits(word, history[-1:]))
