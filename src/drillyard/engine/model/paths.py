"""Which fast paths a model takes. Each is tried on a small tree, and used only if it agrees with its plain twin."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drillyard.core.errors import InputError, describe
from drillyard.engine.model.attention import Layer
from drillyard.engine.model.cache import TreeCache
from drillyard.engine.model.forks import going_on_from, prefilled
from drillyard.engine.model.fused.decoder import is_llama_like
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.passes import plain_logprobs, tree_logprobs
from drillyard.engine.model.sample import Sample
from drillyard.engine.model.tree import Span

_TREE_LAYERS = {"full_attention", "sliding_attention"}


def choose_paths(model: LanguageModel, longest: int, *, plain: bool) -> None:
    """`longest` is the most tokens that an episode may have."""
    model.alone = longest > (steady := _steady_length(model.config))
    with torch.no_grad():
        if model.alone:
            model.plain_reason = f"its positions change past {steady} tokens, and grpo.max_episode_tokens is above that"
        else:
            model.plain_reason = 'compute.path is "plain"' if plain else _why_not_tree(model)
        if model.plain_reason is None and model.adapter and not model.sharded:
            model.plain_reason = _why_no_backward(model)
        if model.plain_reason:
            _check_causal(model)
            _try_chunked_head(model)
            if not (plain or model.alone or model.sharded) and _stateful_layers(model):
                _try_forks(model)
        elif _may_fuse(model):
            _try_fused(model)
            if model.trains_fused() and model.trainable() and (fault := _gradient_fault(model)):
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
    samples = sorted(_small_tree(model, 5), key=lambda sample: sample.tokens)
    with _attention_outputs(model) as own:
        wanted = plain_logprobs(model, samples, 1.0)
    with _attention_outputs(model) as ours:
        fault = _fault(lambda: tree_logprobs(model, samples, 1.0), wanted, _tolerance(model))
    for padded, nodes in zip(own, ours, strict=False) if model.dtype != torch.float32 and not fault else ():
        joined = torch.cat([padded[0], *padded[1:, 5:]]).float()
        fault = fault or _fault(partial(torch.div, nodes[0], size := joined.abs().mean()), joined / size, 0.05)
    return f"the tree pass {fault}" if fault else _attends_twice(model)


def _why_no_backward(model: LanguageModel) -> str | None:
    return (fault := _gradient_fault(model)) and f"the tree's {fault}"


def _gradient_fault(
    model: LanguageModel, fast: Callable[..., Tensor] = tree_logprobs, samples: Sequence[Sample] = ()
) -> str | None:
    """With an adapter that is not zero: a new one has no gradient for half of its weights."""
    samples, generator = samples or _small_tree(model, 5), torch.Generator().manual_seed(0)
    before = model.snapshot() if model.adapter else {}

    def gradient(way: Callable[..., Tensor]) -> Tensor:
        with torch.enable_grad():
            way(model, samples, 1.0).sum().backward()
        found = [w.grad if w.grad is not None else torch.zeros_like(w) for w in model.trainable().values()]
        model.module.zero_grad()
        return torch.cat([part.flatten() for part in found]).float()

    try:
        model.assign({name: w + 0.003 * torch.randn(w.shape, generator=generator) for name, w in before.items()})
        wanted = gradient(plain_logprobs)
        if not 0 < (size := wanted.abs().mean()) < math.inf:  # In fp16, with no loss scaling.
            return None
        fault = _fault(lambda: gradient(fast) / size, wanted / size, 1e-2 if model.dtype == torch.float32 else 0.7)
        return fault and f"backward pass {fault}"
    finally:
        model.module.zero_grad()
        model.assign(before)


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
    first, second, _ = plain_logprobs(model, _small_tree(model, 5), 1.0).unflatten(0, (3, -1))[:, :4]
    if not torch.allclose(first, second, atol=2e-4 if model.dtype == torch.float32 else 0.5, equal_nan=True):
        raise InputError(
            f"This {model.config.model_type} model reads later tokens, so it is not a causal language model."
        )


@contextmanager
def _attention_outputs(model: LanguageModel) -> Iterator[list[Tensor]]:
    """Of the first layer of each kind. In 16 bits these tell a fault from rounding, which grows with depth."""
    kinds, outputs = getattr(model.config, "layer_types", None) or ["full_attention"], []
    with ExitStack() as hooks:
        for part in model.module.get_decoder().modules():
            if type(part).__name__.endswith("Attention") and getattr(part, "layer_idx", None) in map(
                kinds.index, kinds
            ):
                hooks.enter_context(part.register_forward_hook(lambda *io: outputs.append(io[2][0])))
        yield outputs


def _try_chunked_head(model: LanguageModel) -> None:
    samples = _small_tree(model, 5)
    wanted, model.chunked_head = plain_logprobs(model, samples, 1.0), not model.sharded
    tolerance = 1e-4 if model.dtype == torch.float32 else 0.02
    model.chunked_head &= not _fault(lambda: plain_logprobs(model, samples, 1.0), wanted, tolerance)


def _try_forks(model: LanguageModel) -> None:
    samples = [replace(sample, targets=sample.targets[5:]) for sample in _small_tree(model, 5)]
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
    if not _fault(sampled, wanted, _tolerance(model)):
        model.forks.add("sampling")
    if not _fault(lambda: forked(model, samples, 1.0), plain_logprobs(model, samples, 1.0), _tolerance(model)):
        learns = model.trainable() and not model.budget.checkpointing
        if learns and not _gradient_fault(model, forked, samples):
            model.forks.add("update")


def _may_fuse(model: LanguageModel) -> bool:
    plain_weights = not (model.sharded or getattr(model.module, "is_quantized", False))
    return model.device.type == "cpu" and model.dtype == torch.float32 and plain_weights and is_llama_like(model.config)


def _try_fused(model: LanguageModel) -> None:
    samples = _small_tree(model, 5)

    def both_ways() -> Tensor:
        return torch.cat([tree_logprobs(model, samples, 1.0), _sampled_logprobs(model, samples)])

    wanted, model.fused = both_ways(), True
    if fault := _fault(both_ways, wanted, _tolerance(model)):
        model.fused = False
        model.forget_copies()
        warnings.warn(f"This model runs in its own layers, which is slower: the fused pass {fault}.", stacklevel=1)


def _sampled_logprobs(model: LanguageModel, samples: Sequence[Sample]) -> Tensor:
    """Some of those that the sampler would draw from after each sample, whose halves it computes in two passes."""
    cache, paths = TreeCache(model, fused=model.fused), [list[int]() for _ in samples]
    model.prepare(tree=True, training=False)
    with model.autocast():
        for end in (len(samples[0].tokens) // 2 + 1, None):
            counts = [
                cache.tree.extend(path, s.tokens[len(path) : end]) for s, path in zip(samples, paths, strict=True)
            ]
            cache.compute(
                [Span(path=np.array(p), count=count) for p, count in zip(paths, counts, strict=True) if count]
            )
        return cache.head(cache.store["hidden"][[path[-1] for path in paths]]).log_softmax(-1)[:, :16].flatten()


def _try_flex(model: LanguageModel) -> None:
    """Trees of two sizes, with and without a gradient, so that each kernel a run will need is compiled here."""
    for samples in (_small_tree(model, 20), _small_tree(model, 70)):
        model.flex = False
        logprobs, gradient = _logprobs_and_gradient(model, samples)
        model.flex = True
        size = gradient.abs().mean()
        fault = _fault(
            lambda: _logprobs_and_gradient(model, samples)[1] / size,  # noqa: B023
            gradient / size,
            _gradient_tolerance(model),
        )
        with torch.no_grad():
            fault = fault or _fault(lambda: tree_logprobs(model, samples, 1.0), logprobs, _tolerance(model))  # noqa: B023
        if fault:
            model.flex = False
            warnings.warn(f"This model trains without FlexAttention, which {fault}.", stacklevel=1)
            return


def _try_triton(model: LanguageModel, kernels: set[str]) -> None:
    samples = _small_tree(model, 5)
    trials = [("attention", torch.no_grad()(partial(_sampled_logprobs, model, samples)), False)]
    if "head" in kernels and model.trainable() and model.head.is_plain:
        trials.append(("head", torch.no_grad()(partial(tree_logprobs, model, samples, 1.0)), False))
        trials.append(("head", lambda: _logprobs_and_gradient(model, samples)[1], True))
    faults: dict[str, str] = {}
    for kernel, trial, of_gradient in trials:
        wanted, model.triton = trial(), {kernel}
        tolerance = wanted.abs().mean().item() * _gradient_tolerance(model) if of_gradient else _tolerance(model)
        if fault := _fault(trial, wanted, tolerance):
            faults.setdefault(kernel, fault)
        model.triton = set()
    model.triton = {kernel for kernel, _, _ in trials} - faults.keys()
    for kernel, fault in faults.items():
        warnings.warn(f"This model is slower without its Triton {kernel} kernel, which {fault}.", stacklevel=1)


def _logprobs_and_gradient(model: LanguageModel, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
    """The gradient is that of the embeddings, which passes through every layer whatever is trained."""
    embedded: list[Tensor] = []
    hook = model.module.get_input_embeddings().register_forward_hook(
        lambda *io: embedded.append(io[2].requires_grad_())
    )
    try:
        logprobs = tree_logprobs(model, samples, 1.0)
        return logprobs.detach(), torch.autograd.grad(logprobs.mean(), embedded[0])[0].float()
    finally:
        hook.remove()


def _small_tree(model: LanguageModel, length: int) -> list[Sample]:
    rng = Random(0)
    prefix, *branches = (tuple(rng.randrange(model.config.vocab_size) for _ in range(length)) for _ in range(4))
    return [Sample(tokens=prefix + branch, targets=tuple(range(1, 2 * length))) for branch in branches]


def _tolerance(model: LanguageModel) -> float:
    return 1e-4 if model.dtype == torch.float32 else 0.4


def _gradient_tolerance(model: LanguageModel) -> float:
    """For the embeddings' gradient, as a share of its size."""
    return 1e-2 if model.dtype == torch.float32 else 0.15


def _fault(fast: Callable[[], Tensor], wanted: Tensor, tolerance: float) -> str | None:
    try:
        gap = (fast() - wanted).abs().mean().item()
    except Exception as error:
        return f"failed ({describe(error):.120})"
    return None if gap < tolerance else f"differs from the plain one by {gap:.2g}"
