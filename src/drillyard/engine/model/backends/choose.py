"""Choosing a model's backend. Each fast path is tried on a small tree, and used only if it agrees with its twin."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from drillyard.core.errors import InputError
from drillyard.engine.kernels.attention_shapes import Layer
from drillyard.engine.kernels.cpu import why_no_kernels
from drillyard.engine.model.backends.base import Backend
from drillyard.engine.model.backends.fused import FusedBackend
from drillyard.engine.model.backends.plain import PlainBackend
from drillyard.engine.model.backends.tree import TreeBackend
from drillyard.engine.model.backends.trials import (
    attention_outputs,
    decoded,
    embedding_gradient,
    fault_of,
    gradient_fault,
    logprob_tolerance,
    relative_tolerance,
    sampled_logprobs,
    small_logprobs,
    small_tree,
)
from drillyard.engine.model.forks import going_on_from, prefilled
from drillyard.engine.model.frozen_weights import kernels_read
from drillyard.engine.model.fused.decoder import is_llama_like
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.sample import Sample

_TREE_LAYERS = {"full_attention", "sliding_attention"}
# In 16 bits a state that is dropped at a fork can pass for rounding. The tests hold these to their twins in fp32.
_KNOWN_TO_FORK = ("lfm2", "qwen3_5_text")

# What a model and a backend compute, and whether its tolerance is relative to the result's size.
_Trial = tuple[Callable[..., Tensor], bool]
_UPDATE_TRIALS: list[_Trial] = [(embedding_gradient, True), (small_logprobs, False)]
_SAMPLING_TRIALS: list[_Trial] = [(decoded, True), (sampled_logprobs, False)]


@torch.no_grad()
def choose_backend(model: LanguageModel, *, longest: int, plain: bool) -> Backend:
    """`longest` is the most tokens that an episode may have."""
    backend: Backend
    if longest > (steady := _steady_length(model.config)):
        too_long = f"its positions change past {steady} tokens, and grpo.max_episode_tokens is above that"
        backend = _plain(model, PlainBackend(reason=too_long, alone=True))
    elif plain:
        backend = _plain(model, PlainBackend(reason='compute.path is "plain"'))
    elif reason := _why_not_tree(model) or _why_no_backward(model):
        backend = _with_forks(model, _plain(model, PlainBackend(reason=reason)))
    else:
        backend = _fused(model) or _with_triton(model, _with_flex(model, TreeBackend()))
    model.prepare(tree=False, training=False)
    return backend


def failed_check(backend: Backend) -> str | None:
    """How the tree was wrong, if it was tried, and was not merely unsuited to the model."""
    return backend.reason if isinstance(backend, PlainBackend) and backend.reason.startswith("the tree") else None


def _steady_length(config: Any) -> float:
    """Past this, the longest episode in a pass decides the rotary embedding of all."""
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if each.get("rope_type") == "longrope":  # Dynamic scaling starts only past the limit that episodes keep to.
            return each["original_max_position_embeddings"]
    return math.inf


def _has_tensor_cores(device: torch.device) -> bool:
    """Those that Triton's kernels use, and so FlexAttention's."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _triton_kernels(device: torch.device) -> set[str]:
    """Triton leaves a T4's tensor cores unused. Decoding does not need them, but the head is faster in torch."""
    if not (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 5) and find_spec("triton")):
        return set()
    return {"attention", "head"} if _has_tensor_cores(device) else {"attention"}


def _stateful_layers(model: LanguageModel) -> set[str]:
    return set(getattr(model.config, "layer_types", None) or ()) - _TREE_LAYERS


def _why_not_tree(model: LanguageModel) -> str | None:
    if others := _stateful_layers(model):
        return f"its {', '.join(sorted(others))} layers would carry state across branches"
    if not model.module.is_backend_compatible():
        return "its attention cannot be replaced"
    samples = sorted(small_tree(model, 5), key=lambda sample: sample.tokens)
    tolerance = logprob_tolerance(model)  # It makes passes of its own, which the hooks below must not see.
    with attention_outputs(model) as own:
        wanted = small_logprobs(model, PlainBackend(), samples)
    with attention_outputs(model) as ours:
        fault = fault_of(lambda: small_logprobs(model, TreeBackend(), samples), wanted, tolerance)
    for padded, nodes in zip(own, ours, strict=False) if model.dtype != torch.float32 and not fault else ():
        joined = torch.cat([padded[0], *padded[1:, 5:]]).float()
        fault = fault or fault_of(partial(torch.div, nodes[0], size := joined.abs().mean()), joined / size, 0.05)
    return f"the tree pass {fault}" if fault else _attends_twice(model)


def _why_no_backward(model: LanguageModel) -> str | None:
    if not model.trainable() or model.sharded:
        return None
    return (fault := gradient_fault(model, TreeBackend())) and f"the tree's {fault}"


def _attends_twice(model: LanguageModel) -> str | None:
    """The KV cache has one entry for each layer."""
    layers: list[int] = []

    class Counting:
        def attend(self, layer: Layer, query: Tensor, kv: Tensor) -> Tensor:
            layers.append(layer.index)
            return query

    zero = torch.zeros(1, dtype=torch.long, device=model.device)
    with model.autocast():
        model.own_decoder(zero, zero, Counting())
    return "a layer attends more than once" if len(set(layers)) < len(layers) else None


