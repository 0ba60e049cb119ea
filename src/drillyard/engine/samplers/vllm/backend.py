"""What the two ways of running vLLM have in common: their interface, and what a request means to vLLM."""

from collections.abc import Sequence
from typing import Any, Protocol

from drillyard.core.seeds import derive
from drillyard.engine.samplers.base import Request, Sampling

Generated = tuple[Sequence[int], Sequence[float | None]]

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
LARGEST_RANK = _LORA_RANKS[-1]


class Backend(Protocol):
    """`logprobs_mode` is vLLM's own setting, which holds for all requests."""

    description: str
    logprobs_mode: str

    async def sync(self) -> None:
        """Give vLLM the model's weights as they are now, and clear its prefix cache. Nothing is being sampled."""

    async def generate(self, request: Request) -> Generated: ...

    def release(self) -> None: ...


def parameters(request: Request) -> dict[str, Any]:
    """In names that vLLM's `SamplingParams` and its completions route share."""
    sampling = request.sampling
    return {
        "max_tokens": request.max_tokens,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        # A server fills in what is left out from the checkpoint's generation config.
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "ignore_eos": True,
        "stop_token_ids": sorted(request.stop_ids),
        # With the episode's seed alone, vLLM may draw the same noise again at the start of every turn.
        "seed": derive(request.seed, len(request.tokens)),
        "logprobs": 0,
    }


def gives_logprobs(mode: str, sampling: Sampling) -> bool:
    """Whether they are a `Completion`'s. Raw ones come before the temperature, processed ones after top-k and top-p."""
    if mode == "raw_logprobs":
        return sampling.temperature in (0.0, 1.0)
    return mode == "processed_logprobs" and (sampling.temperature == 0.0 or (sampling.top_k, sampling.top_p) == (0, 1))


def best_mode(samplings: Sequence[Sampling]) -> str:
    return max(("raw_logprobs", "processed_logprobs"), key=lambda mode: served(mode, samplings))


def served(mode: str, samplings: Sequence[Sampling]) -> int:
    return sum(gives_logprobs(mode, sampling) for sampling in samplings)


def lora_slot(rank: int) -> int:
    """The smallest `max_lora_rank` that vLLM takes and that holds `rank`."""
    return next(size for size in _LORA_RANKS if size >= rank)
