"""Small computations on which a fast path and its plain twin must agree, and how closely."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from random import Random

import numpy as np
import torch
from torch import Tensor

from drillyard.core.errors import describe
from drillyard.engine.kernels.attention_shapes import Layer
from drillyard.engine.model.backends.base import Backend
from drillyard.engine.model.backends.plain import PlainBackend
from drillyard.engine.model.backends.tree import TreeBackend
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.passes import joined_logprobs
from drillyard.engine.model.sample import Sample
from drillyard.engine.tree import Span, new_positions

# In 16 bits a fast path may differ from the plain one by this many times the plain one's own rounding error.
_MARGIN = 4
_WIDEST_LOGPROB_GAP, _WIDEST_GRADIENT_GAP, _WIDEST_SCALE_GAP = 0.4, 0.7, 0.3


def small_tree(model: LanguageModel, length: int) -> list[Sample]:
    rng = Random(0)
    prefix, *branches = (tuple(rng.randrange(model.config.vocab_size) for _ in range(length)) for _ in range(4))
    return [Sample(tokens=prefix + branch, targets=tuple(range(1, 2 * length))) for branch in branches]


def small_logprobs(model: LanguageModel, backend: Backend, samples: Sequence[Sample] = ()) -> Tensor:
    return joined_logprobs(model, samples or small_tree(model, 5), backend=backend)


def logprob_tolerance(model: LanguageModel) -> float:
    if model.dtype == torch.float32:
        return 1e-4
    with torch.no_grad():
        plain = partial(small_logprobs, model, PlainBackend())
        return _limit(model, rounding_error(model, plain, plain()), _WIDEST_LOGPROB_GAP)


def rounding_error(model: LanguageModel, plain: Callable[[], Tensor], result: Tensor) -> float:
    """The mean gap between `result`, which `plain` gave, and the same in fp32, found without a copy of the weights.

    Moving some of the embeddings by one bit makes every later rounding fall differently, and moves the result as far.
    """
    generator, step = torch.Generator().manual_seed(0), torch.finfo(model.dtype).eps

    def nudge(_: object, __: object, embedded: Tensor) -> Tensor:
        factors = 1 + step * (torch.rand(embedded.shape, generator=generator) - 0.5)
        return (embedded * factors.to(embedded.device)).to(embedded.dtype)

    with model.module.get_input_embeddings().register_forward_hook(nudge):
        return (plain() - result).abs().mean().item()


def _limit(model: LanguageModel, error: float, widest: float) -> float:
    """No narrower than the type's precision allows, and `widest` at most."""
    return min(_MARGIN * max(error, torch.finfo(model.dtype).eps), widest) if math.isfinite(error) else widest


def relative_tolerance(model: LanguageModel) -> float:
    """As a share of the result's size."""
    return 1e-2 if model.dtype == torch.float32 else 0.15


def fault_of(fast: Callable[[], Tensor], wanted: Tensor, tolerance: float) -> str | None:
    try:
        gap = (fast() - wanted).abs().mean().item()
    except Exception as error:
        return f"failed ({describe(error):.120})"
    return None if gap < tolerance else f"differs from the plain one by {gap:.2g}"


