"""How a step's time and an update's peak memory grow with ten times the episodes, at Qwen3's vocabulary.

The model is narrow and random, so that the vocabulary dominates and episodes share nothing but their task's prompt.
"""

import argparse
import json
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import psutil
from speed.machine import alone
from speed.ours import first_stage
from speed.shaped import save_shaped
from speed.workloads import GROUP_SIZE

from drillyard.engine.model.backends.tree import TreeBackend
from drillyard.training.stage import Batch

SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
SHAPE |= {"num_key_value_heads": 2, "head_dim": 64}


def arbitrary(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(ids[0]) for ids in completion_ids]


def recipe(model: str, tasks: int) -> dict[str, Any]:
    rows = [{"prompt": " ".join(map(str, Random(number).choices(range(10), k=50)))} for number in range(tasks)]
    grpo = {"tasks_per_step": tasks, "group_size": GROUP_SIZE, "max_turn_tokens": 128}
    return {"model": model, "train_dataset": rows, "reward_funcs": arbitrary, "grpo": grpo}


def sample(model: str, tasks: int) -> dict[str, Any]:
    _, stage = first_stage(recipe(model, tasks))
    started = perf_counter()
    return {"batch": stage.gather(1), "seconds": perf_counter() - started}


def update(model: str, batch: Batch, fused: bool) -> dict[str, Any]:
    agent, stage = first_stage(recipe(model, len(batch.groups)))
    if not fused:
        agent.model.backend = TreeBackend()
    loaded, started = psutil.Process().memory_info().rss / 2**30, perf_counter()
    stage.learn(1, batch)
    return {"seconds": perf_counter() - started, "loaded_gib": loaded}


def measure(model: str, tasks: int) -> dict[str, Any]:
    sampled = alone(sample, model, tasks)
    fused, own = (alone(update, model, sampled["batch"], way) for way in (True, False))
    return {
        "episodes": len(sampled["batch"].episodes),
        "step_seconds": sampled["seconds"] + fused["seconds"],
        "loaded_gib": fused["loaded_gib"],
        "update_peak_gib": fused["peak_gib"],
        "unfused_update_peak_gib": own["peak_gib"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, help="A model's config.json. Default: the shape of Qwen3-0.6B.")
    parser.add_argument("--tasks", type=int, default=2, help="Groups of 8 in the smaller step.")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        model = save_shaped(Path(scratch), options.config, **SHAPE)
        small, large = (measure(model, tasks) for tasks in (options.tasks, 10 * options.tasks))
    growth = {key: large[key] / small[key] for key in small}
    if options.json:
        print(json.dumps({"small": small, "large": large, "growth": growth}, indent=2))
    else:
        print("\n".join(f"{key:24} {small[key]:8.2f} {large[key]:8.2f}  x{growth[key]:.2f}" for key in growth))


if __name__ == "__main__":
    main()
