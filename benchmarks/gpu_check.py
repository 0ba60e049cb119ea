"""Run the GPU tests, see a reward rise, and time the fast paths against the plain ones. Nothing is downloaded.

It prints a Markdown table, and exits with 1 if a check fails. For the timings, a random model replays fixed `ops`
episodes: each turn is sampled for as many tokens as the novice wrote, and the update is on the novice's own tokens.
"""

import argparse
import asyncio
import gc
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
from speed.shaped import save_shaped

import drillyard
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

ROOT = Path(__file__).resolve().parents[1]
LEAST_GAIN = 0.1
# Its head is as wide as a GPU's kernels need.
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 2000, "head_dim": 64}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}

# What was checked, its result, and whether it passed.
Row = tuple[str, str, bool]


@dataclass(frozen=True, kw_only=True)
class Timing:
    seconds: float
    peak_gib: float | None

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s" + (f" ({self.peak_gib:.1f} GiB)" if self.peak_gib else "")


def fixed_episodes(agent: Agent, tasks: int) -> list[Sample]:
    groups = Rollout(make_env=Ops, policy=ScriptedPolicy("novice")).groups(Ops().tasks("train")[:tasks], 8, seed=0)
    written = [agent.chat.dialogue(e.tools, None).demonstration(e.messages()) for g in groups for e in g.episodes]
    return [
        Sample(tokens=tuple(tokens), targets=tuple(place for place, mine in enumerate(own) if mine))
        for tokens, own in written
    ]


def sample_turns(agent: Agent, episodes: Sequence[Sample], *, mixed: bool = False) -> None:
    """With `mixed` temperatures the sampler waits for each token, as it does under a grammar."""

    async def replay(seed: int, episode: Sample) -> None:
        sampling = Sampling(temperature=0.9 if mixed and seed % 2 else 1.0)
        own = set(episode.targets)
        starts, ends = sorted(own - {place + 1 for place in own}), sorted({place + 1 for place in own} - own)
        for start, end in zip(starts, ends, strict=True):
            prompt = episode.tokens[:start]
            request = Request(tokens=prompt, max_tokens=end - start, stop_ids=set(), seed=seed, sampling=sampling)
            await agent.sampler.sample(request)

    async def together() -> None:
        await asyncio.gather(*(replay(seed, episode) for seed, episode in enumerate(episodes)))

    wait_for(together())
    agent.sampler.release()


def update(agent: Agent, episodes: Sequence[Sample]) -> None:
    for part in passes(agent.model, episodes):
        torch.cat([scores.logprobs for scores in part.values()]).mean().backward()
    agent.model.module.zero_grad()


WORK = {"Sampling": sample_turns, "Sampling at mixed temperatures": partial(sample_turns, mixed=True), "Update": update}


def timed(agent: Agent, work: Callable[[Agent, Sequence[Sample]], None], episodes: Sequence[Sample]) -> Timing:
    """On a GPU the work is done twice. The first time compiles kernels and captures graphs, and is not counted."""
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
    return Timing(seconds=perf_counter() - started, peak_gib=peak)


def timings(model: str, device: str, tasks: int) -> Iterator[Row]:
    def measured(path: str) -> tuple[Row, dict[str, Timing]]:
        recipe = load_recipe({"model": model, "env": "ops", "compute": {"device": device, "path": path}})
        agent = Agent.load(resolve(recipe).agent)
        episodes, loaded = fixed_episodes(agent, tasks), agent.model
        facts = f"{loaded.backend.describe(loaded)}; {str(loaded.dtype).removeprefix('torch.')}"
        found = {name: timed(agent, work, episodes) for name, work in WORK.items()}
        return ("Backend", facts, loaded.backend.name != "plain"), found

    backend, fast = measured("auto")
    gc.collect()  # Or the first model would count in the second's peak.
    _, plain = measured("plain")
    yield backend
    for name in WORK:
        yield name, f"{fast[name]} against {plain[name]} plain: {plain[name].seconds / fast[name].seconds:.1f}x", True


def gpu_tests(device: str) -> Row:
    """In a process of their own, so that a kernel that crashes costs only this row."""
    files = [file for file in ROOT.glob("tests/**/test_*.py") if b"pytest.mark.gpu" in file.read_bytes()]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--color=no", *map(str, files)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | hidden, stdout=subprocess.PIPE, text=True)
    print(done.stdout, file=sys.stderr)
    return "GPU tests", done.stdout.strip().rpartition("\n")[2], done.returncode == 0


def learning(folder: Path, device: str, learning_rate: float = 0.02) -> Row:
    """GRPO pays a small random model for lower-case letters. Its held-out reward must rise, beyond the noise."""
    recipe = {
        "model": save_shaped(folder / "model", initializer_range=0.15, tie_word_embeddings=False, **SMALL),
        "env": f"{ROOT}/tests/toys.py:Letters",
        "check": False,  # It would warn that random words are lower-case too.
        "warmup": {"steps": 0},
        "grpo": {"steps": 25, "tasks_per_step": 4, "max_turn_tokens": 6, "learning_rate": learning_rate},
        "eval": {"episodes": 40, "temperature": 1},
    }
    first, last = drillyard.train(recipe, out=folder / "run", compute={"device": device}).summary["stages"]
    rewards = f"{first['reward']['mean']:.2f} to {last['reward']['mean']:.2f} in {last['seconds']:.0f} s"
    return "Held-out reward under GRPO", rewards, last["gain"]["reward"]["low"] > LEAST_GAIN


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, help="A model's config.json to time. Default: Qwen3-0.6B's shape.")
    parser.add_argument("--small", action="store_true", help="Time a tiny model on one task, as suits a CPU.")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args(arguments)
    started, device = perf_counter(), options.device
    with TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        rows = [gpu_tests(device), learning(Path(scratch), device)]
        model = save_shaped(Path(scratch, "timed"), options.config, **SMALL if options.small else {})
        rows += timings(model, device, tasks=1 if options.small else 4)
    on_cuda = torch.cuda.is_available() and device.startswith(("auto", "cuda"))
    machine = torch.cuda.get_device_name(None if device == "auto" else device) if on_cuda else "No CUDA device"
    print(f"| Check | {machine}, torch {torch.__version__} |\n|---|---|")
    for name, result, passed in [*rows, ("In all", f"{perf_counter() - started:.0f} s", True)]:
        print(f"| {name} | {'' if passed else '**Failed:** '}{result} |")
    return 0 if all(passed for *_, passed in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
