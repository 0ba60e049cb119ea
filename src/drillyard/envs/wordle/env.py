"""The `wordle` environment: its options, tasks, tool and reward."""

import math
from collections.abc import Sequence
from os import PathLike
from random import Random

from drillyard.core.episode import Split, Task
from drillyard.core.errors import InputError
from drillyard.envs.base import Env, Script
from drillyard.envs.tools import tool
from drillyard.envs.wordle import players
from drillyard.envs.wordle.rules import History, candidates, feedback, fits
from drillyard.envs.wordle.wordfile import LENGTHS, plain
from drillyard.envs.wordle.words import load_lexicon

GUESSES = range(1, 51)
REFUSAL = "You attempted an invalid move"


class Wordle(Env):
    """Find the secret word. Every move spends a guess, legal or not, so a game always ends."""

    system = (
        "Play Wordle. Each letter of your guess gets a mark. G: in place. Y: elsewhere in the word. X: not in it. "
        "Use real words, no repeats."
    )

    def __init__(
        self,
        words: str | PathLike[str] | None = None,
        allowed: str | PathLike[str] | None = None,
        length: int | None = None,
        guesses: int = 6,
    ) -> None:
        self.max_turns = self._guesses = _within("guesses", guesses, GUESSES)
        self.lexicon = load_lexicon(words, allowed, None if length is None else _within("length", length, LENGTHS))

    def tasks(self, split: Split) -> Sequence[Task]:
        return [Task(id=f"wordle-{seed}", seed=seed, split=split) for seed in self.lexicon.splits[split]]

    def reset(self, task: Task) -> str:
        self.secret = self.lexicon.secret(task.split, task.seed)
        self._history: History = ()
        self._left = self._guesses
        self.done = self.solved = False
        return f"Find the {self.lexicon.length}-letter word in {self._guesses} guess{'es' * (self._guesses > 1)}."

    @tool
    def guess(self, word: str) -> str:
        """Guess a word."""
        if self.done:
            return f"{REFUSAL}: the game is over."
        word = plain(word)
        if objection := self._objection(word):
            result = f"{REFUSAL}: {objection}."
        else:
            marks = feedback(self.secret, word)
            self._history += ((word, marks),)
            self.solved, result = word == self.secret, " ".join(marks)
        self._spend()
        if self.done:
            result += "\nYou won." if self.solved else f"\nYou lost. The word was {self.secret}."
        return result

    def malformed(self, error: str) -> None:
        self._spend()

    def reward(self) -> dict[str, float]:
        """The guesses that a winner did not need count as good ones, so drawing a game out never pays."""
        history, spared = self._history, self._left * self.solved
        fitting = sum(fits(word, history[:turn]) for turn, (word, _) in enumerate(history))
        # The last step, from one candidate to none, is the win itself.
        before, after = len(self.lexicon.secrets), len(candidates(self.lexicon, history)) - self.solved
        return {
            "win": 0.7 * self.solved,
            "legal": 0.1 * (len(history) + spared) / self._guesses,
            "consistent": 0.1 * (fitting + spared) / self._guesses,
            "narrowed": 0.1 * (1 - math.log1p(after) / math.log1p(before)),
        }

    def oracle(self) -> Script:
        return players.oracle(self.lexicon)

    def novice(self, rng: Random) -> Script:
        return players.novice(self.lexicon, rng)

    def random(self, rng: Random) -> Script:
        return players.random(self.lexicon, rng)

    def _objection(self, word: str) -> str | None:
        if len(word) != self.lexicon.length:
            return f"not {self.lexicon.length} letters"
        if word not in self.lexicon.allowed:
            return "unknown word"
        return "a repeat" if word in dict(self._history) else None

    def _spend(self) -> None:
        self._left -= 1
        self.done = self.solved or self._left <= 0


def _within(key: str, value: object, limits: range) -> int:
    if type(value) is not int or value not in limits:
        raise InputError(f"{key} must be a whole number from {limits[0]} to {limits[-1]}, not {value!r:.60}.")
    return value
