"""An environment of verifiers (pip install 'verifiers<0.4'), which runs its own loop and its own rubric.

VERIFIERS_ENV=ITS_NAME drillyard train examples/lookup.toml --set env=examples/prime.py:rollout
"""

import os

import verifiers

ENV = verifiers.load_environment(os.environ["VERIFIERS_ENV"])  # Here, since that needs the main thread.


async def rollout(task, base_url: str) -> float:
    """The last tenth of its rows is held out."""
    rows = ENV.get_dataset()
    cut = len(rows) * 9 // 10
    row = rows[task.seed % cut if task.split == "train" else cut + task.seed % (len(rows) - cut)]
    output = await ENV.run_rollout(row, verifiers.ClientConfig(api_base_url=base_url), "any", {})
    if output.get("error"):
        raise RuntimeError(output["error"])
    return output["reward"]
