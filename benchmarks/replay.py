"""The fast paths against the plain ones on any device, with no download and no TRL.

A random model of Qwen3's shape replays fixed `ops` episodes: each turn is sampled for as many tokens as the novice
wrote, and the update is on the novice's own tokens.
"""

import argparse
import asyncio
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
from speed.shaped import save_shaped

from drillyard.core.background import wait_for
from drillyard.engine.agent import Agent
from drillyard.engine.model.passes import passes
from drillyard.engine.model.sample import Sample
from drillyard.engine.samplers.base import Request, Sampling
from drillyard.envs.ops.env import Ops
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.parts import resolve
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy


def fixed_episodes(agent: Agent, tasks: int) -> list[Sample]:
    groups = Rollout(make_env=Ops, policy=ScriptedPolicy("novice")).groups(Ops().tasks("train")[:tasks], 8, seed=0)
    written = [agent.chat.dialogue(e.tools, None).demonstration(e.messages()) for g in groups for e in g.episodes]
    return [
        Sample(tokens=tuple(tokens), targets=tuple(place for place, mine in enumerate(own) if mine))
        for tokens, own in written
    ]


def sample_turns(agent: Agent, episodes: Sequence[Sample]) -> None:
    async def replay(seed: int, episode: Sample) -> None:
        own = set(episode.targets)
        starts, ends = sorted(own - {place + 1 for place in own}), sorted({place + 1 for place in own} - own)
        for start, end in zip(starts, ends, strict=True):
            prompt = episode.tokens[:start]
            request = Request(tokens=prompt, max_tokens=end - start, stop_ids=set(), seed=seed, sampling=Sampling())
            await agent.sampler.sample(request)

    async def together() -> None:
        await asyncio.gather(*(replay(seed, episode) for seed, episode in enumerate(episodes)))

    wait_for(together())
    agent.sampler.release()


def update(agent: Agent, episodes: Sequence[Sample]) -> None:
    for part in passes(agent.model, episodes):
        torch.cat([scores.logprobs for scores in part.values()]).mean().backward()
    agent.model.module.zero_grad()


def timed(agent: Agent, work: Callable[[Agent, Sequence[Sample]], None], episodes: Sequence[Sample]) -> dict[str, Any]:
    """On a GPU the work is done twice, and the first time, which compiles kernels, is not counted."""
    on_cuda = agent.model.device.type == "cuda"
    if on_cuda:
        agent.model.within_memory(lambda: work(agent, episodes))
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    started = perf_counter()
    work(agent, episodes)
    if on_cuda:
        torch.cuda.synchronize()
    peak = torch.cuda.max_memory_allocated() / 2**30 if on_cuda else None
    return {"seconds": perf_counter() - started, "peak_gib": peak}


def measure(model: str, device: str, path: str, tasks: int) -> dict[str, Any]:
    compute = {"device": device, "path": path}
    agent = Agent.load(resolve(load_recipe({"model": model, "env": "ops", "compute": compute})).agent)
    episodes = fixed_episodes(agent, tasks)
    facts = {"device": str(agent.model.device), "dtype": str(agent.model.dtype)}
    facts["backend"] = agent.model.backend.describe(agent.model)
    return facts | {"sampling": timed(agent, sample_turns, episodes), "update": timed(agent, update, episodes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, help="A model's config.json. Default: the shape of Qwen3-0.6B.")
    parser.add_argument("--layers", type=int, help="Fewer than the config's, for a quick run on a CPU.")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tasks", type=int, default=4, help="Groups of 8.")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        changes = {"num_hidden_layers": options.layers} if options.layers else {}
        model = save_shaped(Path(scratch), options.config, **changes)
        tree, plain = (measure(model, options.device, path, options.tasks) for path in ("auto", "plain"))
    speedups = {part: plain[part]["seconds"] / tree[part]["seconds"] for part in ("sampling", "update")}
    if options.json:
        print(json.dumps({"speedup": speedups, "tree": tree, "plain": plain}, indent=2))
    else:
        for part, ratio in speedups.items():
            print(f"{part}: {tree[part]['seconds']:.2f} s against {plain[part]['seconds']:.2f} s, {ratio:.1f}x")


if __name__ == "__main__":
    main()
