"""What works on this machine, found with a small random model. Nothing is downloaded."""

import asyncio
import warnings
from collections.abc import Callable, Iterator
from importlib.metadata import version
from random import Random
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils.logging import disable_progress_bar

from drillyard.core.background import wait_for
from drillyard.core.errors import InputError, describe
from drillyard.engine.model.backends.plain import PlainBackend
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.load import load_model
from drillyard.engine.model.memory import free_bytes
from drillyard.engine.model.passes import passes
from drillyard.engine.model.sample import Sample
from drillyard.engine.model.settings import ComputeSettings, LoraSettings
from drillyard.engine.samplers.base import Completion, Request, Sampling
from drillyard.engine.samplers.local import LocalSampler
from drillyard.evaluation.audit.findings import Finding, Status
from drillyard.pipeline.evaluate import evaluate
from drillyard.report.quiet import is_ours

T = TypeVar("T")

_SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
_VOCABULARY, _PROMPT, _REPLY, _EPISODES = 4096, 256, 16, 8
_FAST_PATHS = ("token tree", "fused layers", "C kernels", "FlexAttention", "Triton attention", "Triton head")
_PLAIN = 'Set compute.path = "plain", or compute.device = "cpu", and report this.'


def examine() -> Iterator[Finding]:
    packages = ", ".join(f"{name} {version(name)}" for name in ("drillyard", "torch", "transformers", "peft"))
    yield Finding("versions", Status.PASS, packages)
    yield from _guarded("model", _model)
    yield from _guarded("sandbox", _sandbox)


def _guarded(check: str, findings: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    try:
        yield from findings()
    except Exception as error:
        yield Finding(check, Status.FAIL, f"{describe(error):.300}", "Reinstall Drillyard, or report this.")


def _model() -> Iterator[Finding]:
    with TemporaryDirectory() as folder, warnings.catch_warnings(record=True, action="always") as caught:
        torch.manual_seed(0)
        disable_progress_bar()
        LlamaForCausalLM(LlamaConfig(vocab_size=_VOCABULARY, num_key_value_heads=2, **_SHAPE)).save_pretrained(folder)
        model = load_model(folder, lora=LoraSettings(), compute=ComputeSettings())
        twin = load_model(folder, lora=LoraSettings(), compute=ComputeSettings(device=str(model.device), path="plain"))
    model.restore({name: 0.02 * torch.randn_like(weight) for name, weight in model.snapshot().items()})
    twin.restore(model.snapshot())
    name = (
        torch.cuda.get_device_name(model.device)
        if model.device.type == "cuda"
        else f"{torch.get_num_threads()} threads"
    )
    yield Finding("device", Status.PASS, f"{model.device} ({name}), in {str(model.dtype).removeprefix('torch.')}.")
    on, faults = model.backend.fast_paths(model), [str(w.message) for w in caught or () if is_ours(w.filename)]
    faults += [model.backend.reason] if isinstance(model.backend, PlainBackend) else []
    off = [name for name in _FAST_PATHS if name not in on]
    message = f"On: {', '.join(on) or 'none'}. Off: {', '.join(off) or 'none'}."
    yield Finding("fast_paths", Status.WARNING if any(faults) else Status.PASS, message, " ".join(faults).strip())
    yield from _twins(model, twin)
    # Half of the free memory is left to activations and the KV cache.
    room, sizes = free_bytes(model.device) / 2e9, {"LoRA": model.dtype.itemsize, "4 bits": 0.7, "all weights": 16}
    fits = {name: round(room / size, 1) for name, size in sizes.items()}
    listed = ", ".join(f"{count:g} with {name}" for name, count in fits.items())
    yield Finding("memory", Status.PASS, f"Billions of parameters that fit, roughly: {listed}.", figures=fits)


def _twins(model: LanguageModel, twin: LanguageModel) -> Iterator[Finding]:
    rng, tolerance = Random(0), 1e-3 if model.dtype == torch.float32 else 0.1
    prompt = tuple(rng.randrange(_VOCABULARY) for _ in range(_PROMPT))
    completions, seconds = _timed(lambda: _sampled(model, prompt))
    _, plain_seconds = _timed(lambda: _sampled(twin, prompt))
    samples = [Sample(tokens=prompt + c.tokens, targets=tuple(range(_PROMPT, _PROMPT + _REPLY))) for c in completions]
    (_, gradient), update_seconds = _timed(lambda: _update(model, samples))
    (logprobs, wanted), plain_update_seconds = _timed(lambda: _update(twin, samples))
    found = {
        "sampling": (
            (torch.tensor([c.logprobs for c in completions]) - logprobs).abs().mean(),
            plain_seconds / seconds,
        ),
        "update": ((gradient - wanted).norm() / wanted.norm(), plain_update_seconds / update_seconds),
    }
    for check, (gap, speed) in found.items():
        message = f"It differs from the plain path by {gap:.1g}, at {speed:.1f}x its speed."
        status, advice = (Status.PASS, "") if gap < tolerance else (Status.FAIL, _PLAIN)
        yield Finding(check, status, message, advice, figures={"gap": float(gap), "speed": speed})


def _sampled(model: LanguageModel, prompt: tuple[int, ...]) -> list[Completion]:
    async def together() -> list[Completion]:
        shared: dict[str, Any] = {
            "tokens": prompt,
            "max_tokens": _REPLY,
            "stop_ids": frozenset(),
            "sampling": Sampling(),
        }
        return await asyncio.gather(*(sampler.sample(Request(seed=seed, **shared)) for seed in range(_EPISODES)))

    sampler = LocalSampler(model)
    try:
        return wait_for(together())
    finally:
        sampler.release()


def _update(model: LanguageModel, samples: list[Sample]) -> tuple[Tensor, Tensor]:
    """The log-probs, [samples, targets], and the gradient of their sum."""
    model.module.zero_grad()
    found: dict[int, Tensor] = {}
    for part in passes(model, samples):
        torch.cat([scores.logprobs for scores in part.values()]).sum().backward()
        found |= {index: scores.logprobs.detach().cpu() for index, scores in part.items()}
    gradients = [weight.grad.flatten().cpu() for weight in model.trainable().values() if weight.grad is not None]
    return torch.stack([found[index] for index in range(len(samples))]), torch.cat(gradients)


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    """The second time, when kernels are compiled and pages touched."""
    work()
    started = perf_counter()
    return work(), perf_counter() - started


def _sandbox() -> Iterator[Finding]:
    try:
        (result,) = evaluate("code", "oracle", env_args={"difficulty": "easy"}, episodes=1)["results"]
    except InputError as error:
        yield Finding("sandbox", Status.WARNING, str(error), "Only the `code` environment needs it.")
        return
    if result["solved"]["mean"] == 1:
        yield Finding("sandbox", Status.PASS, "It holds, and grades a true solution as right.")
    else:
        yield Finding("sandbox", Status.FAIL, "A true solution fails in it.", "Do not train on `code` here.")
