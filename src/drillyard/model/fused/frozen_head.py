"""Log-probs under a frozen output layer, in one sweep of the vocabulary that also finds their gradient."""

from typing import Any

import torch
from torch import Tensor

_TILE = 1 << 20


def frozen_logprobs(hidden: Tensor, weight: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
    """hidden [nodes, width], weight [vocabulary, width] -> the log-prob of `tokens[i]` after node `rows[i]`."""
    picked = torch.linalg.vecdot(hidden.index_select(0, rows), weight[tokens])
    return picked - _LogSumExp.apply(hidden, weight, torch.is_grad_enabled()).index_select(0, rows)


class _LogSumExp(torch.autograd.Function):
    """Of each node's logits. Its gradient, the mean row of `weight` under their softmax, is all that is kept."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, with_gradient: bool) -> Tensor:
        peak = hidden.new_full((len(hidden), 1), -torch.inf)
        total, mean = torch.zeros_like(peak), torch.zeros_like(hidden)
        for tile in weight.split(min(max(_TILE // len(hidden), 256), 2048)):
            logits = hidden @ tile.T
            before, peak = peak, torch.maximum(peak, logits.amax(1, keepdim=True))
            shrink, odds = (before - peak).exp_(), logits.sub_(peak).clamp_(min=-60).exp_()  # Denormals are slow.
            total.mul_(shrink).add_(odds.sum(1, keepdim=True))
            if with_gradient:
                mean.mul_(shrink).addmm_(odds, tile)
        context.save_for_backward(mean.div_(total))
        return (peak + total.log())[:, 0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient[:, None] * context.saved_tensors[0], None, None
