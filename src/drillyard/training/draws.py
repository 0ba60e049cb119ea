"""Which items a step gets."""

from collections.abc import Sequence
from functools import lru_cache
from random import Random
from typing import TypeVar

from drillyard.core.seeds import derive

T = TypeVar("T")


def draw(items: Sequence[T], start: int, count: int, seed: int) -> list[T]:
    """Positions `start` onward of an endless order that uses every item once, shuffled, before it repeats any."""
    places = (divmod(position, len(items)) for position in range(start, start + count))
    return [items[_order(len(items), derive(seed, epoch))[place]] for epoch, place in places]


@lru_cache(maxsize=4)
def _order(size: int, seed: int) -> list[int]:
    return Random(seed).sample(range(size), size)
