"""Which fast paths a model takes. Each is tried on a small tree, and used only if it agrees with its plain twin."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from drillyard.core.errors import InputError
from drillyard.engine.kernels.cpu import why_no_kernels
from drillyard.engine.model.attention import Layer
from drillyard.engine.model.forks import going_on_from, prefilled
from drillyard.engine.model.fused.decoder import is_llama_like
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.passes import plain_logprobs, tree_logprobs
from drillyard.engine.model.sample import Sample
from drillyard.engine.model.trials import (
    attention_outputs,
    decoded,
    fault_of,
    gradient_fault,
    logprob_tolerance,
    logprobs_and_gradient,
    relative_tolerance,
    sampled_logprobs,
    small_tree,
)

_TREE_LAYERS = {"full_attention", "sliding_attention"}
# In 16 bits a state that is dropped at a fork can pass for rounding. The tests hold these to their twins in fp32.
_KNOWN_TO_FORK = ("lfm2", "qwen3_5_text")


def choose_paths(model: LanguageModel, longest: int, *, plain: bool) -> None:
    """`longest` is the most tokens that an episode may have."""
    model.alone = longest > (steady := _steady_length(model.config))
    with torch.no_grad():
        if model.alone:
            model.plain_reason = f"its positions change past {steady} tokens, and grpo.max_episode_tokens is above that"
        else:
            model.plain_reason = 'compute.path is "plain"' if plain else _why_not_tree(model)
        if model.plain_reason is None and model.trainable() and not model.sharded:
            model.plain_reason = _why_no_backward(model)
        if model.plain_reason:
            _check_causal(model)
            _try_chunked_head(model)
            if not (plain or model.alone or model.sharded) and _stateful_layers(model):
                _try_forks(model)
        elif _may_fuse(model):
            _try_fused(model)
            if model.trains_fused() and model.trainable() and (fault := gradient_fault(model)):
                model.fused_update = False
                warnings.warn(f"This model trains in its own layers, which is slower: the fused {fault}.", stacklevel=1)
    if model.plain_reason is None and model.trainable() and not model.sharded and _has_tensor_cores(model.device):
        _try_flex(model)
    if model.plain_reason is None and not model.sharded and (kernels := _triton_kernels(model.device)):
        _try_triton(model, kernels)
    model.prepare(tree=False, training=False)


def failed_check(model: LanguageModel) -> bool:
    """Whether the tree was tried and was wrong, and not merely unsuited to the model."""
    return (model.plain_reason or "").startswith("the tree")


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
        wanted = plain_logprobs(model, samples, 1.0)
    with attention_outputs(model) as ours:
        fault = fault_of(lambda: tree_logprobs(model, samples, 1.0), wanted, tolerance)
    for padded, nodes in zip(own, ours, strict=False) if model.dtype != torch.float32 and not fault else ():
        joined = torch.cat([padded[0], *padded[1:, 5:]]).float()
        fault = fault or fault_of(partial(torch.div, nodes[0], size := joined.abs().mean()), joined / size, 0.05)
    return f"the tree pass {fault}" if fault else _attends_twice(model)


def _why_no_backward(model: LanguageModel) -> str | None:
    return (fault := gradient_fault(model)) and f"the tree's {fault}"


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


def _check_causal(model: LanguageModel) -> None:
    """An encoder such as BERT loads as a causal model too, and would read the token that it predicts."""
    first, second, _ = plain_logprobs(model, small_tree(model, 5), 1.0).unflatten(0, (3, -1))[:, :4]
    if not torch.allclose(first, second, atol=2e-4 if model.dtype == torch.float32 else 0.5, equal_nan=True):
        raise InputError(
            f"This {model.config.model_type} model reads later tokens, so it is not a causal language model."
        )


def _try_chunked_head(model: LanguageModel) -> None:
    samples = small_tree(model, 5)
    wanted, model.chunked_head = plain_logprobs(model, samples, 1.0), not model.sharded
    tolerance = 1e-4 if model.dtype == torch.float32 else 0.02
    model.chunked_head &= not fault_of(lambda: plain_logprobs(model, samples, 1.0), wanted, tolerance)


def _try_forks(model: LanguageModel) -> None:
    if model.dtype != torch.float32 and model.config.model_type not in _KNOWN_TO_FORK:
        return
    samples = [replace(sample, targets=sample.targets[5:]) for sample in small_tree(model, 5)]
    uneven = [sample.tokens[: 7 + number] for number, sample in enumerate(samples)]
    wanted = plain_logprobs(model, [Sample(tokens=(*each, 0), targets=(len(each),)) for each in uneven], 1.0)

    def sampled() -> Tensor:
        lengths = torch.tensor([[len(each)] for each in uneven], device=model.device)
        real = torch.arange(int(lengths.max()), device=model.device).flip(0) < lengths
        last = torch.tensor([each[-1:] for each in uneven], device=model.device)
        with model.autocast():
            cached = going_on_from(model, prefilled(model, [each[:-1] for each in uneven]))
            found = model.module(last, attention_mask=real.long(), position_ids=lengths - 1, **cached)
        return found.logits[:, -1].float().log_softmax(-1)[:, 0]

    forked = partial(plain_logprobs, prefix=4)
    if not fault_of(sampled, wanted, logprob_tolerance(model)):
        model.forks.add("sampling")
    if not fault_of(lambda: forked(model, samples, 1.0), plain_logprobs(model, samples, 1.0), logprob_tolerance(model)):
        learns = model.trainable() and not model.budget.checkpointing
        if learns and not gradient_fault(model, forked, samples):
            model.forks.add("update")


def _may_fuse(model: LanguageModel) -> bool:
    plain_weights = not (model.sharded or getattr(model.module, "is_quantized", False))
    return model.device.type == "cpu" and model.dtype == torch.float32 and plain_weights and is_llama_like(model.config)


def _try_fused(model: LanguageModel) -> None:
    samples = small_tree(model, 5)

    def both_ways() -> Tensor:
        return torch.cat([tree_logprobs(model, samples, 1.0), sampled_logprobs(model, samples)])

    wanted, model.fused = both_ways(), True
    if fault := fault_of(both_ways, wanted, logprob_tolerance(model)):
        model.fused = False
        model.forget_copies()
        warnings.warn(f"This model runs in its own layers, which is slower: the fused pass {fault}.", stacklevel=1)
    elif why := why_no_kernels():
        warnings.warn(f"No C kernels were built, so this runs at about half speed. {why}", stacklevel=1)


def _try_flex(model: LanguageModel) -> None:
    """Trees of two sizes, with and without a gradient, so that each kernel a run will need is compiled here."""
    for samples in (small_tree(model, 20), small_tree(model, 70)):
        model.flex = False
        logprobs, gradient = logprobs_and_gradient(model, samples)
        model.flex = True
        size = gradient.abs().mean()
        fault = fault_of(
            lambda: logprobs_and_gradient(model, samples)[1] / size,  # noqa: B023
            gradient / size,
            relative_tolerance(model),
        )
        with torch.no_grad():
            fault = fault or fault_of(lambda: tree_logprobs(model, samples, 1.0), logprobs, logprob_tolerance(model))  # noqa: B023
        if fault:
            model.flex = False
            warnings.warn(f"This model trains without FlexAttention, which {fault}.", stacklevel=1)
            return


def _try_triton(model: LanguageModel, kernels: set[str]) -> None:
    samples = small_tree(model, 5)
    trials: list[tuple[str, Callable[[], Tensor], bool]] = [
        ("attention", partial(decoded, model), True),
        ("attention", torch.no_grad()(partial(sampled_logprobs, model, samples)), False),
    ]
    if "head" in kernels and model.trainable() and model.head.is_plain:
        trials.append(("head", torch.no_grad()(partial(tree_logprobs, model, samples, 1.0)), False))
        trials.append(("head", lambda: logprobs_and_gradient(model, samples)[1], True))
    faults: dict[str, str] = {}
    for kernel, trial, relative in trials:
        wanted, model.triton = trial(), {kernel}
        tolerance = wanted.abs().mean().item() * relative_tolerance(model) if relative else logprob_tolerance(model)
        if fault := fault_of(trial, wanted, tolerance):
            faults.setdefault(kernel, fault)
        model.triton = set()
    model.triton = {kernel for kernel, _, _ in trials} - faults.keys()
    for kernel, fault in faults.items():
        warnings.warn(f"This model is slower without its Triton {kernel} kernel, which {fault}.", stacklevel=1)