def gradient_fault(model: LanguageModel, fast: Backend, samples: Sequence[Sample] = ()) -> str | None:
    """With an adapter that is not zero: a new one has no gradient for half of its weights."""
    plain, generator = PlainBackend(), torch.Generator().manual_seed(0)
    before = model.snapshot() if model.adapter else {}

    def gradient(backend: Backend) -> Tensor:
        with torch.enable_grad():
            small_logprobs(model, backend, samples).sum().backward()
        found = [w.grad if w.grad is not None else torch.zeros_like(w) for w in model.trainable().values()]
        model.module.zero_grad()
        # A few thousand of each, so that small weights count, and all weights take no more memory than in training.
        return torch.cat([part.flatten()[:: part.numel() // 4096 | 1] for part in found]).float()

    try:
        model.assign({name: w + 0.003 * torch.randn(w.shape, generator=generator) for name, w in before.items()})
        wanted = gradient(plain)
        if not 0 < (size := wanted.abs().mean()) < math.inf:  # In fp16, with no loss scaling.
            return None
        wanted, found, tolerance = wanted / size, cache(lambda: gradient(fast) / size), 1e-2
        if model.dtype != torch.float32:
            error = rounding_error(model, lambda: gradient(plain) / size, wanted)
            tolerance = _limit(model, error, _WIDEST_GRADIENT_GAP)
        fault = fault_of(found, wanted, tolerance)
        # Rounding averages out along the gradient, so a wrong factor shows there even in a noisy model.
        if not fault and abs((scale := (found() @ wanted / (wanted @ wanted)).item()) - 1) > _WIDEST_SCALE_GAP:
            fault = f"is {scale:.2g} times the plain one"
        return fault and f"backward pass {fault}"
    finally:
        model.module.zero_grad()
        model.assign(before)


def sampled_logprobs(model: LanguageModel, backend: TreeBackend) -> Tensor:
    """Some of those that the sampler would draw from after each sample, whose halves it computes in two passes."""
    samples = small_tree(model, 5)
    kv, paths = backend.cache(model), [list[int]() for _ in samples]
    model.prepare(tree=True, training=False)
    with model.autocast():
        for end in (len(samples[0].tokens) // 2 + 1, None):
            counts = [kv.tree.extend(path, s.tokens[len(path) : end]) for s, path in zip(samples, paths, strict=True)]
            kv.compute([Span(path=np.array(p), count=count) for p, count in zip(paths, counts, strict=True) if count])
        return kv.head(kv.store["hidden"][[path[-1] for path in paths]]).log_softmax(-1)[:, :16].flatten()


def decoded(model: LanguageModel, backend: TreeBackend) -> Tensor:
    """Attention alone, on long paths, where a fault cannot hide behind the rounding of many layers."""
    way, config = backend.cache(model).decoding, model.config
    heads = config.num_attention_heads
    width, kv_heads = getattr(config, "head_dim", None) or 64, getattr(config, "num_key_value_heads", None) or heads
    spans = [Span(path=np.r_[:300, first : first + 40], count=1) for first in (300, 340, 380)]
    generator, layer = torch.Generator().manual_seed(0), Layer(index=0, scale=0.2, softcap=None, window=320)
    query, kv = (torch.randn(*shape, width, generator=generator) for shape in ((3, heads), (420, 2 * kv_heads)))
    tables = (torch.from_numpy(table).to(model.device) for table in (new_positions(spans), *way.tables(spans)))
    return way.attend(layer, query.to(model.device, model.dtype), kv.to(model.device, model.dtype), *tables).float()


def embedding_gradient(model: LanguageModel, backend: Backend, samples: Sequence[Sample] = ()) -> Tensor:
    """It passes through every layer whatever is trained."""
    embedded: list[Tensor] = []
    hook = model.module.get_input_embeddings().register_forward_hook(
        lambda *io: embedded.append(io[2].requires_grad_())
    )
    try:
        with torch.enable_grad():
            return torch.autograd.grad(small_logprobs(model, backend, samples).mean(), embedded[0])[0].float()
    finally:
        hook.remove()


@contextmanager
def attention_outputs(model: LanguageModel) -> Iterator[list[Tensor]]:
    """Of the first layer of each kind. In 16 bits these tell a fault from rounding, which grows with depth."""
    kinds, outputs = getattr(model.config, "layer_types", None) or ["full_attention"], []
    with ExitStack() as hooks:
        for part in model.module.get_decoder().modules():
            if type(part).__name__.endswith("Attention") and getattr(part, "layer_idx", None) in map(
                kinds.index, kinds
            ):
                hooks.enter_context(part.register_forward_hook(lambda *io: outputs.append(io[2][0])))
        yield outputs
