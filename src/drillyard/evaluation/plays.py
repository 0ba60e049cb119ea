"""Which episodes an evaluation plays."""

from collections.abc import Sequence
from itertools import cycle, groupby, islice
from random import Random
from typing import Literal

from drillyard.core.episode import MixedTask, Task
from drillyard.core.errors import InputError, suggest
from drillyard.core.seeds import derive


def choose_plays(tasks: Sequence[Task], episodes: int | Literal["all"], seed: int) -> list[tuple[Task, int]]:
    """(task, player's seed) for each episode, the same for every policy. Tasks repeat only once all are used.

    Each environment of a mixture gets `episodes`, and they are those that it would get alone.
    """
    by_env = groupby(tasks, lambda task: task.env if isinstance(task, MixedTask) else "")
    return [
        play for _, own in by_env for play in _plays(list({task.id: task for task in own}.values()), episodes, seed)
    ]


def check_key(tasks: Sequence[Task], key: str | None, option: str) -> None:
    """Refuse to break figures down by a key that no task has. `option` is where the user gave it."""
    if key is not None and all(task.value_of(key) is None for task in tasks):
        names = {str(name) for task in tasks for name in (*task.data, "difficulty") if task.value_of(name) is not None}
        advice = suggest(key, names) if names else "Their `data` is empty."
        raise InputError(f"{option}: none of the {len(tasks)} tasks to evaluate has a value for {key!r}. {advice}")


def _plays(tasks: Sequence[Task], episodes: int | Literal["all"], seed: int) -> list[tuple[Task, int]]:
    shuffled = Random(derive(seed, "eval")).sample(tasks, len(tasks))
    chosen = islice(cycle(shuffled), len(tasks) if episodes == "all" else episodes)
    return [(task, derive(seed, "eval", index)) for index, task in enumerate(chosen)]
