"""Which kernels the fused path uses: each kind in C if that was built and agrees with torch's, and else torch's."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from drillyard.core.errors import describe
from drillyard.engine.kernels.attention import Attention, NativeAttention
from drillyard.engine.kernels.attention_shapes import Layer
from drillyard.engine.kernels.build import library_path
from drillyard.engine.kernels.elementwise import Elementwise, NativeElementwise
from drillyard.engine.kernels.library import Library, usable_instructions
from drillyard.engine.kernels.products import NativeProducts, Nf4, Products
from drillyard.engine.tree import Span

_TOLERANCE = 1e-4


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """By default torch's."""

    products: Products = field(default_factory=Products)
    elementwise: Elementwise = field(default_factory=Elementwise)
    attention: Callable[[Sequence[Span]], Attention] = Attention

    @property
    def native(self) -> list[str]:
        """The kinds that are in C."""
        found = {
            "products": isinstance(self.products, NativeProducts),
            "elementwise": isinstance(self.elementwise, NativeElementwise),
            "attention": self.attention is not Attention,
        }
        return [kind for kind, in_c in found.items() if in_c]

    @property
    def batch_invariant(self) -> bool:
        """Whether a node's result has the same bits, whatever nodes it is computed with."""
        return len(self.native) == len(TRIALS)


def built_library() -> Path | None:
    """The best for this processor."""
    return next((file for file in map(library_path, usable_instructions()) if file.exists()), None)


def why_no_kernels() -> str | None:
    if built_library() is not None:
        return None
    if not usable_instructions():
        return "They need Linux or macOS, and a processor with AVX2 or NEON."
    return "Install gcc, or Xcode's command line tools on a Mac, or set CC; then install Drillyard again."


@cache
def checked_kernels(file: Path | None) -> Kernels:
    if file is None:
        return Kernels()
    try:
        library = Library(file)
    except OSError as error:
        warnings.warn(f"This model is slower, because the C kernels do not load: {describe(error):.200}", stacklevel=1)
        return Kernels()
    kernels = Kernels(
        products=NativeProducts(library),
        elementwise=NativeElementwise(library),
        attention=partial(NativeAttention, library),
    )
    for kind, trial in TRIALS.items():
        if not torch.allclose(trial(kernels), trial(Kernels()), rtol=_TOLERANCE, atol=_TOLERANCE):
            kernels = replace(kernels, **{kind: getattr(Kernels(), kind)})
            warnings.warn(
                f"This model is slower without its C kernels for {kind}, which differ from torch's.", stacklevel=1
            )
    return kernels


def _random(*shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def _joined(*tensors: Tensor) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _products(kernels: Kernels) -> Tensor:
    inputs, weight, low, up, base, out = _random((13, 70), (64, 70), (13, 5), (237, 5), *[(13, 237)] * 2)
    (pairs, scales), codes = _random((256, 2), (50,)), torch.arange(45 * 35).byte()
    products, four_bit = kernels.products, Nf4(codes=codes, pairs=pairs, scales=scales / 4, shape=(45, 70))
    weights = products.weights(four_bit, weight, products.pack(weight.clone()), products.pack(weight.bfloat16()))
    weights.adapt(weight[:5], [up[:45, :2], up[:64, :0], up[:64, 2:4], up[:64, 4:]])
    weights.multiply(inputs, out, base, low)
    weights.add_back(base, inputs)
    return _joined(out, inputs, products.add_product(up, base.T, low / 8))


def _elementwise(kernels: Kernels) -> Tensor:
    weight, cos, sin, gate_up, *rows = _random((24,), (19, 12), (19, 12), (19, 96), *[(19, 48)] * 5)
    (inputs, normed, gradient, gated, moved), steps = rows, kernels.elementwise
    steps.norm(inputs, weight, 1e-5, normed)
    steps.norm_back(inputs, weight, 1e-5, gradient, gated)
    steps.rotate(inputs, cos, sin, -1.0)
    steps.scatter(gated, torch.arange(-1, 18).flip(0), moved)
    steps.gate(gate_up, gated)
    steps.gate_back(gate_up, gradient)
    return _joined(gate_up, *rows)


def _attention(kernels: Kernels) -> Tensor:
    """More rows than a panel, more keys than a chunk, and neither a round number."""
    attention = kernels.attention([Span(path=np.r_[:151, first : first + 41], count=41) for first in (151, 192)])
    kv, of_kv, log_sums, query, out, gradient = _random((233, 160), (233, 160), (82, 6), *[(82, 240)] * 3)
    layer = Layer(index=0, scale=0.15, softcap=None, window=None)
    attention.forward(layer, kv, query, out, log_sums)
    attention.backward(layer, kv, query, out, log_sums, gradient, of_kv)
    decoded, sums, asked, held = _random((1, 192), (1, 3), (1, 192), (110, 128))  # Few rows take a way of their own.
    kernels.attention([Span(path=np.arange(110), count=1)]).forward(layer, held, asked, decoded, sums)
    return _joined(out, log_sums, gradient, of_kv, decoded)


# What each kind of kernel makes of fixed inputs.
TRIALS = {"products": _products, "elementwise": _elementwise, "attention": _attention}
