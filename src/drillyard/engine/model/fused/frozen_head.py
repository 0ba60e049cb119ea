"""Log-probs under a frozen output layer, in one sweep of the vocabulary that also finds their gradient."""

from typing import Any

import torch
from torch import Tensor

from drillyard.engine.kernels.head import Allowed, exclusions
from drillyard.engine.kernels.products import Weights
from drillyard.engine.model.fused.wavefront import sweep, tile_count

_SLICE = 1024
# Not infinite, since a whole slice may be ruled out.
_RULED_OUT = -1e30


def frozen_logprobs(
    weights: Weights, hidden: Tensor, rows: Tensor, tokens: Tensor, temperature: float, _: int, allowed: Allowed
) -> Tensor:
    """`Head.logprobs`, for a head that is these `weights` and nothing more."""
    hidden = hidden / (temperature or 1.0)
    picked = torch.linalg.vecdot(hidden.index_select(0, rows), weights.rows(tokens))
    return picked - _LogSumExp.apply(hidden, weights, torch.is_grad_enabled(), allowed).index_select(0, rows)


class _LogSumExp(torch.autograd.Function):
    """Of each node's logits. Its gradient, the mean row of `weights` under their softmax, is all that is kept."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weights: Weights, with_gradient: bool, allowed: Allowed) -> Tensor:
        peaks = hidden.new_full((len(hidden), 1), -torch.inf)
        totals, means = torch.zeros_like(peaks), torch.zeros_like(hidden)
        outside, sets = exclusions(allowed, weights.outputs, hidden.device) if any(allowed) else (None, peaks)
        wholes = hidden, peaks, totals, means, sets, hidden.new_empty(len(hidden), _SLICE)
        tiles = list(zip(*(whole.tensor_split(tile_count(len(hidden))) for whole in wholes), strict=True))
        slices = [weights.slice(start, start + _SLICE) for start in range(0, weights.outputs, _SLICE)]

        def work(tile: int, number: int) -> None:
            (states, peak, total, mean, own_sets, room), words = tiles[tile], slices[number]
            logits = words.multiply(states, room[:, : words.outputs])
            if outside is not None:
                logits.masked_fill_(outside[:, number * _SLICE : (number + 1) * _SLICE][own_sets], _RULED_OUT)
            higher = torch.maximum(peak, logits.amax(1, keepdim=True))
            shrink, odds = (peak - higher).exp_(), logits.sub_(higher).clamp_(min=-60).exp_()  # Denormals are slow.
            peak.copy_(higher)
            total.mul_(shrink).add_(odds.sum(1, keepdim=True))
            if with_gradient:
                words.add_back(odds, mean.mul_(shrink))

        sweep(len(tiles), len(slices), work)
        context.save_for_backward(means.div_(totals))
        return (peaks + totals.log())[:, 0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient[:, None] * context.saved_tensors[0], None, None, None
