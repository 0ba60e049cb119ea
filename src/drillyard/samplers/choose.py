"""Picking tokens from logits, with randomness that depends only on an episode's seed and the position."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from drillyard.errors import RunError
from drillyard.samplers.base import Sampling

_WIDTH = 256


def choose(
    logits: Tensor, rows: Sequence[int], seeds: Sequence[int], positions: Sequence[int], sampling: Sampling
) -> tuple[list[int], list[float]]:
    """A token and its log-prob for each draw `i`, from row `rows[i]` of logits [rows, vocabulary].

    A draw is two exponential races: among slices of the vocabulary, then within the winner. That needs few random
    numbers and, unlike a running sum, almost never turns on the rounding that differs from one batch to another.
    """
    index = torch.tensor(rows, device=logits.device)
    if sampling.temperature not in (0.0, 1.0):
        logits = logits / sampling.temperature
    probabilities = logits.softmax(-1)
    if sampling.temperature == 0.0:
        tokens = logits.argmax(-1)[index]
    else:
        kept = _truncate(probabilities, sampling)
        if padding := -kept.shape[-1] % _WIDTH:
            kept = functional.pad(kept, (0, padding))
        slices = kept.unflatten(-1, (-1, _WIDTH))
        clocks = _exponentials(seeds, positions, _WIDTH + slices.shape[1]).to(logits.device)
        winner = (slices.sum(-1)[index] / clocks[:, _WIDTH:]).argmax(-1)
        tokens = winner * _WIDTH + (slices[index, winner] / clocks[:, :_WIDTH]).argmax(-1)
    logprobs = probabilities[index, tokens.clamp(max=logits.shape[-1] - 1)].log()
    if not logprobs.isfinite().all():
        raise RunError("The model's logits are not finite. Lower the learning rate, or use a wider compute.dtype.")
    return tokens.tolist(), logprobs.tolist()


def _truncate(probabilities: Tensor, sampling: Sampling) -> Tensor:
    """Zero all but the top k, then all but the fewest of those that hold `top_p` of their mass."""
    if not sampling.top_k and sampling.top_p >= 1.0:
        return probabilities
    best, tokens = probabilities.topk(min(sampling.top_k or probabilities.shape[-1], probabilities.shape[-1]))
    if sampling.top_p < 1.0:
        best = best * (best.cumsum(-1) - best < sampling.top_p * best.sum(-1, keepdim=True))
    return torch.zeros_like(probabilities).scatter_(-1, tokens, best)


def _exponentials(seeds: Sequence[int], positions: Sequence[int], count: int) -> Tensor:
    """[draws, count] unit exponentials from a counter, by the SplitMix64 finaliser."""
    counters = (np.array(positions, dtype=np.uint64)[:, None] << np.uint64(20)) + np.arange(count, dtype=np.uint64)
    bits = _mix(_mix(np.array(seeds, dtype=np.uint64))[:, None] + counters * np.uint64(0x9E3779B97F4A7C15))
    return torch.from_numpy(-np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)).float()


def _mix(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
