"""Log-probs from hidden states in one kernel: the product, scale, soft-cap, temperature, mask and softmax.

Going forward no logit is stored. Going back it writes their gradient for a chunk of rows, which torch multiplies out.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from drillyard.engine.kernels.head import Allowed, Head, exclusions

_ROWS, _TOKENS = 64, 128


def logprobs(
    head: Head, hidden: Tensor, nodes: Tensor, tokens: Tensor, temperature: float, chunk: int, allowed: Allowed
) -> Tensor:
    """`Head.logprobs` for a head that `is_plain`, in the type of `hidden`."""
    distinct, places = torch.unique(nodes * head.vocabulary + tokens, return_inverse=True)
    nodes, tokens = distinct // head.vocabulary, distinct % head.vocabulary
    outside, sets = exclusions(allowed, head.vocabulary, hidden.device) if any(allowed) else (None, None)
    numbers = float(head.scale), float(head.softcap or 0), 1 / (temperature or 1.0)
    states, weight = hidden.index_select(0, nodes), head.linear.weight.to(hidden.dtype).contiguous()
    found = _Logprobs.apply(states, weight, tokens, outside, nodes if sets is None else sets[nodes], numbers, chunk)
    return found.index_select(0, places)


def options(width: int, size: int, *, masked: bool, capped: bool, back: bool) -> dict[str, Any]:
    """For numbers of `size` bytes."""
    tiles = {"ROWS": _ROWS, "TOKENS": _TOKENS, "DEPTH": 64 // size, "num_stages": 3, "num_warps": 8}
    return {"WIDTH": width, "MASKED": masked, "CAPPED": capped, "BACK": back} | tiles


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        tokens: Tensor,
        outside: Tensor | None,
        sets: Tensor,
        numbers: tuple[float, float, float],
        chunk: int,
    ) -> Tensor:
        tiles = hidden.new_empty((len(hidden), triton.cdiv(len(weight), _TOKENS)), dtype=torch.float32)
        picked = tiles.new_empty(len(hidden))
        _launch(weight, outside, numbers, hidden, tokens, sets, picked, picked, tiles, back=False)
        log_sums = tiles.logsumexp(1)
        context.save_for_backward(weight, outside, hidden, tokens, sets, log_sums)
        context.numbers, context.chunk = numbers, chunk
        return picked - log_sums

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, outside, *by_row = context.saved_tensors
        of_weight = torch.zeros_like(weight, dtype=torch.float32) if context.needs_input_grad[1] else None
        of_hidden = []
        for own in zip(*(part.split(context.chunk) for part in (*by_row, gradient.contiguous())), strict=True):
            of_logits = weight.new_empty((len(own[0]), len(weight)))
            _launch(weight, outside, context.numbers, *own, of_logits, back=True)
            of_hidden.append(of_logits @ weight)
            if of_weight is not None:
                of_weight += of_logits.T @ own[0]
        return torch.cat(of_hidden), of_weight, None, None, None, None, None


def _launch(weight: Tensor, outside: Tensor | None, numbers: tuple[float, ...], *by_row: Tensor, back: bool) -> None:
    rows, (vocabulary, width) = len(by_row[0]), weight.shape
    bytes_outside = weight.new_empty(1, dtype=torch.uint8) if outside is None else outside.view(torch.uint8)
    chosen = options(width, weight.element_size(), masked=outside is not None, capped=bool(numbers[1]), back=back)
    grid = triton.cdiv(rows, _ROWS), triton.cdiv(vocabulary, _TOKENS)
    with torch.cuda.device_of(weight):
        head_tile[grid](weight, bytes_outside, *by_row, rows, vocabulary, *numbers, **chosen)


@triton.jit(do_not_specialize=["rows"])
def head_tile(  # type: ignore[no-untyped-def]
    weight, outside, hidden, tokens, sets, per_row, gradient, out, rows, vocabulary, scale, softcap, coldness,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr,
    MASKED: tl.constexpr, CAPPED: tl.constexpr, BACK: tl.constexpr,
):  # fmt: skip
    """Forward, `out` gets the tile's log-sum-exp and `per_row` the target's logit.

    Back, `per_row` has the whole log-sum-exp, and `out` gets the gradient of the products.
    """
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    token = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[None, :]
    real = row < rows
    inside = real[:, None] & (token < vocabulary)
    logits = tl.zeros([ROWS, TOKENS], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        column = start + tl.arange(0, DEPTH)
        states = tl.load(
            hidden + row[:, None] * WIDTH + column[None, :], real[:, None] & (column < WIDTH)[None, :], 0.0
        )
        words = tl.load(weight + token * WIDTH + column[:, None], (token < vocabulary) & (column < WIDTH)[:, None], 0.0)
        logits = tl.dot(states, words, logits, input_precision="ieee")
    logits, slope = logits * scale, scale * coldness
    if CAPPED:
        tanh = 2 * tl.sigmoid(2 * logits / softcap) - 1
        logits, slope = tanh * softcap, slope * (1 - tanh * tanh)
    allowed = inside
    if MASKED:
        allowed = tl.load(outside + tl.load(sets + row, real, 0)[:, None] * vocabulary + token, inside, 1) == 0
    logits = tl.where(allowed, logits * coldness, -float("inf"))
    target = tl.load(tokens + row, real, -1)
    if BACK:
        shares = tl.exp(logits - tl.load(per_row + row, real, 0.0)[:, None])
        given = tl.load(gradient + row, real, 0.0)[:, None] * slope
        tl.store(
            out + row[:, None] * vocabulary + token, given * (tl.where(token == target[:, None], 1, 0) - shares), inside
        )
    else:
        peak = tl.maximum(tl.max(logits, 1), -1e30)
        total = tl.maximum(tl.sum(tl.exp(logits - peak[:, None]), 1), 1.0, propagate_nan=tl.PropagateNan.ALL)
        tl.store(out + row * tl.num_programs(1) + tl.program_id(1), peak + tl.log(total), real)
        picked = tl.sum(tl.where(token == target[:, None], logits, 0.0), 1)
        tl.store(per_row + row, picked, real & (target // TOKENS == tl.program_id(1)))
