"""Which items a step gets."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from random import Random
from typing import TypeVar

from drillyard.core.episode import Task
from drillyard.core.seeds import derive

T = TypeVar("T")

# Enough to pay for a shared prompt once, and few enough that a step still sees several different ones.
_SIDE_BY_SIDE = 6


def draw(items: Sequence[T], start: int, count: int, seed: int, classes: tuple[int, ...] = ()) -> list[T]:
    """Positions `start` onward of an endless order that uses every item once, shuffled, before it repeats any.

    Given each item's class, the order is stratified: any stretch of it has the classes in about their true shares.
    """
    places = (divmod(position, len(items)) for position in range(start, start + count))
    return [items[_order(len(items), derive(seed, epoch), classes)[place]] for epoch, place in places]


def draw_tasks(tasks: Sequence[Task], start: int, count: int, seed: int) -> list[Task]:
    """As `draw`, but tasks whose data has the same `shared_prefix` come a few at a time, a cluster's together.

    Their prompts begin alike, and a step's token tree computes that beginning once.
    """
    if not any("shared_prefix" in task.data for task in tasks):
        return draw(tasks, start, count, seed)
    kin = tuple((str(task.data.get("shared_prefix", task.id)), task.cluster or task.id) for task in tasks)
    places = [divmod(position, len(tasks)) for position in range(start, start + count)]
    orders = {epoch: _order_by_prefix(kin, derive(seed, epoch)) for epoch in {epoch for epoch, _ in places}}
    return [tasks[orders[epoch][place]] for epoch, place in places]


@lru_cache(maxsize=4)
def _order(size: int, seed: int, classes: tuple[int, ...]) -> list[int]:
    order = Random(seed).sample(range(size), size)
    if not classes:
        return order
    sizes, seen, places = Counter(classes), Counter[int](), {}
    for index in order:
        places[index] = (seen[classes[index]] + 0.5) / sizes[classes[index]]
        seen[classes[index]] += 1
    return sorted(order, key=places.__getitem__)


@lru_cache(maxsize=4)
def _order_by_prefix(kin: tuple[tuple[str, str], ...], seed: int) -> list[int]:
    """`kin` has each task's prefix and cluster."""
    rng, runs = Random(seed), []
    prefixes: dict[str, dict[str, list[int]]] = {}
    for index, (prefix, cluster) in enumerate(kin):
        prefixes.setdefault(prefix, {}).setdefault(cluster, []).append(index)
    for clusters in prefixes.values():
        indices = list(chain(*rng.sample(list(clusters.values()), len(clusters))))
        runs += [indices[at : at + _SIDE_BY_SIDE] for at in range(0, len(indices), _SIDE_BY_SIDE)]
    rng.shuffle(runs)
    return list(chain(*runs))
