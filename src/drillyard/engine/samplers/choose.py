"""Picking tokens from logits, with randomness that depends only on an episode's seed and the position."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from drillyard.core.errors import RunError
from drillyard.core.tokenset import TokenSet
from drillyard.engine.kernels.head import masked
from drillyard.engine.samplers.base import Sampling

_WIDTH = 256


def choose(
    logits: Tensor,
    rows: Sequence[int],
    seeds: Sequence[int],
    positions: Sequence[int],
    samplings: Sequence[Sampling],
    allowed: Sequence[TokenSet | None] = (),
) -> tuple[list[int], list[float], list[TokenSet | None]]:
    """For each draw `i`, from row `rows[i]` of logits [rows, vocabulary]: a token, its log-prob and its set.

    `seeds`, `positions` and `samplings` have an entry for each draw.
    `allowed` has a set for each row of `logits`, or is empty.
    """
    noise = exponentials(seeds, positions, logits.shape[-1]).to(logits.device)
    logits = masked(logits, allowed)
    tokens, logprobs, sets = [0] * len(rows), [0.0] * len(rows), [allowed[row] if allowed else None for row in rows]
    for sampling in set(samplings):
        draws = [draw for draw, own in enumerate(samplings) if own == sampling]
        needed, places = np.unique([rows[draw] for draw in draws], return_inverse=True)
        part = logits if len(needed) == len(logits) else logits[needed.tolist()]
        picked, scores, kept = pick(part, torch.from_numpy(places).to(logits.device), noise[draws], sampling)
        require_finite(scores.sum().item())
        truncated = None if kept is None else kept_sets(kept)
        for draw, place, token, score in zip(draws, places, picked.tolist(), scores.tolist(), strict=True):
            tokens[draw], logprobs[draw] = token, score
            if truncated:
                sets[draw] = truncated[place]
    return tokens, logprobs, sets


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
        enough = (sampling.top_p * best.sum(-1, keepdim=True)).clamp(min=1e-30)  # The likeliest always stays.
        best = best * (best.cumsum(-1) - best < enough)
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
