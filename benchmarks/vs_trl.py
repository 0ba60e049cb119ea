"""Whole training steps in Drillyard and in TRL, side by side, on the CPU. docs/performance.md gives the method.

Each run has a process of its own, one at a time, so that each has the machine and its own peak memory.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

from speed.distill import make_teacher
from speed.machine import alone, matrix_rate
from speed.workloads import Workload, make_shallow, warm_up, workloads

# Ample for a process to import TRL and load the model, and for vLLM to start.
START_SECONDS = {"continuous_batching": 15, "vllm": 300}
SPIDER = Path(__file__).parents[2] / "shared" / "data" / "spider"


def with_model(workload: Workload, make: Callable[[Workload, Path], dict[str, Any]], folder: Path) -> Workload:
    """The model is made once."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        alone(make, workload, folder)
    return replace(workload, model=str(folder))


def prepared(name: str, workload: Workload, options: argparse.Namespace) -> Workload:
    cache = options.cache / "quick" if options.quick else options.cache
    if options.model:
        cache, workload = cache / Path(options.model).name, replace(workload, model=options.model)
    if workload.warmup_steps and options.warmup_steps:
        workload = replace(workload, warmup_steps=options.warmup_steps)
    if options.quick:
        workload = with_model(workload.quick(), make_shallow, cache / Path(workload.model).name)
    if workload.teacher:  # The student is `multi_turn`'s, and the teacher is what that was before its warm-up.
        name, workload = "multi_turn", replace(workload, teacher=workload.model)
    if workload.warmup_steps:
        workload = with_model(workload, warm_up, cache / f"{name}-{workload.warmup_steps}")
    if workload.teacher:
        workload = replace(workload, teacher=with_model(workload, make_teacher, cache / "teacher").model)
    tasks, steps = options.tasks or workload.tasks, options.steps or workload.steps
    max_turns = options.max_turns or workload.max_turns
    return replace(workload, tasks=tasks, steps=steps, max_turns=max_turns, four_bit=options.four_bit)


def our_figures(workload: Workload, runs: list[dict[str, Any]], gflops: float) -> dict[str, Any]:
    """The shares of the matrix rate are those of the last step."""
    found = {"drillyard": runs[0]["steps"][0], "drillyard_runs": runs, "matrix_gflops": gflops}
    last = [run["steps"][-1] for run in runs]
    if any(step.get("flat_groups") for run in runs for step in run["steps"]):
        raise SystemExit("A group was flat. Drillyard skips it and TRL does not, so the work is not the same.")
    # The operations of a vision tower, a reference, a teacher and 4-bit weights are not counted.
    if workload.text_grpo and not workload.four_bit:
        found["update_share"] = (
            fmean(s["update_flop"] / (s["seconds"] - s["sampling_seconds"]) for s in last) / gflops / 1e9
        )
        found["sampling_share"] = fmean(s["sampling_flop"] / s["sampling_seconds"] for s in last) / gflops / 1e9
    found["sampled_per_second"] = fmean(s.get("sampled_tokens", 0) / s["sampling_seconds"] for s in last)
    found["trained_per_second"] = fmean(s["update_tokens"] / (s["seconds"] - s["sampling_seconds"]) for s in last)
    return found | {"sharing": last[0]["unshared_tokens"] / last[0]["update_tokens"], "peak": runs[0]["peak_gib"]}


def other_samplers(workload: Workload, to_beat: float) -> dict[str, float | None]:
    """The seconds of TRL's other ways to sample. None for one that fails, or is stopped once it has clearly lost."""
    found: dict[str, float | None] = {}
    for sampler in ["continuous_batching", *["vllm"] * bool(find_spec("vllm"))]:
        try:
            run = alone("speed.theirs:sampling", workload, sampler, seconds=to_beat + START_SECONDS[sampler])
        except SystemExit:
            run = {}
        found[sampler] = run["steps"][0]["sampling_seconds"] if run else None
    return found


