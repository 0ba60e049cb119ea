"""Log-probs under a frozen output layer, in one sweep of the vocabulary that also finds their gradient."""

from typing import Any

import torch
from torch import Tensor

from drillyard.engine.model.fused.decoder import FusedDecoder
from drillyard.engine.model.fused.wavefront import sweep, tile_count
from drillyard.engine.model.head import Allowed, exclusions

_SLICE = 1024
# Not infinite, since a whole slice may be ruled out.
_RULED_OUT = -1e30


def frozen_logprobs(
    hidden: Tensor,
    weight: Tensor,
    rows: Tensor,
    tokens: Tensor,
    decoder: FusedDecoder,
    allowed: Allowed,
) -> Tensor:
    """hidden [nodes, width], weight [vocabulary, width] -> the log-prob of `tokens[i]` after node `rows[i]`."""
    picked = torch.linalg.vecdot(hidden.index_select(0, rows), weight[tokens])
    totals = _LogSumExp.apply(hidden, weight, torch.is_grad_enabled(), decoder, allowed)
    return picked - totals.index_select(0, rows)


class _LogSumExp(torch.autograd.Function):
    """Of each node's logits. Its gradient, the mean row of `weight` under their softmax, is all that is kept."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        with_gradient: bool,
        decoder: FusedDecoder,
        allowed: Allowed,
    ) -> Tensor:
        peaks = hidden.new_full((len(hidden), 1), -torch.inf)
        totals, means = torch.zeros_like(peaks), torch.zeros_like(hidden)
        outside, sets = exclusions(allowed, len(weight), hidden.device) if any(allowed) else (None, peaks)
        wholes = hidden, peaks, totals, means, sets, hidden.new_empty(len(hidden), _SLICE)
        tiles = list(zip(*(whole.tensor_split(tile_count(len(hidden))) for whole in wholes), strict=True))
        slices, matrix = weight.detach().split(_SLICE), decoder.head.linears.matrix

        def work(tile: int, number: int) -> None:
            (states, peak, total, mean, own_sets, room), words = tiles[tile], slices[number]
            own = slice(number * _SLICE, (number + 1) * _SLICE)
            logits = matrix.outputs(own.start, own.stop).multiply(states, room[:, : len(words)])
            if outside is not None:
                logits.masked_fill_(outside[:, own][own_sets], _RULED_OUT)
            higher = torch.maximum(peak, logits.amax(1, keepdim=True))
            shrink, odds = (peak - higher).exp_(), logits.sub_(higher).clamp_(min=-60).exp_()  # Denormals are slow.
            peak.copy_(higher)
            total.mul_(shrink).add_(odds.sum(1, keepdim=True))
            if with_gradient:
                decoder.kernels.products.add_product(mean.mul_(shrink), odds, words)

        sweep(len(tiles), len(slices), work)
        context.save_for_backward(means.div_(totals))
        return (peaks + totals.log())[:, 0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient[:, None] * context.saved_tensors[0], None, None, None, None
