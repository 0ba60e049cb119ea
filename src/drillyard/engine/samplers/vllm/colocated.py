"""vLLM's engine inside the training process, on the trainer's device."""

import asyncio
import gc
import os
import shutil
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import torch

from drillyard.core.errors import InputError, RunError, describe, suggest
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.samplers.base import Request, Sampling
from drillyard.engine.samplers.vllm.backend import Generated, best_mode, lora_slot, parameters
from drillyard.engine.samplers.vllm.settings import VllmSettings
from drillyard.engine.samplers.vllm.share import choose_share
from drillyard.engine.samplers.vllm.weights import base_weights, lora_rank, write_adapter, write_config

T = TypeVar("T")

# vLLM keeps its process groups and its sleeping memory in globals, so a process has room for one engine.
_engines: weakref.WeakSet[Any] = weakref.WeakSet()
# An engine that ends takes torch's process groups with it. One that shares a job's is kept until the process ends.
_kept: list[Any] = []


class Colocated:
    """All calls to the engine are made on one thread. A request joins the batch at the engine's next step."""

    def __init__(
        self, model: LanguageModel, settings: VllmSettings, folder: Path, *, limit: int, samplings: Sequence[Sampling]
    ) -> None:
        self.logprobs_mode = best_mode(samplings)
        self._model = model
        self._folder = folder
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="drillyard-vllm")
        self._waiting: dict[str, asyncio.Future[Generated]] = {}
        self._driver: asyncio.Task[None] | None = None
        self._numbers = count(1)
        self._adapter: Any = None
        self._asleep: list[str] = []
        try:
            self._thread.submit(self._start, settings, limit).result()
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"vLLM did not start: {describe(error):.600}") from error

    async def sync(self) -> None:
        await self._call(self._sync)

    async def generate(self, request: Request) -> Generated:
        name = str(next(self._numbers))
        self._waiting[name] = done = asyncio.get_running_loop().create_future()
        try:
            await self._call(self._add, name, request)
            if self._driver is None or self._driver.done():
                self._driver = asyncio.create_task(self._drive())
            return await done
        except asyncio.CancelledError:
            self._thread.submit(self._engine.abort_request, [name])
            raise
        finally:
            del self._waiting[name]

    def release(self) -> None:
        self._thread.submit(self._rest).result()

    async def _call(self, work: Callable[..., T], *args: Any) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(work, *args))
        except (OSError, RunError):
            raise
        except Exception as error:
            raise RunError(f"vLLM failed: {describe(error):.600}") from error

    async def _drive(self) -> None:
        while any(not future.done() for future in self._waiting.values()):
            try:
                finished = await self._call(self._step)
            except Exception as error:
                for future in self._waiting.values():
                    if not future.done():
                        future.set_exception(error)
                return
            for name, generated in finished.items():
                if name in self._waiting and not self._waiting[name].done():
                    self._waiting[name].set_result(generated)

    def _start(self, settings: VllmSettings, limit: int) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        import vllm
        from vllm.platforms import current_platform

        model, launched = self._model, "RANK" in os.environ and "LOCAL_RANK" in os.environ
        _check_device(model.device, current_platform.device_type, int(os.environ["LOCAL_RANK"]) if launched else 0)
        known = [field.name for field in fields(vllm.EngineArgs)]
        if unknown := sorted(settings.engine_args.keys() - known):
            raise InputError(f"vllm.engine_args: unknown key {unknown[0]!r}. {suggest(unknown[0], known):.200}")
        _make_room()
        self._sleeps = settings.sleep and current_platform.is_sleep_mode_available()
        share = settings.gpu_memory_utilization or choose_share(model, limit, sleeps=self._sleeps)
        write_config(model, self._folder / "model")
        arguments = {
            "model": str(self._folder / "model"),
            "load_format": "dummy",  # The weights come from the trainer, at the first sync.
            "dtype": str(model.dtype).removeprefix("torch."),
            "skip_tokenizer_init": True,
            "max_model_len": limit,
            "logprobs_mode": self.logprobs_mode,
            "gpu_memory_utilization": share,
            "enable_sleep_mode": self._sleeps,
            # Under a launcher the engine must take this rank's device, and join the job's process group.
            "distributed_executor_backend": "external_launcher" if launched else "uni",
            "disable_log_stats": True,
        }
        if model.device.type == "cpu":
            arguments["enable_chunked_prefill"] = False  # There the engine dies on a seeded prompt that it splits.
        if rank := lora_rank(model):
            arguments |= {"enable_lora": True, "max_lora_rank": lora_slot(rank)}
        self._engine = vllm.LLMEngine.from_engine_args(vllm.EngineArgs(**arguments | settings.engine_args))
        _engines.add(self._engine)
        if launched:
            _kept.append(self._engine)
        self.description = f"vLLM {vllm.__version__} samples in this process with {share:.0%} of the memory" + (
            ", and sleeps during updates." if self._sleeps else ", and keeps its memory during updates."
        )

    def _sync(self) -> None:
        from vllm.lora.request import LoRARequest

        self._wake("weights")  # The cache stays asleep, which leaves room for the copy.
        if self._adapter is None:
            self._engine.collective_rpc("reload_weights", kwargs={"weights_iterator": base_weights(self._model)})
        else:
            self._engine.remove_lora(self._adapter.lora_int_id)
            shutil.rmtree(self._adapter.lora_path, ignore_errors=True)
        if self._model.adapter is not None:
            number = next(self._numbers)
            write_adapter(self._model, path := self._folder / f"adapter-{number}")
            self._adapter = LoRARequest(lora_name=path.name, lora_int_id=number, lora_path=str(path))
            self._engine.add_lora(self._adapter)
        if not self._engine.reset_prefix_cache():
            raise RunError("vLLM could not clear its prefix cache, so it would sample from older weights.")

    def _add(self, name: str, request: Request) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        self._wake("weights", "kv_cache")
        params = SamplingParams(**parameters(request), detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)
        (prompt,) = self._engine.renderer.render_cmpl([{"prompt_token_ids": list(request.tokens)}])
        self._engine.add_request(name, prompt, params, lora_request=self._adapter)

    def _step(self) -> dict[str, Generated]:
        finished: dict[str, Generated] = {}
        for result in self._engine.step() if self._engine.has_unfinished_requests() else ():
            if result.finished:
                output = result.outputs[0]
                pairs = zip(output.token_ids, output.logprobs, strict=True)
                finished[result.request_id] = output.token_ids, [found[token].logprob for token, found in pairs]
        return finished

    def _wake(self, *parts: str) -> None:
        if tags := [part for part in parts if part in self._asleep]:
            torch.cuda.empty_cache()  # What the update freed is still held by torch.
            self._engine.wake_up(tags)
            self._asleep = [part for part in self._asleep if part not in tags]

    def _rest(self) -> None:
        if self._sleeps and not self._asleep:
            self._engine.sleep(level=1)
            self._asleep = ["weights", "kv_cache"]


def _make_room() -> None:
    if _kept:
        raise InputError("Under torchrun or accelerate a process can start vLLM only once. Launch each run by itself.")
    for engine in list(_engines):
        engine.engine_core.shutdown()
    _engines.clear()
    gc.collect()
    torch.cuda.empty_cache()


def _check_device(device: torch.device, kind: str, index: int) -> None:
    if device.type != kind:
        raise InputError(f"The model is on {device}, and the installed vLLM runs on {kind or 'no device here'}.")
    if device.index not in (None, index):
        raise InputError(
            f"The model is on {device}, and vLLM would take {kind}:{index}. "
            'Choose the device with CUDA_VISIBLE_DEVICES, and leave compute.device at "auto".'
        )