def _plain(model: LanguageModel, backend: PlainBackend) -> PlainBackend:
    """With a chunked head, if that gives the model's own logits."""
    wanted, exact = small_logprobs(model, backend), model.dtype == torch.float32
    first, second, _ = wanted.unflatten(0, (3, -1))[:, :4]
    # An encoder such as BERT loads as a causal model too, and would read the token that it predicts.
    if not torch.allclose(first, second, atol=2e-4 if exact else 0.5, equal_nan=True):
        raise InputError(
            f"This {model.config.model_type} model reads later tokens, so it is not a causal language model."
        )
    chunked = replace(backend, chunked_head=True)
    unfit = model.sharded or fault_of(lambda: small_logprobs(model, chunked), wanted, 1e-4 if exact else 0.02)
    return backend if unfit else chunked


def _with_forks(model: LanguageModel, backend: PlainBackend) -> PlainBackend:
    checkable = model.dtype == torch.float32 or model.config.model_type in _KNOWN_TO_FORK
    if model.sharded or not (checkable and _stateful_layers(model)):
        return backend
    samples = [replace(sample, targets=sample.targets[5:]) for sample in small_tree(model, 5)]
    uneven = [sample.tokens[: 7 + number] for number, sample in enumerate(samples)]
    wanted = small_logprobs(model, backend, [Sample(tokens=(*each, 0), targets=(len(each),)) for each in uneven])

    def sampled() -> Tensor:
        lengths = torch.tensor([[len(each)] for each in uneven], device=model.device)
        real = torch.arange(int(lengths.max()), device=model.device).flip(0) < lengths
        last = torch.tensor([each[-1:] for each in uneven], device=model.device)
        with model.autocast():
            cached = going_on_from(model, prefilled(model, [each[:-1] for each in uneven]))
            found = model.module(last, attention_mask=real.long(), position_ids=lengths - 1, **cached)
        return found.logits[:, -1].float().log_softmax(-1)[:, 0]

    forked, tolerance = replace(backend, forks_update=True), logprob_tolerance(model)
    updates = bool(model.trainable()) and not (
        model.budget.checkpointing
        or fault_of(lambda: small_logprobs(model, forked, samples), small_logprobs(model, backend, samples), tolerance)
        or gradient_fault(model, forked, samples)
    )
    return replace(backend, forks_sampling=not fault_of(sampled, wanted, tolerance), forks_update=updates)


def _fused(model: LanguageModel) -> FusedBackend | None:
    in_fp32 = model.device.type == "cpu" and model.dtype == torch.float32 and not model.sharded
    if not (in_fp32 and is_llama_like(model.config) and kernels_read(model.module)):
        return None

    def both_passes(backend: TreeBackend) -> Tensor:
        return torch.cat([small_logprobs(model, backend), sampled_logprobs(model, backend)])

    fused = FusedBackend()
    if fault := fault_of(partial(both_passes, fused), both_passes(TreeBackend()), logprob_tolerance(model)):
        warnings.warn(f"This model runs in its own layers, which is slower: the fused pass {fault}.", stacklevel=1)
        return None
    if why := why_no_kernels():
        warnings.warn(f"No C kernels were built, so this runs at about half speed. {why}", stacklevel=1)
    if model.trainable() and (fault := gradient_fault(model, fused)):
        warnings.warn(f"This model trains in its own layers, which is slower: the fused {fault}.", stacklevel=1)
        return replace(fused, backward=False)
    return fused


def _with_flex(model: LanguageModel, backend: TreeBackend) -> TreeBackend:
    """Trees of two sizes, with and without a gradient, so that each kernel a run will need is compiled here."""
    if not (model.trainable() and _has_tensor_cores(model.device)) or model.sharded:
        return backend
    trees = small_tree(model, 20), small_tree(model, 70)
    trials = [(partial(trial, samples=tree), relative) for tree in trees for trial, relative in _UPDATE_TRIALS]
    return _if_equal(model, backend, replace(backend, flex=True), trials, "trains without FlexAttention")


def _with_triton(model: LanguageModel, backend: TreeBackend) -> TreeBackend:
    kernels, without = set() if model.sharded else _triton_kernels(model.device), "is slower without its Triton"
    if "attention" in kernels:
        fast = replace(backend, triton_attention=True)
        backend = _if_equal(model, backend, fast, _SAMPLING_TRIALS, f"{without} attention kernel")
    if "head" in kernels and model.trainable() and model.head.is_plain:
        fast = replace(backend, triton_head=True)
        backend = _if_equal(model, backend, fast, _UPDATE_TRIALS, f"{without} head kernel")
    return backend


def _if_equal(
    model: LanguageModel, twin: TreeBackend, fast: TreeBackend, trials: Sequence[_Trial], otherwise: str
) -> TreeBackend:
    for trial, relative in trials:
        wanted = trial(model, twin)
        tolerance = wanted.abs().mean().item() * relative_tolerance(model) if relative else logprob_tolerance(model)
        if fault := fault_of(partial(trial, model, fast), wanted, tolerance):
            warnings.warn(f"This model {otherwise}, which {fault}.", stacklevel=1)
            return twin
    return fast
