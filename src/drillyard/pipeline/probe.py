"""What a token costs on this machine, from a few seconds of training passes and sampling that change no weight."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

import torch

from drillyard.core.background import wait_for
from drillyard.engine.agent import Agent
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.passes import passes
from drillyard.engine.model.sample import Sample
from drillyard.engine.samplers.base import Request, Sampling
from drillyard.engine.tree import TokenTree
from drillyard.pipeline.peak_memory import held_bytes

# A CPU is near its full speed with this many tokens in a pass. An accelerator is given a whole step.
_CPU_TOKENS = 256
_ROWS = 24
# So that the rows soon differ, and share nothing but their prompt.
_HOT = Sampling(temperature=4.0)


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Seconds for a token to be `trained` on, `read` by the sampler or `written` by it, and for each of its passes.

    A token in a training pass holds `activation_bytes`. The probe's own pass had `tokens`.
    """

    trained: float
    read: float
    written: float
    each_pass: float
    activation_bytes: float
    tokens: int


def measure_costs(agent: Agent, samples: Sequence[Sample]) -> Costs:
    model, on_cpu = agent.model, agent.model.device.type == "cpu"
    enough = (n for n in range(1, len(samples)) if on_cpu and distinct_tokens(samples[:n]) >= _CPU_TOKENS)
    samples = samples[: next(enough, None)]
    tokens, first = distinct_tokens(samples), samples[0]
    prompt = first.tokens[: first.targets[0]]
    length = min(5 if on_cpu else 33, len(first.tokens) - len(prompt))

    def sampling(prompts: Sequence[Sequence[int]], count: int) -> float:
        requests = [
            Request(tokens=own, max_tokens=count, stop_ids=frozenset(), seed=seed, sampling=_HOT)
            for seed, own in enumerate(prompts, len(prompts))
        ]

        async def together() -> None:
            await asyncio.gather(*map(agent.sampler.sample, requests))

        return _seconds(lambda: wait_for(together()))

    for _ in range(1 if on_cpu else 2):  # An accelerator compiles its kernels the first time.
        read = sampling([sample.inputs for sample in samples], 1)
        alone, many = (sampling([prompt] * rows, length) / max(length - 1, 1) for rows in (1, _ROWS))
        agent.sampler.release()
    written = max(many - alone, 0) / (_ROWS - 1)
    held = model.within_memory(lambda: _train(model, samples))  # This also touches its memory, which is slow once.
    return Costs(
        trained=_seconds(lambda: model.within_memory(lambda: _train(model, samples))) / tokens,
        read=read / tokens,
        written=written,
        each_pass=max(alone - written, 0),
        activation_bytes=held / min(tokens, max(model.budget.tokens, len(first.inputs))),
        tokens=tokens,
    )


def distinct_tokens(samples: Sequence[Sample]) -> int:
    """A beginning that several share counts once."""
    tree = TokenTree()
    return sum(tree.extend([], sample.inputs) for sample in samples)


def _train(model: LanguageModel, samples: Sequence[Sample]) -> int:
    """Compute a gradient and drop it. Return the bytes that the first forward pass came to hold."""
    before, held = held_bytes(model.device), []
    for scores in passes(model, samples):
        held.append(held_bytes(model.device) - before)
        torch.cat([each.logprobs for each in scores.values()]).mean().backward()
    for weight in model.trainable().values():
        if weight.grad is not None:
            weight.grad.sum().item()  # It waits for the device.
        weight.grad = None
    return max(held[0], 0)


def _seconds(work: Callable[[], object]) -> float:
    started = perf_counter()
    work()
    return perf_counter() - started
