"""The `code` environment on data files: how many rows become tasks, and whether their verdicts are right."""

import argparse
import json
import logging
import time

from drillyard.envs.code.data import load
from drillyard.envs.code.sandbox.pool import shared_sandbox


def measure(data: str) -> dict[str, object]:
    start = time.perf_counter()
    loaded = load(shared_sandbox(True), data)
    seconds = time.perf_counter() - start
    started = [entry.start() for entry in loaded.catalogue.values()]
    return {
        "rows": loaded.rows,
        "rows_used": loaded.rows - sum(loaded.skipped.values()),
        "skipped": loaded.skipped,
        "tasks": len(started),
        "held_out": sum(entry.task.split == "eval" for entry in loaded.catalogue.values()),
        "solution_passes": sum(puzzle.grade(puzzle.suite.problem.solution).correct for puzzle, _ in started),
        "buggy_fails": sum(not given.correct for _, given in started),
        "load_seconds": round(seconds, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", help="files or Hub data sets, as `-e data=` takes them")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    logging.getLogger("drillyard").setLevel(logging.ERROR)
    figures = {data: measure(data) for data in arguments.data}
    print(json.dumps(figures) if arguments.json else "\n".join(f"{data}: {found}" for data, found in figures.items()))


if __name__ == "__main__":
    main()
