"""Which episodes an evaluation plays."""

from collections.abc import Sequence
from itertools import cycle, islice
from random import Random
from typing import Literal

from drillyard.core.episode import Task
from drillyard.core.seeds import derive


def choose_plays(tasks: Sequence[Task], episodes: int | Literal["all"], seed: int) -> list[tuple[Task, int]]:
    """(task, player's seed) for each episode, the same for every policy. Tasks repeat only once all are used."""
    shuffled = Random(derive(seed, "eval")).sample(tasks, len(tasks))
    chosen = islice(cycle(shuffled), len(tasks) if episodes == "all" else episodes)
    return [(task, derive(seed, "eval", index)) for index, task in enumerate(chosen)]
