"""How many small submissions the `code` environment grades in a second, with the sandbox on."""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

from drillyard.envs.code.env import Code
from drillyard.envs.code.sandbox.pool import CORES


def measure(submissions: int) -> dict[str, object]:
    """Every submission is correct, so it goes through both the example and the hidden tests. No grade is cached."""
    episodes = []
    for task in islice(cycle(Code(difficulty="easy,medium").tasks("train")), submissions):
        env = Code()
        env.reset(task)
        episodes.append((env, next(env.oracle())))
    start = time.perf_counter()
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(lambda episode: episode[0].reply(episode[1]), episodes))
    seconds = time.perf_counter() - start
    return {
        "cores": CORES,
        "submissions": submissions,
        "solved": sum(env.solved for env, _ in episodes),
        "seconds": round(seconds, 2),
        "per_second": round(submissions / seconds, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--submissions", type=int, default=270)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    figures = measure(arguments.submissions)
    print(json.dumps(figures) if arguments.json else "\n".join(f"{name}: {value}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
