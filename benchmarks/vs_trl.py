"""Whole training steps in Drillyard and in TRL, side by side, on the CPU. docs/performance.md gives the method.

Each step runs in a process of its own, one at a time, so that each has the machine and its own peak memory.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import median
from typing import Any

from speed.machine import alone, matrix_rate
from speed.workloads import WORKLOADS

# Ample for a process to import TRL and load the model.
START_SECONDS = 30
RATES = ("matrix_gflops", "threads", "update_share", "sampling_share")


def prepare(name: str, cache: Path) -> dict[str, Any]:
    return {"model": WORKLOADS[name].model(cache)}


def our_step(name: str, model: str, tasks: int) -> dict[str, Any]:
    from speed.ours import step

    return step(WORKLOADS[name], model, tasks)


def trl_step(name: str, model: str, tasks: int, micro_batch: int, continuous_batching: bool) -> dict[str, Any]:
    from speed.theirs import step

    return step(WORKLOADS[name], model, tasks, micro_batch, continuous_batching=continuous_batching)


def our_rated_step(name: str, model: str, tasks: int) -> dict[str, Any]:
    # A shared machine's rate drifts by a tenth within a minute, so it is taken on both sides of the step.
    before, ours, after = alone(matrix_rate), alone(our_step, name, model, tasks), alone(matrix_rate)
    if ours.get("flat_groups"):
        raise SystemExit(f"{name} had a flat group, which Drillyard skips and TRL does not. The work is not the same.")
    if not WORKLOADS[name].text_grpo:  # The operations of a vision tower or a reference pass are not counted.
        return ours
    flops = (before["gflops"] + after["gflops"]) / 2 * 1e9
    return ours | {
        "matrix_gflops": flops / 1e9,
        "threads": before["threads"],
        "update_share": ours["update_flop"] / (ours["seconds"] - ours["sampling_seconds"]) / flops,
        "sampling_share": ours["sampling_flop"] / ours["sampling_seconds"] / flops,
    }


def summary(steps: list[dict[str, Any]]) -> dict[str, Any]:
    """Each rate is a median, and `drillyard` is the step of the median time."""
    rates = {key: median(step[key] for step in steps) for key in RATES if key in steps[0]}
    middle = sorted(steps, key=lambda step: step["seconds"])[len(steps) // 2]
    return rates | {"drillyard": middle, "drillyard_steps": steps}


def measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    """Drillyard's step is short enough to fall in one slow spell, so it is timed before, between and after TRL's."""
    work = name, alone(prepare, name, options.cache)["model"], options.tasks
    first = our_rated_step(*work)
    if options.no_trl:
        return summary([first])
    theirs, second = alone(trl_step, *work, options.trl_batch, False), our_rated_step(*work)
    # TRL gets the faster of its two ways to sample. The second is stopped once it has clearly lost.
    batching = None
    if WORKLOADS[name].text_grpo:  # It takes no images.
        patience = theirs["sampling_seconds"] + START_SECONDS
        batching = alone(trl_step, *work, options.trl_batch, True, seconds=patience).get("sampling_seconds")
    saved = max(theirs["sampling_seconds"] - batching, 0) if batching else 0
    result = summary([first, second, our_rated_step(*work)])
    ratios = {
        "speedup": (theirs["seconds"] - saved) / result["drillyard"]["seconds"],
        "memory_ratio": result["drillyard"]["peak_gib"] / theirs["peak_gib"],
    }
    return ratios | result | {"trl": theirs, "trl_continuous_batching_seconds": batching}


def show(name: str, result: dict[str, Any]) -> str:
    runs = [("drillyard", step) for step in result["drillyard_steps"]]
    runs += [("trl", result["trl"])] if "trl" in result else []
    return "\n".join([f"{name}: {_figures(result)}", *(f"  {label}: {_figures(run)}" for label, run in runs)])


def _figures(row: dict[str, Any]) -> str:
    shown = {key: value for key, value in row.items() if isinstance(value, int | float) and not key.endswith("flop")}
    return ", ".join(f"{key} {round(value, 3)}" for key, value in shown.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=list(WORKLOADS), help="Default: all.")
    parser.add_argument("--tasks", type=int, default=2, help="Groups in a step. With more, a run may pass an hour.")
    parser.add_argument("--trl-batch", type=int, choices=(1, 2, 4, 8), default=4, help="Episodes in a pass of TRL's.")
    parser.add_argument("--no-trl", action="store_true", help="Time only Drillyard, once.")
    parser.add_argument("--cache", type=Path, default=Path("runs/benchmark"), help="Where the warmed model is kept.")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = {}
    for name in options.workload or WORKLOADS:
        results[name] = measure(name, options)
        print(show(name, results[name]), file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
