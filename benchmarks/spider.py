"""The `sql` environment on a whole Spider folder: what loads, how fast, who solves it, and hardness."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from drillyard.envs.sql.env import Sql
from drillyard.envs.sql.hardness import analyse
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import SCRIPTED, ScriptedPolicy


def load_seconds(folder: Path) -> float:
    """In a new process, with Python's start and the imports."""
    code = "import sys; from drillyard.envs.sql.env import Sql; Sql(sys.argv[1])"
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", code, folder], check=True, capture_output=True)
    return round(time.perf_counter() - start, 2)


def measure(folder: Path) -> dict[str, object]:
    figures: dict[str, object] = {"load_seconds": load_seconds(folder), "cached_load_seconds": load_seconds(folder)}
    env = Sql(folder)
    train, held_out = env.tasks("train"), env.tasks("eval")
    plays = [(task, seed) for seed, task in enumerate([*train, *held_out])]
    figures |= {"tasks": len(plays), "train": len(train), "eval": len(held_out), "skipped": env.catalog.skipped}
    for player in SCRIPTED:
        scores = [e.score for e in Rollout(make_env=lambda: Sql(folder), policy=ScriptedPolicy(player)).episodes(plays)]
        figures[player] = {"solved": sum(score.solved for score in scores if score), "errors": scores.count(None)}
    if (labels := folder / "train_hardness.json").exists():
        rows, official = (json.loads(file.read_text("utf-8")) for file in (folder / "train_spider.json", labels))
        ours = [(analyse(row["query"]) or [None])[0] for row in rows]
        figures["hardness"] = {"agree": sum(a == b for a, b in zip(ours, official, strict=True)), "rows": len(rows)}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a Spider folder")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        figures = measure(arguments.folder)
    print(json.dumps(figures) if arguments.json else "\n".join(f"{name}: {value}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
