"""Rows as training and held-out tasks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from drillyard.core.episode import Split, Task
from drillyard.core.held_out import choose_held_out
from drillyard.core.seeds import derive
from drillyard.envs.base import Env
from drillyard.interop.datasets import Row, canonical

Tasks = dict[Split, Sequence[Task]]


def seeded_tasks(row: Row) -> Tasks:
    """For an environment that makes up its own problems: tasks that differ only by seed."""
    splits: tuple[Split, ...] = ("train", "eval")
    return {split: [replace(task, data=row) for task in Env().tasks(split)] for split in splits}


def row_tasks(rows: Sequence[Row], split: Split) -> list[Task]:
    """Numbered from 1. A seed comes from the row's content and differs among repeats; NumPy accepts it."""
    repeats: Counter[str] = Counter()
    tasks = []
    for number, row in enumerate(rows, 1):
        repeats[content := canonical(row)] += 1
        name = f"row-{number}" if split == "train" else f"eval-row-{number}"
        tasks.append(Task(id=name, seed=derive(content, repeats[content]) % 2**31, split=split, data=row))
    return tasks


def hold_out(tasks: Sequence[Task], seed: int, *, by_prompt: bool) -> Tasks:
    """Repeats of a row stay on one side. So, with `by_prompt`, do rows that differ only outside their prompt."""
    keys = [_content(task, by_prompt) for task in tasks]
    held = choose_held_out(keys, seed) if len(set(keys)) > 1 else set()
    return {
        "train": [task for task, key in zip(tasks, keys, strict=True) if key not in held],
        "eval": [replace(task, split="eval") for task, key in zip(tasks, keys, strict=True) if key in held],
    }


def _content(task: Task, by_prompt: bool) -> str:
    return canonical(task.data["prompt"] if by_prompt else task.data)
