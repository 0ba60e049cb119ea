"""Users' rows as tasks. Every row is tried in the sandbox when it is loaded."""

import threading
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from drillyard.core.episode import Split, Task
from drillyard.core.errors import InputError
from drillyard.core.seeds import derive
from drillyard.core.textfile import stamp, user_path
from drillyard.envs.code.catalogue import Catalogue, entry
from drillyard.envs.code.grading import suite
from drillyard.envs.code.growth import yardstick
from drillyard.envs.code.layouts import read_problem
from drillyard.envs.code.problems import Problem, Unusable
from drillyard.envs.code.puzzles import Puzzle, given_puzzle, mutants
from drillyard.envs.code.sandbox.pool import CORES, Sandbox
from drillyard.envs.rows import SPLITS, TEXT_FILES, read_rows
from drillyard.envs.skips import report_skips
from drillyard.envs.tables import HUB_NAME, read_tables

VARIANTS = 3

_LOADING = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class Loaded:
    """`skipped` counts rows by reason."""

    catalogue: Catalogue
    rows: int
    skipped: Mapping[str, int]


def load(sandbox: Sandbox, data: str) -> Loaded:
    """Once in a process, unless the file changes."""
    with _LOADING:  # Episodes start on many threads at once.
        return _load(sandbox, data, stamp(Path(data)))


@lru_cache(maxsize=8)
def _load(sandbox: Sandbox, data: str, version: tuple[int, ...]) -> Loaded:
    if not (rows := _rows(data, exists=bool(version))):
        raise InputError(f"data: {data} has no rows.")
    pool = ThreadPoolExecutor(CORES)
    try:
        results = list(pool.map(lambda found: _try(sandbox, *found), rows))
    finally:
        pool.shutdown(cancel_futures=True)
    skips: list[tuple[str, str]] = []
    usable: dict[tuple[str, str | None], list[Puzzle]] = {}
    # Held-out rows come first, so that it is the training copy of a repeated row that goes.
    for (origin, _), result in sorted(zip(rows, results, strict=True), key=lambda pair: not _is_held_out(pair[1])):
        if isinstance(result, str):
            skips.append((result, origin))
        elif usable.setdefault((result[0].suite.problem.solution, result[0].suite.problem.buggy), result) is not result:
            skips.append(("repeats another row", origin))
    advice = "A row needs a description, a solution and tests; or example calls in a chat."
    skipped = report_skips("code", skips, len(rows), f"rows in {data}", advice)
    return Loaded(catalogue=_catalogue(list(usable.values())), rows=len(rows), skipped=skipped)


def _try(sandbox: Sandbox, origin: str, row: Mapping[str, Any]) -> list[Puzzle] | str:
    """The row's puzzles, or why it has none."""
    try:
        problem = read_problem(sandbox, origin, row)
        tests = suite(sandbox, problem)
        if tests.best_constant(range(len(tests.cases))) == len(tests.cases):
            return "a constant answer passes every test"
        measure = yardstick(sandbox, problem) if problem.workload else None
        if problem.buggy:
            puzzles = [given_puzzle(tests, measure, problem.buggy)]
        elif not (puzzles := list(islice(mutants(tests, measure, 1), VARIANTS))):
            return "the tests catch no mutation"
    except Unusable as error:
        return str(error)
    except RecursionError:
        return "nested too deeply"
    # A function that keeps state, or reads the clock, can pass its tests together and fail them apart.
    parts = {part for puzzle in puzzles for part in (puzzle.shown, puzzle.hidden)}
    if any(any(tests.check(problem.solution, part).failures) for part in parts):
        return "the solution's results are not repeatable"
    return puzzles


def _is_held_out(result: list[Puzzle] | str) -> bool:
    return not isinstance(result, str) and result[0].suite.problem.split == "eval"


def _catalogue(families: list[list[Puzzle]]) -> Catalogue:
    problems = [family[0].suite.problem for family in families]
    held_out = _held_out_functions(problems)
    entries, repeats = {}, Counter[str]()
    for problem, family in zip(problems, families, strict=True):
        split: Split = problem.split or ("eval" if problem.function.casefold() in held_out else "train")
        for variant, puzzle in enumerate(family):
            stem = name = problem.id if problem.buggy else f"{problem.id}-{variant}"
            while name in entries:
                repeats[stem] += 1
                name = f"{stem}.{repeats[stem] + 1}"
            content = {"function": problem.function, "code": f"{derive(problem.solution, puzzle.code):016x}"}
            task = Task(
                id=name,
                seed=variant,
                split=split,
                difficulty=problem.difficulty,
                cluster=problem.function,
                data=content,
            )
            entries[name] = entry(task, partial(family.__getitem__, variant))
    return entries


def _held_out_functions(problems: list[Problem]) -> set[str]:
    """A fifth of the names, by hash, so a function is on the same side in every file. Neither side is empty."""
    if marked := {problem.function.casefold() for problem in problems if problem.split == "eval"}:
        return marked
    trained = {problem.function.casefold() for problem in problems if problem.split}
    names = sorted({problem.function.casefold() for problem in problems} - trained, key=lambda n: (derive(n) % 5, n))
    count = max(1, sum(derive(name) % 5 == 0 for name in names))
    return set(names[: count if trained else min(count, len(names) - 1)])


def _rows(data: str, *, exists: bool) -> list[tuple[str, dict[str, Any]]]:
    path = user_path(data) if exists else Path(data)
    suffix = path.suffix.lower()
    hub = None if exists or suffix in (*TEXT_FILES, ".parquet") else HUB_NAME.fullmatch(data)
    if not (exists or hub):
        raise InputError(f"data: there is no file {data:.200}. Give a file, or a Hub data set as OWNER/NAME.")
    if not (hub or path.is_dir() or suffix == ".parquet"):
        return read_rows(path)
    splits = read_tables("data", data)
    divided = len({SPLITS[name] for name in splits if name in SPLITS}) == 2
    return [
        (
            f"{data}, {name} row {number}".replace("  ", " "),
            row | ({"split": name} if divided and name in SPLITS else {}),
        )
        for name, rows in splits.items()
        for number, row in enumerate(rows, 1)
    ]
