"""Log-probs of chosen tokens: on the token tree, and by the plain padded pass that is its oracle and fallback."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drillyard.model.attention import BlockPass
from drillyard.model.flex import FlexPass
from drillyard.model.fused.frozen_head import frozen_logprobs
from drillyard.model.head import pick_logprobs
from drillyard.model.language_model import LanguageModel
from drillyard.model.tree import Span, TokenTree, shared_length


@dataclass(frozen=True, kw_only=True)
class Sample:
    """`targets` are the ascending positions, from 1, of the tokens to score. There is at least one."""

    tokens: tuple[int, ...]
    targets: tuple[int, ...]

    @property
    def inputs(self) -> tuple[int, ...]:
        """The tokens that some target depends on."""
        return self.tokens[: self.targets[-1]]


def passes(model: LanguageModel, samples: Sequence[Sample], temperature: float = 1.0) -> Iterator[dict[int, Tensor]]:
    """Yield, a pass at a time, {index of a sample: log-probs of its targets}. Run `backward` before taking the next.

    A sample is never divided, so any loss that sums over samples has the same gradient however the passes fall.
    """
    on_tree = model.plain_reason is None
    for indices in split(samples, model.budget.tokens, shared=on_tree):
        chosen = [samples[index] for index in indices]
        logprobs = (tree_logprobs if on_tree else plain_logprobs)(model, chosen, temperature)
        yield dict(zip(indices, logprobs.split([len(sample.targets) for sample in chosen]), strict=True))
    model.catch_up()


def split(samples: Sequence[Sample], budget: int, *, shared: bool) -> list[list[int]]:
    """Indices of the samples of each pass. A pass holds at most `budget` tokens, or one sample that is longer.

    With `shared` a common prefix counts once, and sorting puts relatives together. Without, padding counts.
    """
    inputs = [sample.inputs for sample in samples]
    groups: list[list[int]] = []
    size = 0
    for index in sorted(range(len(samples)), key=lambda i: inputs[i] if shared else (len(inputs[i]),)):
        tokens = inputs[index]
        if groups:
            last = groups[-1]
            size = (
                size + len(tokens) - shared_length(inputs[last[-1]], tokens)
                if shared
                else (len(last) + 1) * len(tokens)
            )
            if size <= budget:
                last.append(index)
                continue
        groups.append([index])
        size = len(tokens)
    return groups


def tree_logprobs(model: LanguageModel, samples: Sequence[Sample], temperature: float) -> Tensor:
    """Every sample's target log-probs, joined: [targets]. Each distinct token is computed once."""
    tree, spans, paths = TokenTree(), [], [list[int]() for _ in samples]
    for sample, path in sorted(zip(samples, paths, strict=True), key=lambda pair: pair[0].inputs):
        if count := tree.extend(path, sample.inputs):
            spans.append(Span(path=np.array(path), count=count))
    before = [path[target - 1] for sample, path in zip(samples, paths, strict=True) for target in sample.targets]
    nodes, tokens = torch.tensor(before, device=model.device), _target_tokens(model, samples)
    tree_pass = FlexPass(spans, model.device) if model.flex else BlockPass(spans, 0, None, model.device)
    model.prepare(tree=True, training=torch.is_grad_enabled())
    if fused := model.for_training():
        wanted, rows = nodes.unique(return_inverse=True)
        hidden = fused(*model.inputs(tree), tree_pass, wanted) / (temperature or 1.0)
        return frozen_logprobs(hidden, model.module.get_output_embeddings().weight, rows, tokens)
    with model.autocast():
        hidden = model.own_decoder(*model.inputs(tree), tree_pass)
        return model.head.logprobs(hidden, nodes, tokens, temperature, model.budget.head_chunk)


def plain_logprobs(model: LanguageModel, samples: Sequence[Sample], temperature: float) -> Tensor:
    """The same from the model's own attention and its own logits, with a padded row for each sample."""
    length = max(len(sample.inputs) for sample in samples)
    tokens = torch.tensor([s.inputs + (0,) * (length - len(s.inputs)) for s in samples], device=model.device)
    real = torch.arange(length) < torch.tensor([[len(sample.inputs)] for sample in samples])
    model.prepare(tree=False, training=torch.is_grad_enabled())
    with model.autocast():
        logits = model.module(input_ids=tokens, attention_mask=real.long().to(model.device), use_cache=False).logits
    places = [row * length + target - 1 for row, sample in enumerate(samples) for target in sample.targets]
    rows = torch.arange(len(places), device=model.device)
    return pick_logprobs(logits.flatten(0, 1)[places].float(), rows, _target_tokens(model, samples), temperature)


def _target_tokens(model: LanguageModel, samples: Sequence[Sample]) -> Tensor:
    return torch.tensor([sample.tokens[target] for sample in samples for target in sample.targets], device=model.device)
