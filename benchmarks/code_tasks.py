"""Whether every built-in function of the `code` environment gives all its tasks. Exits 1 if one is faulty."""

import sys
from concurrent.futures import ThreadPoolExecutor

from drillyard.envs.code.catalogue import Entry, built_in, built_in_problems
from drillyard.envs.code.sandbox.pool import CORES, shared_sandbox


def is_sound(entry: Entry) -> bool:
    """The given code is right but too slow, or fails a hidden test and an example that the model is shown."""
    try:
        puzzle, given = entry.start()
    except IndexError:  # The function has too few mutants that fail.
        return False
    if entry.task.id.endswith("-slow"):
        return given.correct and not given.efficient
    return given.passed < len(puzzle.hidden) and bool(given.error_log) and "hidden" not in given.error_log


def check_tasks(function: str) -> tuple[int, list[str]]:
    """How many tasks the function has, and the ids of the faulty ones."""
    entries = [entry for entry in built_in(shared_sandbox(True)).values() if entry.task.cluster == function]
    return len(entries), [entry.task.id for entry in entries if not is_sound(entry)]


def main() -> None:
    built_in(shared_sandbox(True))  # So that the threads share one sandbox and one catalogue.
    with ThreadPoolExecutor(CORES) as pool:
        results = list(pool.map(check_tasks, (problem.function for problem in built_in_problems())))
    faulty = [name for _, names in results for name in names]
    print(f"{sum(count for count, _ in results)} tasks of {len(results)} functions, {len(faulty)} faulty", *faulty)
    sys.exit(bool(faulty))


if __name__ == "__main__":
    main()
