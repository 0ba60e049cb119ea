"""From hidden states to logits and log-probs, a chunk of nodes at a time."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Head(nn.Module):
    """The output layer with what the model does after it: Granite divides, Cohere multiplies, Gemma soft-caps."""

    def __init__(self, linear: Any, config: Any) -> None:
        super().__init__()
        self.linear = linear
        self.scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self.softcap = getattr(config, "final_logit_softcapping", None)

    def forward(self, hidden: Tensor) -> Tensor:
        """[nodes, width] -> fp32 logits [nodes, vocabulary]."""
        logits = self.linear(hidden).float()
        if self.scale != 1.0:
            logits = logits * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap

    def logprobs(self, hidden: Tensor, nodes: Tensor, tokens: Tensor, temperature: float, chunk: int) -> Tensor:
        """The log-prob of `tokens[i]` after node `nodes[i]`. hidden [nodes, width]; the rest and the result [targets].

        Every node predicts at least one token. Only `chunk` rows of logits exist at a time: the backward pass computes
        each chunk again.
        """
        rows, order = nodes.sort(stable=True)
        counts = torch.bincount(rows // chunk).tolist()
        pieces = [
            checkpoint(self._chunk, states, local, wanted, temperature, use_reentrant=False, preserve_rng_state=False)
            for states, local, wanted in zip(
                hidden.split(chunk), (rows % chunk).split(counts), tokens[order].split(counts), strict=True
            )
        ]
        return torch.cat(pieces)[order.argsort()]

    def _chunk(self, hidden: Tensor, rows: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        return pick_logprobs(self(hidden), rows, tokens, temperature)


def pick_logprobs(logits: Tensor, rows: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """logits [rows, vocabulary] -> the log-prob of `tokens[i]` in row `rows[i]`. Greedy (0) is scored as 1."""
    if temperature not in (0.0, 1.0):
        logits = logits / temperature
    # `gather`, because the backward pass of indexing adds repeated targets in no fixed order.
    return logits.log_softmax(-1).flatten().gather(0, rows * logits.shape[-1] + tokens)
