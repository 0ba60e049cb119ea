"""Tasks, each with a way to get its puzzle; and the built-in ones."""

import threading
import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from itertools import islice
from typing import TypeVar

from drillyard.core.episode import Task
from drillyard.envs.code.grading import suite
from drillyard.envs.code.growth import yardstick
from drillyard.envs.code.problems import Problem
from drillyard.envs.code.puzzles import Grade, Puzzle, given_puzzle, mutants
from drillyard.envs.code.sandbox.pool import Sandbox

T = TypeVar("T")

VARIANTS = 5


@dataclass(frozen=True, kw_only=True)
class Entry:
    """`start` gives the puzzle and the grade of its own code. It works them out once."""

    task: Task
    start: Callable[[], tuple[Puzzle, Grade]]


Catalogue = Mapping[str, Entry]


def once(function: Callable[[], T]) -> Callable[[], T]:
    """Like `cache`, but the episodes of a group, which all ask at once, wait for the first."""
    lock, cached = threading.Lock(), cache(function)

    def call() -> T:
        with lock:
            return cached()

    return call


def entry(task: Task, get_puzzle: Callable[[], Puzzle]) -> Entry:
    def start() -> tuple[Puzzle, Grade]:
        puzzle = get_puzzle()
        return puzzle, puzzle.grade(puzzle.code)

    return Entry(task=task, start=once(start))


def built_in_problems() -> Iterator[Problem]:
    for name, difficulty in (("short", "easy"), ("long", "medium"), ("slow", "hard")):
        text = (files(__package__) / "functions" / f"{name}.toml").read_text(encoding="utf-8")
        for function, fields in tomllib.loads(text).items():
            tests = tuple(f"assert {function}{case}" for case in fields.pop("tests"))
            yield Problem(id=function, function=function, tests=tests, difficulty=difficulty, **fields)


@cache
def built_in(sandbox: Sandbox) -> Catalogue:
    """Listing runs nothing. A function's mutants are tried when one of its tasks is first played."""
    entries = []
    for problem in built_in_problems():
        families = {"easy": {"easy": 1}, "medium": {"medium": 1, "hard": 2}, "hard": {"hard": 1}}[problem.difficulty]
        for level, bugs in families.items():
            family = once(partial(_family, sandbox, problem, bugs))
            for variant, name in enumerate([*map(str, range(VARIANTS)), *(["slow"] if problem.buggy else [])]):
                task = Task(
                    id=f"{level}-{problem.id}-{name}",
                    seed=variant,
                    split=problem.split or "train",
                    difficulty=level,
                    cluster=problem.function,
                    data={"function": problem.function},
                )
                entries.append(entry(task, partial(_member, family, variant)))
    return {found.task.id: found for found in entries}


def _family(sandbox: Sandbox, problem: Problem, bugs: int) -> list[Puzzle]:
    tests = suite(sandbox, problem)
    measure = yardstick(sandbox, problem) if problem.workload else None
    slow = [given_puzzle(tests, measure, problem.buggy)] if problem.buggy else []
    return [*islice(mutants(tests, measure, bugs), VARIANTS), *slow]


def _member(family: Callable[[], list[Puzzle]], variant: int) -> Puzzle:
    return family()[variant]
