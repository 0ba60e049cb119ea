"""The words of a game: which may be guessed, which may be the secret, and which secrets are held out."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from stat import S_ISREG

from drillyard.core.episode import Split
from drillyard.core.errors import InputError
from drillyard.core.seeds import derive
from drillyard.core.textfile import stamp, user_path
from drillyard.envs.wordle.wordfile import MAX_BYTES, read_words

BUILT_IN_LENGTHS = range(4, 9)

_SEEDS = 10**15  # Every JSON reader holds these exactly.
_HELD_OUT_BELOW = _SEEDS // 5


@dataclass(frozen=True, kw_only=True, eq=False)
class Lexicon:
    """`allowed` includes `secrets`. `splits` holds each split's secrets by their task's seed."""

    length: int
    allowed: frozenset[str]
    secrets: tuple[str, ...]
    splits: Mapping[Split, Mapping[int, str]]

    def secret(self, split: Split, seed: int) -> str:
        """Any seed gives a word, and only ever one of that split."""
        pool = self.splits[split]
        return pool.get(seed) or list(pool.values())[seed % len(pool)]


@dataclass(frozen=True, kw_only=True)
class _File:
    """One version of a file, as a key for the cache."""

    path: Path
    stamp: tuple[int, ...]


def load_lexicon(words: object, allowed: object, length: int | None) -> Lexicon:
    """`words` and `allowed` are the options of those names. A file is read again only when it has changed."""
    return _load(_file("words", words), _file("allowed", allowed), length)


def _file(key: str, name: object) -> _File | None:
    if name is None:
        return None
    if not (name and isinstance(name, str | os.PathLike)):
        raise InputError(f"{key} must be the path of a file with one word on each line, not {name!r:.60}.")
    path = Path(name)
    try:
        status = user_path(path).stat()
    except OSError as error:
        raise InputError(f"Cannot read {key} from {path}: {error.strerror}.") from error
    if not S_ISREG(status.st_mode):
        raise InputError(f"{key}: {path} is not a regular file. Give a file with one word on each line.")
    if status.st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES // 10**6} MB, the limit for a word list. Shorten it.")
    return _File(path=path, stamp=stamp(path))


@lru_cache(maxsize=16)
def _load(words: _File | None, allowed: _File | None, length: int | None) -> Lexicon:
    secrets = read_words(words.path, length) if words else _built_in("secrets", length or 5)
    if not secrets:
        raise InputError(
            f"The built-in words have {BUILT_IN_LENGTHS[0]} to {BUILT_IN_LENGTHS[-1]} letters, and length is {length}. "
            "Give a file of your own as `words`."
        )
    length = len(next(iter(secrets)))
    others = read_words(allowed.path, length) if allowed else _built_in("allowed", length)
    return Lexicon(length=length, allowed=secrets | others, secrets=tuple(sorted(secrets)), splits=_split(secrets))


def _built_in(name: str, length: int) -> frozenset[str]:
    text = (files("drillyard.envs.wordle") / "data" / f"{name}.txt").read_text(encoding="ascii")
    return frozenset(word for word in text.split() if len(word) == length)


def _split(secrets: frozenset[str]) -> dict[Split, Mapping[int, str]]:
    """A word's hash is its task's seed and picks its side, so a word is the same task in every list.

    A short list still gets a word on each side. A list of one has it on both, and so cannot be trained on.
    """
    seeded = sorted((derive("wordle", word) % _SEEDS, word) for word in secrets)
    held_out = max(1, min(sum(seed < _HELD_OUT_BELOW for seed, _ in seeded), len(seeded) - 1))
    return {"eval": dict(seeded[:held_out]), "train": dict(seeded[held_out:] or seeded)}
