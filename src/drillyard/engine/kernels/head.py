"""From hidden states to logits and log-probs, a chunk of nodes at a time."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from drillyard.core.tokenset import TokenSet

# The tokens that each row of logits is normalised over. None, or no entries at all, stands for the whole vocabulary.
Allowed = Sequence[TokenSet | None]


class Head(nn.Module):
    """The output layer with what the model does after it: Granite divides, Cohere multiplies, Gemma soft-caps."""

    def __init__(self, linear: Any, config: Any) -> None:
        super().__init__()
        self.linear = linear
        self.scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self.softcap = getattr(config, "final_logit_softcapping", None)

    @property
    def vocabulary(self) -> int:
        return self.linear.out_features

    @property
    def is_one_matrix(self) -> bool:
        """It has no bias or adapter, and is not quantised or sliced. It may be packed for the C kernels."""
        linear = self.linear
        return isinstance(linear, nn.Linear) and type(linear.weight) is nn.Parameter and linear.bias is None

    @property
    def is_plain(self) -> bool:
        """It is one matrix in torch's own layer, so its weight is [vocabulary, width]."""
        return self.is_one_matrix and type(self.linear) is nn.Linear

    def forward(self, hidden: Tensor, columns: Tensor | None = None) -> Tensor:
        """[nodes, width] -> fp32 logits [nodes, vocabulary], or only those of the tokens in `columns`."""
        linear = self.linear
        if columns is None:
            logits = linear(hidden).float()
        elif self.is_plain:
            logits = nn.functional.linear(hidden, linear.weight.index_select(0, columns)).float()
        else:
            logits = linear(hidden).index_select(1, columns).float()
        if self.scale != 1.0:
            logits = logits * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap

    def logprobs(
        self, hidden: Tensor, nodes: Tensor, tokens: Tensor, temperature: float, chunk: int, allowed: Allowed = ()
    ) -> Tensor:
        """The log-prob of `tokens[i]` after node `nodes[i]`. hidden [nodes, width]; the rest and the result [targets].

        Every node predicts at least one token. Only `chunk` rows of logits exist at a time: the backward pass computes
        each chunk again.
        """
        rows, order = nodes.sort(stable=True)
        counts = torch.bincount(rows // chunk).tolist()
        parts = zip(hidden.split(chunk), (rows % chunk).split(counts), tokens[order].split(counts), strict=True)
        pieces = [
            checkpoint(
                self._chunk,
                *part,
                temperature,
                allowed[number * chunk : (number + 1) * chunk],
                use_reentrant=False,
                preserve_rng_state=False,
            )
            for number, part in enumerate(parts)
        ]
        return torch.cat(pieces)[order.argsort()]

    def _chunk(self, hidden: Tensor, rows: Tensor, tokens: Tensor, temperature: float, allowed: Allowed) -> Tensor:
        few = [among for among in allowed if among and among.few]
        if len(few) < len(hidden):
            return pick_logprobs(masked(self(hidden), allowed), rows, tokens, temperature)
        columns = union(few, hidden.device)
        ids = columns.cpu().numpy()
        outside = torch.from_numpy(np.stack([np.isin(ids, among.ids(), invert=True) for among in few]))
        logits = self(hidden, columns).masked_fill(outside.to(hidden.device), -torch.inf)
        return pick_logprobs(logits, rows, torch.searchsorted(columns, tokens), temperature)


def union(sets: Iterable[TokenSet], device: torch.device) -> Tensor:
    """Their ids, ascending."""
    return torch.from_numpy(np.unique(np.concatenate([among.ids() for among in set(sets)]))).long().to(device)


def exclusions(allowed: Allowed, vocabulary: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """True on the tokens outside each distinct set, [sets, vocabulary], and the set of each row."""
    numbers = {among: number for number, among in enumerate(dict.fromkeys(allowed))}
    outside = np.stack([~among.mask(vocabulary) if among else np.zeros(vocabulary, bool) for among in numbers])
    return torch.from_numpy(outside).to(device), torch.tensor([numbers[among] for among in allowed], device=device)


def masked(logits: Tensor, allowed: Allowed) -> Tensor:
    if not any(allowed):
        return logits
    outside, sets = exclusions(allowed, logits.shape[-1], logits.device)
    return logits.masked_fill(outside[sets], -torch.inf)


def pick_logprobs(logits: Tensor, rows: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """logits [rows, vocabulary] -> the log-prob of `tokens[i]` in row `rows[i]`. Greedy (0) is scored as 1."""
    if temperature not in (0.0, 1.0):
        logits = logits / temperature
    # `gather`, because the backward pass of indexing adds repeated targets in no fixed order.
    return logits.log_softmax(-1).flatten().gather(0, rows * logits.shape[-1] + tokens)
