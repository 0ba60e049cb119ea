"""Picking tokens from logits, with randomness that depends only on an episode's seed and the position."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from drillyard.core.errors import RunError
from drillyard.core.tokenset import TokenSet
from drillyard.engine.model.head import masked
from drillyard.engine.samplers.base import Sampling

_WIDTH = 256


def choose(
    logits: Tensor,
    rows: Sequence[int],
    seeds: Sequence[int],
    positions: Sequence[int],
    sampling: Sampling,
    allowed: Sequence[TokenSet | None] = (),
) -> tuple[list[int], list[float], list[TokenSet | None]]:
    """For each draw `i`, from row `rows[i]` of logits [rows, vocabulary]: a token, its log-prob and its set.

    `allowed` has a set for each row of `logits`, or is empty.
    """
    noise = exponentials(seeds, positions, logits.shape[-1]).to(logits.device)
    tokens, logprobs, kept = pick(masked(logits, allowed), torch.tensor(rows, device=logits.device), noise, sampling)
    require_finite(logprobs.sum().item())
    sets = kept_sets(kept) if kept is not None else allowed or [None] * len(logits)
    return tokens.tolist(), logprobs.tolist(), [sets[row] for row in rows]


def kept_sets(kept: Tensor) -> list[TokenSet]:
    return [TokenSet.from_bits(bits.tobytes()) for bits in kept.cpu().numpy()]


def pick(logits: Tensor, rows: Tensor, noise: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor, Tensor | None]:
    """`choose` on the device, with its `exponentials` given. Last come the bits of what truncation kept of each row.

    A draw is two exponential races: among slices of the vocabulary, then within the winner. That needs few random
    numbers and, unlike a running sum, almost never turns on the rounding that differs from one batch to another.
    """
    if sampling.temperature not in (0.0, 1.0):
        logits = logits / sampling.temperature
    probabilities, bits = logits.softmax(-1), None
    if sampling.temperature == 0.0:
        tokens = logits.argmax(-1)[rows]
    else:
        if sampling.truncates:
            probabilities = _truncate(probabilities, sampling)
        if padding := -probabilities.shape[-1] % _WIDTH:
            probabilities = functional.pad(probabilities, (0, padding))
        if sampling.truncates:
            places = torch.arange(8, dtype=torch.uint8, device=logits.device)
            bits = ((probabilities > 0).unflatten(-1, (-1, 8)).byte() << places).sum(-1, dtype=torch.uint8)
        slices = probabilities.unflatten(-1, (-1, _WIDTH))
        winner = (slices.sum(-1)[rows] / noise[:, _WIDTH:]).argmax(-1)
        tokens = winner * _WIDTH + (slices[rows, winner] / noise[:, :_WIDTH]).argmax(-1)
    tokens = tokens.clamp(max=logits.shape[-1] - 1)
    return tokens, probabilities[rows, tokens].log(), bits


def require_finite(logprob: float) -> None:
    if not math.isfinite(logprob):
        raise RunError("The model's logits are not finite. Lower the learning rate, or use a wider compute.dtype.")


def _truncate(probabilities: Tensor, sampling: Sampling) -> Tensor:
    """Zero all but the top k, then all but the fewest of those that hold `top_p` of their mass, and rescale."""
    best, tokens = probabilities.topk(min(sampling.top_k or probabilities.shape[-1], probabilities.shape[-1]))
    if sampling.top_p < 1.0:
        best = best * (best.cumsum(-1) - best < sampling.top_p * best.sum(-1, keepdim=True))
    return torch.zeros_like(probabilities).scatter_(-1, tokens, best / best.sum(-1, keepdim=True))


def exponentials(seeds: Sequence[int], positions: Sequence[int], vocabulary: int) -> Tensor:
    """[draws, width] unit exponentials from a counter, by the SplitMix64 finaliser."""
    count = _WIDTH + math.ceil(vocabulary / _WIDTH)
    counters = (np.array(positions, dtype=np.uint64)[:, None] << np.uint64(20)) + np.arange(count, dtype=np.uint64)
    bits = _mix(_mix(np.array(seeds, dtype=np.uint64))[:, None] + counters * np.uint64(0x9E3779B97F4A7C15))
    return torch.from_numpy(-np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)).float()


def _mix(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
