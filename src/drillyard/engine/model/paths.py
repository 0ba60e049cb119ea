"""Which fast paths a model takes. Each is tried on a small tree, and used only if it agrees with its plain twin."""

import warnings
from collections.abc import Callable, Sequence
from random import Random

import numpy as np
import torch
from torch import Tensor

from drillyard.core.errors import describe
from drillyard.engine.model.fused.decoder import is_llama_like
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.passes import plain_logprobs, tree_logprobs
from drillyard.engine.model.sample import Sample
from drillyard.engine.model.tree import Span

_TREE_LAYERS = {"full_attention", "sliding_attention"}


def choose_paths(model: LanguageModel) -> None:
    with torch.no_grad():
        model.plain_reason = _why_not_tree(model)
        if model.plain_reason is None and _may_fuse(model):
            _try_fused(model)
    if model.plain_reason is None and model.device.type == "cuda" and model.trainable() and not model.sharded:
        _try_flex(model)
    model.prepare(tree=False, training=False)


def _why_not_tree(model: LanguageModel) -> str | None:
    if others := set(getattr(model.config, "layer_types", None) or ()) - _TREE_LAYERS:
        return f"its {', '.join(sorted(others))} layers would carry state across branches"
    if not model.module.is_backend_compatible():
        return "its attention cannot be replaced"
    samples = _small_tree(model, 5)
    fault = _fault(lambda: tree_logprobs(model, samples, 1.0), plain_logprobs(model, samples, 1.0), _tolerance(model))
    return fault and f"the tree pass {fault}"


def _may_fuse(model: LanguageModel) -> bool:
    plain_weights = not (model.sharded or getattr(model.module, "is_quantized", False))
    return model.device.type == "cpu" and model.dtype == torch.float32 and plain_weights and is_llama_like(model.config)


def _try_fused(model: LanguageModel) -> None:
    samples = _small_tree(model, 5)
    tokens = torch.tensor(samples[0].tokens)
    spans = [Span(path=np.arange(len(tokens)), count=len(tokens))]

    def both_ways() -> Tensor:
        trained = tree_logprobs(model, samples, 1.0)
        (decoder, head), chain = model.for_sampling(), model.sampling_pass(spans, 0, None)
        sampled = head(decoder(tokens, torch.arange(len(tokens)), chain)).log_softmax(-1)
        return torch.cat([trained, sampled[:, :3].flatten()])

    wanted, model.fused = both_ways(), True
    if fault := _fault(both_ways, wanted, _tolerance(model)):
        model.fused = False
        warnings.warn(f"This model runs in its own layers, which is slower: the fused pass {fault}.", stacklevel=1)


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
            max(_tolerance(model), 1e-2),
        )
        with torch.no_grad():
            fault = fault or _fault(lambda: tree_logprobs(model, samples, 1.0), logprobs, _tolerance(model))  # noqa: B023
        if fault:
            model.flex = False
            warnings.warn(f"This model trains without FlexAttention, which {fault}.", stacklevel=1)
            return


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
    return 1e-4 if model.dtype == torch.float32 else 0.15


def _fault(fast: Callable[[], Tensor], wanted: Tensor, tolerance: float) -> str | None:
    try:
        gap = (fast() - wanted).abs().mean().item()
    except Exception as error:
        return f"failed ({describe(error):.120})"
    return None if gap < tolerance else f"differs from the plain one by {gap:.2g}"
