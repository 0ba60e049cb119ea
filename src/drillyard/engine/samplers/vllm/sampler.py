"""The vLLM sampler: syncs the weights when they have changed, and holds vLLM's answers to the `Sampler` contract."""

import asyncio
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from drillyard.core.background import wait_for
from drillyard.core.errors import InputError, RunError, describe
from drillyard.core.textfile import user_path
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.passes import plain_logprobs
from drillyard.engine.model.sample import Sample
from drillyard.engine.samplers.base import Completion, Request, Sampling
from drillyard.engine.samplers.vllm.backend import Backend, gives_logprobs
from drillyard.engine.samplers.vllm.colocated import Colocated
from drillyard.engine.samplers.vllm.server import Server
from drillyard.engine.samplers.vllm.settings import VllmSettings
from drillyard.engine.samplers.vllm.weights import check_sendable

# In mean log-prob. Rounding gives hundredths, and other weights give several times this.
LARGEST_FIRST_GAP = 0.5


def check_setup(settings: VllmSettings) -> None:
    """What can be refused before the model loads."""
    if settings.mode == "colocate" and find_spec("vllm") is None:
        raise InputError('vllm.mode "colocate" needs vLLM: pip install vllm. Or give the vllm.url of a server.')
    if settings.mode == "server" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError(
            "A vLLM server takes its weights from one training process, and this job has several. "
            'Set vllm.mode to "colocate", which gives each its own engine.'
        )


class VllmSampler:
    """`name` is the recipe's model, `limit` the longest episode, and `samplings` are those that training will use."""

    def __init__(
        self, model: LanguageModel, settings: VllmSettings, *, name: str, limit: int, samplings: Sequence[Sampling]
    ) -> None:
        check_sendable(model)
        self._model = model
        self._scratch = _scratch(settings.sync_dir)
        self._version: int | None = None
        self._held: int | None = None
        self._syncing: asyncio.Task[None] | None = None
        folder = Path(self._scratch.name)
        self._backend: Backend
        if settings.mode == "server" and settings.url:
            self._backend = Server(model, settings.url, folder, name=name, limit=limit, samplings=samplings)
        else:
            self._backend = Colocated(model, settings, folder, limit=limit, samplings=samplings)
        self.notes = [self._backend.description]
        if any(sampling.truncates for sampling in samplings):
            self.notes.append(
                "vLLM does not say which tokens top_k and top_p kept, so the trainer cannot normalise over them and "
                "is slightly off-policy."
            )
        if not all(gives_logprobs(self._backend.logprobs_mode, sampling) for sampling in samplings):
            if settings.lag:
                raise InputError(
                    "vllm.lag needs vLLM's log-probs, and it gives none at a temperature other than 1 together with "
                    "top_k or top_p."
                )
            self.notes.append(
                "vLLM gives no log-probs over the whole vocabulary at a temperature other than 1 together with top_k "
                "or top_p. Steps that lack them are not corrected for its mismatch with the trainer."
            )
        try:
            self._probe(limit)
        except RunError as error:
            raise InputError(str(error)) from error
        self.release()

    async def sample(self, request: Request) -> Completion:
        version = await self._synced() if self._held is None else self._held
        tokens, given = await self._backend.generate(request)
        if not 0 < len(tokens) == len(given) <= request.max_tokens:
            raise RunError(
                f"vLLM gave {len(tokens)} tokens and {len(given)} log-probs, for up to {request.max_tokens}."
            )
        usable = gives_logprobs(self._backend.logprobs_mode, request.sampling)
        logprobs = tuple(value if usable and value is not None else math.nan for value in given)
        return Completion(tokens=tuple(tokens), logprobs=logprobs, policy_version=version, exact=False)

    def release(self) -> None:
        self._backend.release()

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Sample from the weights as they are now, whatever becomes of the trainer's."""
        self._held = wait_for(self._synced())
        try:
            yield
        finally:
            self._held = None

    async def _synced(self) -> int:
        while self._version != self._model.version:
            if self._syncing is None or self._syncing.done():
                self._syncing = asyncio.create_task(self._sync())
            await asyncio.shield(self._syncing)  # One cancelled episode must not leave the weights half sent.
        return self._model.version

    async def _sync(self) -> None:
        version = self._model.version
        try:
            await self._backend.sync()
        except OSError as error:
            raise RunError(
                f"Cannot put the weights for vLLM in {self._scratch.name} ({describe(error)}). Set vllm.sync_dir."
            ) from error
        self._version = version

    @torch.no_grad()
    def _probe(self, limit: int) -> None:
        """Send the weights, and see that vLLM then computes the same model as the trainer.

        A new adapter adds nothing, so for this it is given weights that show whether vLLM applies it.
        """
        model, rng, length = self._model, Random(0), min(16, limit // 2)
        prompt = tuple(rng.randrange(model.config.vocab_size // 2) for _ in range(length))
        request = Request(tokens=prompt, max_tokens=length, stop_ids=frozenset(), seed=0, sampling=Sampling())

        def gap(completion: Completion) -> float:
            tokens = prompt + completion.tokens
            own = plain_logprobs(model, [Sample(tokens=tokens, targets=tuple(range(length, len(tokens))))], 1.0)
            return (own.cpu() - torch.tensor(completion.logprobs)).abs().nanmean().item()

        with model.swapped(_stirred(model.snapshot())) if model.adapter else nullcontext():
            adapted = gap(completion := wait_for(self.sample(request)))
        if model.adapter:
            self._version = None
            if gap(completion) < min(adapted / 2, LARGEST_FIRST_GAP):
                raise RunError('vLLM ignores the adapter of this model. Set lora.rank to 0, or vllm.mode to "off".')
        if not adapted < LARGEST_FIRST_GAP:
            raise RunError(
                f"vLLM's log-probs differ from the trainer's by {adapted:.2g} with the same weights, so it computes "
                'another model. Check what it serves, or set vllm.mode to "off".'
            )


def _stirred(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    noise = {name: 0.02 * torch.randn(w.shape, generator=generator) for name, w in weights.items() if "lora_B" in name}
    return weights | noise


def _scratch(parent: str | None) -> TemporaryDirectory[str]:
    """It is removed with the sampler, or when the process ends."""
    try:
        return TemporaryDirectory(prefix="drillyard-", dir=parent and user_path(parent).resolve())
    except OSError as error:
        raise InputError(f"vllm.sync_dir must be a folder that can be written to ({describe(error)}).") from error