def measure(workload: Workload, options: argparse.Namespace) -> dict[str, Any]:
    """A shared machine has slow spells, so Drillyard and the matrix rate are timed both before TRL and after."""
    rates, ours = [alone(matrix_rate)["gflops"]], [alone("speed.ours:run", workload)]
    lean = replace(workload, max_tokens=4) if options.quick else workload  # Which can only lower TRL's peak.
    theirs = {} if options.no_trl else alone("speed.theirs:run", workload, options.trl_batch, lean)
    if theirs and not options.quick:
        rates, ours = [*rates, alone(matrix_rate)["gflops"]], [*ours, alone("speed.ours:run", workload)]
    turns, *_ = [run.pop("turns") for run in ours]
    found = our_figures(workload, ours, fmean(rates))
    if workload.text_grpo and options.llama_server:
        found["llama_server"] = alone("speed.llama:sampling", options.llama_server, workload.model, turns)[
            "sampling_seconds"
        ]
        found["sampling_speedup"] = found["llama_server"] / fmean(run["steps"][-1]["sampling_seconds"] for run in ours)
    if not theirs:
        return found
    if workload.reward and not workload.sees:
        found["same_prompts"] = ours[0]["steps"][0]["prompts"] == theirs["steps"][0]["prompts"]
    if workload.reward:  # Near 1, unless the two played different episodes. Then the speed's ratio misleads.
        tokens = [sum(step["sampled_tokens"] for step in run["steps"]) for run in (ours[0], theirs)]
        found["sampled_token_ratio"] = tokens[0] / tokens[1]
    others, saved = {}, 0.0
    if workload.text_grpo and not options.quick:  # TRL is credited with its fastest way to sample.
        others = other_samplers(workload, generate := theirs["steps"][0]["sampling_seconds"])
        saved = 1 - min([generate, *filter(None, others.values())]) / generate
    for key, (number, step) in zip(("speedup", "later_speedup"), enumerate(theirs["steps"]), strict=False):
        seconds = step["seconds"] - saved * step.get("sampling_seconds", 0)
        found[key] = seconds / fmean(run["steps"][number]["seconds"] for run in ours)
    peaks = {"drillyard": ours[0]["peak_gib"], "trl": theirs["peak_gib"], "trl_lean": theirs["lean_peak_gib"]}
    found["memory_ratio"] = peaks["drillyard"] / peaks["trl_lean"]
    if not options.quick:
        peaks["drillyard_lean"] = alone("speed.ours:run", workload, True)["peak_gib"]
        found["lean_memory_ratio"] = peaks["drillyard_lean"] / peaks["trl_lean"]
    return found | {"peak_gib": peaks, "trl": theirs["steps"][0], "trl_run": theirs, "trl_samplers": others}


def show(name: str, result: dict[str, Any]) -> str:
    runs = [("drillyard", run) for run in result["drillyard_runs"]] + [("trl", result.get("trl_run", {"steps": []}))]
    rows = [(f"{label} step {n}", step) for label, run in runs for n, step in enumerate(run["steps"], 1)]
    rows += [(key, result[key]) for key in ("peak_gib", "trl_samplers") if result.get(key)]
    return "\n".join([f"{name}: {_figures(result)}", *(f"  {label}: {_figures(row)}" for label, row in rows)])


def _figures(row: dict[str, Any]) -> str:
    shown = {key: value for key, value in row.items() if isinstance(value, int | float | None) and "_flop" not in key}
    return ", ".join(f"{key} {value and round(value, 3)}" for key, value in shown.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=list(workloads("")), help="Default: all.")
    parser.add_argument("--quick", action="store_true", help="One short group, on a seventh of the model's layers.")
    parser.add_argument("--model", help="Another text model than SmolLM2-135M-Instruct.")
    parser.add_argument("--warmup-steps", type=int, help="A larger model learns the calls in fewer.")
    parser.add_argument("--four-bit", action="store_true", help="With compute.load_in_4bit. It implies --no-trl.")
    parser.add_argument("--tasks", type=int, help="Groups in a step. Default: 2.")
    parser.add_argument("--max-turns", type=int, help="In a timed episode with tools. Default: 6.")
    parser.add_argument("--steps", type=int, choices=(1, 2), help="Default: 2, but 1 for distill.")
    parser.add_argument("--trl-batch", type=int, choices=(1, 2, 4, 8), default=4, help="Episodes in a pass of TRL's.")
    parser.add_argument("--no-trl", action="store_true", help="Time only Drillyard, once.")
    parser.add_argument("--spider", type=Path, default=SPIDER, help="That data set's folder.")
    parser.add_argument("--llama-server", default=shutil.which("llama-server"), help="Default: the one on the PATH.")
    parser.add_argument("--cache", type=Path, default=Path("runs/benchmark"), help="Where warmed models are kept.")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    options.no_trl |= options.four_bit
    known, results = workloads(str(options.spider.absolute())), {}
    for name in options.workload or known:
        if name == "spider" and not options.spider.is_dir():
            print("spider: skipped. Give the data set's folder with --spider.", file=sys.stderr)
            continue
        results[name] = measure(prepared(name, known[name], options), options)
        print(show(name, results[name]), file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        print(json.dumps(results, indent=2))
    if unlike := [name for name, result in results.items() if not result.get("same_prompts", True)]:
        raise SystemExit(f"In {', '.join(unlike)} the two trainers had different prompts, so the work is not the same.")


if __name__ == "__main__":
    main()
