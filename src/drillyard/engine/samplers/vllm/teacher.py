"""A stock `vllm serve` as the teacher of a distillation stage. It scores the student's tokens as a prompt."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from heapq import nlargest
from typing import Any
from urllib.parse import unquote

import torch

from drillyard.core.background import wait_for
from drillyard.engine.model.divergence import Distribution
from drillyard.engine.model.sample import Sample
from drillyard.engine.samplers.vllm.client import Client, Refused, field
from drillyard.engine.samplers.vllm.settings import server_root

# The most that a server gives without `--max-logprobs`.
DEFAULT_TOP_K = 20
# An answer holds k log-probs for every token of its prompt: megabytes of JSON.
REQUESTS_AT_ONCE = 16


class ServedTeacher:
    """`address` is a URL, with `#model` unless the server lists just one. Building one contacts it.

    `context` is the longest prompt that it scores: vLLM keeps room for one more token, which it must sample.
    """

    def __init__(self, address: str, top_k: int, device: torch.device) -> None:
        url, _, name = address.partition("#")
        self._client = Client(server_root(url))
        self._top_k, self._device = top_k or DEFAULT_TOP_K, device
        cards = wait_for(self._client.models())
        names = [str(card["id"]) for card in cards]
        self._name = unquote(name) or names[0]
        if self._name not in names or (len(names) > 1 and not name):
            raise self._client.lacks(f"serves {self._client.excerpt(', '.join(names))}. Name one, as in {url}#MODEL")
        length = next(filter(None, (card.get("max_model_len") for card in cards)), None)  # An adapter's has none.
        if not isinstance(length, int) or length < 2:
            raise self._client.lacks("lists no max_model_len, so it is not vLLM. Another server can be warmup.teacher")
        self.context = length - 1

    def has_vocabulary(self, tokenizer: Any) -> bool:
        """Whether the server reads every token of `tokenizer` as the same text."""
        for start in range(0, len(tokenizer), self.context):
            tokens = list(range(start, min(start + self.context, len(tokenizer))))
            theirs = field(
                wait_for(self._client.send("/detokenize", {"model": self._name, "tokens": tokens})), "prompt"
            )
            # Versions of transformers differ in the spaces that they drop around punctuation.
            if str(theirs).replace(" ", "") != tokenizer.decode(tokens).replace(" ", ""):
                return False
        return True

    def chat_template(self) -> str | dict[str, str] | None:
        """As a tokenizer holds it: one, several by name, or none."""
        try:
            template = field(wait_for(self._client.send("/tokenizer_info")), "chat_template")
        except Refused as error:
            if error.status != 404:
                raise
            raise self._client.lacks("needs --enable-tokenizer-info-endpoint, to show its chat template") from None
        if isinstance(template, list):
            return {field(each, "name"): field(each, "template") for each in template}
        return template if isinstance(template, str | dict) else None

    def predict(self, samples: Sequence[Sample]) -> list[Distribution]:
        """At each sample's targets. It is at temperature 1, as vLLM applies no sampling parameter to a prompt."""
        found = wait_for(self._predict(samples))
        return [found[index] for index in range(len(samples))]

    async def _predict(self, samples: Sequence[Sample]) -> dict[int, Distribution]:
        found: dict[int, Distribution] = {}
        slots = asyncio.Semaphore(REQUESTS_AT_ONCE)

        async def score(branch: tuple[int, ...], indices: list[int]) -> None:
            async with slots:
                positions = await self._prompt_logprobs(branch)
                found.update({index: self._distribution(positions, samples[index].targets) for index in indices})

        requests = [asyncio.create_task(score(*item)) for item in _branches(samples).items()]
        try:
            await asyncio.gather(*requests)
        finally:
            for request in requests:
                request.cancel()
        return found

    async def _prompt_logprobs(self, branch: tuple[int, ...]) -> Any:
        """Entry i is what follows the first i tokens. Any token will do after the branch, to get the last entry."""
        body = {"model": self._name, "prompt": [*branch, branch[-1]], "max_tokens": 1, "prompt_logprobs": self._top_k}
        try:
            return field(await self._client.send("/v1/completions", body), "choices", 0, "prompt_logprobs")
        except Refused as error:
            if "greater than max allowed" not in str(error):
                raise
            advice = f"Lower distill.teacher_top_k, or start it with --max-logprobs {self._top_k}."
            raise Refused(f"{error} {advice}", error.status) from None

    def _distribution(self, positions: Any, targets: Sequence[int]) -> Distribution:
        rows = [_likeliest(field(positions, target), self._top_k) for target in targets]
        if any(len(row) < self._top_k for row in rows):
            raise self._client.lacks(f"does not return {self._top_k} prompt log-probs a token. Use warmup.teacher")
        logprobs = torch.tensor([[logprob for logprob, _ in row] for row in rows], device=self._device)
        if not (logprobs.logsumexp(1) < 1e-2).all():
            raise self._client.lacks("returns logits for log-probs. Start it without --logprobs-mode")
        tokens = torch.tensor([[token for _, token in row] for row in rows], device=self._device)
        return Distribution.from_top(logprobs, tokens)


def _branches(samples: Sequence[Sample]) -> dict[tuple[int, ...], list[int]]:
    """The inputs that no others extend, each with the indices of the samples that lie along it."""
    branches: dict[tuple[int, ...], list[int]] = {}
    branch: tuple[int, ...] = ()
    for inputs, index in sorted(((sample.inputs, index) for index, sample in enumerate(samples)), reverse=True):
        if branch[: len(inputs)] != inputs:
            branch = inputs
        branches.setdefault(branch, []).append(index)
    return branches


def _likeliest(position: Any, count: int) -> list[tuple[float, int]]:
    """(log-prob, token). vLLM adds the prompt's own token to the top k. Empty if the answer has another shape."""
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        return nlargest(count, ((float(entry["logprob"]), int(token)) for token, entry in position.items()))
    return []
