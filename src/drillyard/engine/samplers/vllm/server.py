"""A stock `vllm serve`, which reads new weights from a folder that both sides see."""

import asyncio
import os
import shutil
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from tenacity import AsyncRetrying, RetryError, retry_if_result, stop_after_attempt, wait_exponential

from drillyard.core.background import wait_for
from drillyard.core.errors import InputError, RunError
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.samplers.base import Request, Sampling
from drillyard.engine.samplers.vllm.backend import Generated, best_mode, lora_slot, parameters, served
from drillyard.engine.samplers.vllm.client import Client, Refused, field
from drillyard.engine.samplers.vllm.weights import lora_rank, write_adapter, write_base

RESETS = 5

_ADAPTER = "drillyard-"


class Server:
    """Building one checks the server. From the first sync on it holds this run's weights, whatever it held before."""

    def __init__(
        self, model: LanguageModel, url: str, folder: Path, *, name: str, limit: int, samplings: Sequence[Sampling]
    ) -> None:
        self.description = f"vLLM samples at {url}."
        self.logprobs_mode = best_mode(samplings)
        self._model = model
        self._url = url
        self._folder = folder
        self._client = Client(url)
        self._numbers = count(1)
        self._adapter: Path | None = None
        try:
            wait_for(self._check(name, limit, samplings))
        except RunError as error:
            raise InputError(f"{error} Start it with: {self._command(name)}") from None

    async def sync(self) -> None:
        # A new path and name each time, so that nothing a cache knows by them is used again.
        path = self._folder / f"{self._folder.name}-{next(self._numbers)}"
        if self._adapter is None:
            await asyncio.to_thread(write_base, self._model, path)
            await self._load("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(path)}})
            shutil.rmtree(path)
        else:
            await self._client.send("/v1/unload_lora_adapter", {"lora_name": self._adapter.name})
            shutil.rmtree(self._adapter)
        if self._model.adapter is not None:
            await asyncio.to_thread(write_adapter, self._model, path)
            await self._load("/v1/load_lora_adapter", {"lora_name": path.name, "lora_path": str(path)})
            self._adapter = path
        # It fails while a request still holds blocks, as a cancelled one may.
        failed = retry_if_result(lambda answer: not field(answer, "success"))
        retrying = AsyncRetrying(retry=failed, wait=wait_exponential(0.1, exp_base=4), stop=stop_after_attempt(RESETS))
        try:
            await retrying(self._client.send, "/reset_prefix_cache", {})
        except RetryError:
            raise self._client.lacks("could not clear its prefix cache. Another client may be using it") from None

    async def generate(self, request: Request) -> Generated:
        body = {"model": self._adapter.name if self._adapter else self._served, "prompt": list(request.tokens)}
        body |= parameters(request) | {"return_token_ids": True, "return_tokens_as_token_ids": True}
        try:
            answer = await self._client.send("/v1/completions", body)
        except Refused as error:
            if "not JSON compliant" not in str(error):
                raise
            # One NaN among the log-probs, and the server cannot write its answer at all.
            answer = await self._client.send("/v1/completions", body | {"logprobs": None})
        tokens = field(answer, "choices", 0, "token_ids")
        if not (isinstance(tokens, list) and all(isinstance(token, int) for token in tokens)):
            raise RunError(f"The answer of the vLLM server at {self._url} has no token ids.")
        return tokens, field(answer, "choices", 0, "logprobs", "token_logprobs") or [None] * len(tokens)

    def release(self) -> None:
        """The server has its own memory, and its cache is good until the next sync."""

    async def _check(self, name: str, limit: int, samplings: Sequence[Sampling]) -> None:
        cards = await self._client.models()
        bases = [card for card in cards if not card.get("parent")]
        card = next((card for card in bases if any(_same(card.get(key), name) for key in ("id", "root"))), None)
        if card is None:
            raise self._client.lacks(
                f"serves {self._client.excerpt(', '.join(str(card['id']) for card in bases))}, not {name}. "
                "If that is the same architecture, add --served-model-name with the recipe's model"
            )
        self._served = card["id"]
        if (longest := card.get("max_model_len") or limit) < limit:
            raise self._client.lacks(
                f"takes {longest} tokens. Lower grpo.max_episode_tokens, or give --max-model-len {limit}"
            )
        try:
            config = field(await self._client.send("/server_info?config_format=json"), "vllm_config")
        except Refused as error:
            raise (self._client.lacks("needs VLLM_SERVER_DEV_MODE=1") if error.status == 404 else error) from None
        mode = field(config, "model_config", "logprobs_mode")
        if served(mode, samplings) < served(self.logprobs_mode, samplings):
            raise self._client.lacks(
                f"needs --logprobs-mode {self.logprobs_mode} for this temperature, top_k and top_p"
            )
        self.logprobs_mode = mode
        if rank := lora_rank(self._model):
            if (field(config, "lora_config", "max_lora_rank") or 0) < rank:
                raise self._client.lacks(f"needs --enable-lora --max-lora-rank {lora_slot(rank)}")
            try:
                await self._client.send("/v1/load_lora_adapter")
            except Refused as error:
                if error.status == 404:  # A route that exists refuses this GET with 405.
                    raise self._client.lacks("needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1") from None
        for left in cards:
            if left.get("parent") and str(left["id"]).startswith(_ADAPTER):
                await self._client.send("/v1/unload_lora_adapter", {"lora_name": left["id"]})

    async def _load(self, route: str, body: dict[str, Any]) -> None:
        try:
            await self._client.send(route, body)
        except Refused as error:
            raise RunError(
                f"{error} It must be able to read {self._folder}: if it runs on another machine or in a container, "
                "set vllm.sync_dir to a folder that both see by the same path."
            ) from None

    def _command(self, name: str) -> str:
        variables, flags = "VLLM_SERVER_DEV_MODE=1", f"--logprobs-mode {self.logprobs_mode}"
        if rank := lora_rank(self._model):
            variables += " VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
            flags += f" --enable-lora --max-lora-rank {lora_slot(rank)}"
        return f"{variables} vllm serve {name} --host 127.0.0.1 {flags}"


def _same(listed: Any, name: str) -> bool:
    """The recipe holds a model folder by its whole path, and the server as it was typed."""
    if not isinstance(listed, str):
        return False
    return listed == name or (Path(name).is_dir() and os.path.realpath(listed) == os.path.realpath(name))
