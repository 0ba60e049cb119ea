"""A model's distribution over the next token, and the KL from another's. Only a chunk of logits exists at a time."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from drillyard.engine.kernels.head import Head

# The log-prob of what cannot happen. Not infinite, so that it may be multiplied by its probability of 0.
_NEVER = -1e30
# One minus a sum of fp32 probabilities is rounding error below this, and may be negative.
_LEAST_REST = 1e-6


@dataclass(frozen=True, kw_only=True)
class Distribution:
    """At each of some positions. Either `values` are hidden states, which `head` turns into the whole vocabulary's
    logits, or they are [positions, k + 1]: the log-probs of the k likeliest `tokens`, and of all the others together.
    """

    values: Tensor
    temperature: float
    head: Head | None = None
    tokens: Tensor | None = None

    @staticmethod
    def from_top(logprobs: Tensor, tokens: Tensor) -> "Distribution":
        """From only the k likeliest tokens, at temperature 1. Both are [positions, k]."""
        rest = (1 - logprobs.double().exp().sum(1, keepdim=True)).clamp(min=_LEAST_REST).log()
        return Distribution(values=torch.cat([logprobs, rest], 1).float(), temperature=1.0, tokens=tokens)

    def at(self, positions: Tensor | slice) -> "Distribution":
        tokens = None if self.tokens is None else self.tokens[positions]
        return replace(self, values=self.values[positions], tokens=tokens)

    @staticmethod
    def join(parts: "list[Distribution]") -> "Distribution":
        tokens = [part.tokens for part in parts if part.tokens is not None]
        values = torch.cat([part.values for part in parts])
        return replace(parts[0], values=values, tokens=torch.cat(tokens) if tokens else None)


@torch.no_grad()
def distribution(head: Head, states: Tensor, top_k: int, temperature: float, chunk: int) -> Distribution:
    """A `top_k` of 0 keeps the whole vocabulary."""
    if not top_k:
        return Distribution(values=states.detach(), temperature=temperature, head=head)
    parts = []
    for rows in states.split(chunk):
        logprobs = _logprobs(head, rows, temperature)
        tokens = logprobs.topk(min(top_k, logprobs.shape[1])).indices
        parts.append(Distribution(values=_with_the_rest(logprobs, tokens), temperature=temperature, tokens=tokens))
    return Distribution.join(parts)


def reverse_kl(head: Head, states: Tensor, teacher: Distribution, chunk: int) -> Tensor:
    """KL(the student's distribution || the teacher's) for each row of `states`. Going back, chunks are computed again.

    Both are at the teacher's temperature. It may have more logits than the student, who gives those no probability.
    """

    def of_chunk(rows: Tensor, own: Distribution) -> Tensor:
        logprobs = _logprobs(head, rows, own.temperature)
        if own.tokens is None:
            assert own.head is not None
            with torch.no_grad():
                wanted = _logprobs(own.head, own.values, own.temperature)[:, : logprobs.shape[1]]
        else:
            logprobs, wanted = _with_the_rest(logprobs, own.tokens), own.values
        return (logprobs.exp() * (logprobs - wanted)).sum(1)

    chunks = (slice(start, start + chunk) for start in range(0, len(states), chunk))
    return torch.cat(
        [checkpoint(of_chunk, states[c], teacher.at(c), use_reentrant=False, preserve_rng_state=False) for c in chunks]
    )


def _logprobs(head: Head, states: Tensor, temperature: float) -> Tensor:
    """Greedy (0) is scored as 1."""
    return (head(states) if temperature in (0.0, 1.0) else head(states) / temperature).log_softmax(1)


def _with_the_rest(logprobs: Tensor, tokens: Tensor) -> Tensor:
    """[rows, vocabulary] -> [rows, k + 1]: those of `tokens`, then that of all the others."""
    logprobs, tokens = functional.pad(logprobs, (0, 1), value=_NEVER), tokens.clamp(max=logprobs.shape[1])
    return torch.cat([logprobs.gather(1, tokens), logprobs.scatter(1, tokens, _NEVER).logsumexp(1, keepdim=True)], 1)
