"""A set of token ids, kept small: an episode holds one for each token that was not drawn from the whole vocabulary."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

# Up to this many, a set is stored as its ids, and the head computes only their rows.
FEW = 128

# Ids from here on stand for the positions of images. They are read, and never written.
FIRST_IMAGE_TOKEN = 1 << 32


@dataclass(frozen=True)
class TokenSet:
    """`data` is the ascending ids as int32 where they are few, and otherwise a bit for each token."""

    size: int
    data: bytes

    @classmethod
    def of(cls, ids: Iterable[int]) -> "TokenSet":
        """For at most `FEW` ids."""
        ordered = sorted(ids)
        return cls(len(ordered), np.array(ordered, np.int32).tobytes())

    @staticmethod
    @lru_cache(maxsize=256)  # The same wide set comes up at every token of a string.
    def from_bits(bits: bytes) -> "TokenSet":
        """Token `i` is bit `i % 8` of byte `i // 8`."""
        ids = np.flatnonzero(_unpacked(bits))
        return TokenSet.of(ids) if len(ids) <= FEW else TokenSet(len(ids), bits)

    @property
    def few(self) -> bool:
        return self.size <= FEW

    def ids(self) -> np.ndarray:
        return np.frombuffer(self.data, np.int32) if self.few else np.flatnonzero(_unpacked(self.data))

    def mask(self, vocabulary: int) -> np.ndarray:
        if not self.few:
            return _unpacked(self.data, vocabulary)
        mask = np.zeros(vocabulary, bool)
        mask[self.ids()] = True
        return mask

    def __contains__(self, token: int) -> bool:
        if self.few:
            return token in self.ids()
        return 0 <= token < 8 * len(self.data) and bool(self.data[token // 8] >> token % 8 & 1)


def _unpacked(bits: bytes, count: int | None = None) -> np.ndarray:
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=count, bitorder="little").view(bool)
