"""An environment of verifiers (pip install 'verifiers<0.4'), which runs its own loop and its own rubric.

drillyard train examples/lookup.toml --set env=examples/prime.py:rollout --set env_args.name=ITS_NAME
"""

from functools import cache

import verifiers

load = cache(verifiers.load_environment)


async def rollout(task, base_url: str, name: str) -> float:
    """The last tenth of its rows is held out."""
    rows = (env := load(name)).get_dataset()
    cut = len(rows) * 9 // 10
    row = rows[task.seed % cut if task.split == "train" else cut + task.seed % (len(rows) - cut)]
    output = await env.run_rollout(row, verifiers.ClientConfig(api_base_url=base_url), "any", {})
    if output.get("error"):
        raise RuntimeError(output["error"])
    return output["reward"]
