"""Scripted players. They know the word lists and read the feedback; none is given the secret or its split."""

import threading
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from random import Random

from drillyard.envs.base import Script
from drillyard.envs.wordle.rules import History, candidates, feedback
from drillyard.envs.wordle.words import Lexicon

_SHORTLIST = 30
_SEARCHING = threading.Lock()


def oracle(lexicon: Lexicon) -> Script:
    """Guesses the possible secret that tells the others apart best."""

    def choose(history: History) -> str:
        with _SEARCHING:  # Games start together, and each would otherwise search for the same opening.
            return _best(lexicon, history)

    return _play(choose)


def novice(lexicon: Lexicon, rng: Random) -> Script:
    """One time in three it uses all the feedback. Otherwise it only keeps the last guess's G letters."""

    def choose(history: History) -> str:
        if not history or rng.random() < 1 / 3:
            return rng.choice(candidates(lexicon, history))
        kept = [(place, letter) for place, letter in enumerate(history[-1][0]) if history[-1][1][place] == "G"]
        tried = dict(history)
        fresh = (word for word in lexicon.secrets if word not in tried)
        return rng.choice([word for word in fresh if all(word[place] == letter for place, letter in kept)])

    return _play(choose)


def random(lexicon: Lexicon, rng: Random) -> Script:
    """Legal words, whatever the feedback."""
    words = sorted(lexicon.allowed)
    while words:
        yield "guess", {"word": words.pop(rng.randrange(len(words)))}


def _play(choose: Callable[[History], str]) -> Script:
    history: History = ()
    while True:
        word = choose(history)
        result = yield "guess", {"word": word}
        history += ((word, "".join(result.split()[: len(word)])),)


@lru_cache(maxsize=4096)
def _best(lexicon: Lexicon, history: History) -> str:
    """Only the words with the commonest letters are tried against the whole field, which keeps the work linear."""
    field = candidates(lexicon, history)
    holding = Counter(letter for word in field for letter in set(word))
    shortlist = sorted(field, key=lambda word: -sum(holding[letter] for letter in set(word)))[:_SHORTLIST]
    return max(shortlist, key=lambda guess: len({feedback(secret, guess) for secret in field}))
