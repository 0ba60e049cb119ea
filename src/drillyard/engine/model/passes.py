"""Scoring samples, a pass at a time. The policy, a reference and a teacher are all scored here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from drillyard.core.tokenset import TokenSet
from drillyard.engine.model.backends.base import Backend, Hidden
from drillyard.engine.model.backends.plain import PlainBackend
from drillyard.engine.model.divergence import Distribution, distribution, reverse_kl
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.sample import Sample

# A row of the hidden states, the set to normalise over, and a token.
_Query = tuple[int, TokenSet | None, int]


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Of one sample. Each tensor is [targets]."""

    logprobs: Tensor
    """Of each target, among the tokens that were allowed."""
    grammar_log_mass: Tensor | None = None
    """If the sample has a grammar: the log of the probability that the model gives to the grammar's set."""
    teacher_kl: Tensor | None = None
    """If the sample has a teacher: the reverse KL from it."""
    distribution: Distribution | None = None
    """If a `top_k` was asked for: what the model predicts, over that many tokens, or with 0 over all."""


def passes(
    model: LanguageModel,
    samples: Sequence[Sample],
    temperature: float = 1.0,
    together: int = 1,
    top_k: int | None = None,
) -> Iterator[dict[int, Scores]]:
    """Yield, a pass at a time, {index of a sample: its scores}. Run `backward` before taking the next.

    A run of `together` samples is never divided, so any loss that sums over those has the same gradient however the
    passes fall. That gradient is whole only once the iterator is used up.
    """
    backend = model.backend
    longest = [max(samples[i : i + together], key=lambda s: s.targets[-1]) for i in range(0, len(samples), together)]
    groups = backend.split(model, longest, model.budget.tokens // together)
    prefix = backend.shared_prefix(model, samples) if len(groups) > 1 else None
    for group in groups:
        indices = [run * together + place for run in group for place in range(together)]
        own = [samples[index] for index in indices]
        scores = _scores(model, backend, own, backend.hidden(model, own, prefix), temperature, top_k)
        yield dict(zip(indices, scores, strict=True))
    if prefix:
        prefix.backward()
    model.catch_up()


@torch.no_grad()
def score(
    model: LanguageModel, samples: Sequence[Sample], temperature: float = 1.0, top_k: int | None = None
) -> list[Scores]:
    """Without gradients."""
    parts = model.within_memory(lambda: list(passes(model, samples, temperature, top_k=top_k)))
    found = {index: scores for part in parts for index, scores in part.items()}
    return [found[index] for index in range(len(samples))]


def joined_logprobs(
    model: LanguageModel, samples: Sequence[Sample], temperature: float = 1.0, backend: Backend | None = None
) -> Tensor:
    """Of all the targets, from one pass. By default on the model's own backend."""
    backend = backend or model.backend
    scores = _scores(model, backend, samples, backend.hidden(model, samples), temperature)
    return torch.cat([each.logprobs for each in scores])


def plain_logprobs(model: LanguageModel, samples: Sequence[Sample], temperature: float = 1.0) -> Tensor:
    """The same from the model's own forward pass, with nothing shared."""
    own = model.backend
    twin = replace(own, forks_update=False) if isinstance(own, PlainBackend) else PlainBackend()
    return joined_logprobs(model, samples, temperature, twin)


def _scores(
    model: LanguageModel,
    backend: Backend,
    samples: Sequence[Sample],
    hidden: Hidden,
    temperature: float,
    top_k: int | None = None,
) -> list[Scores]:
    """What depends only on a node is computed once, for all the samples that pass through it."""
    scores, chunk = _target_scores(model, backend, samples, hidden, temperature), model.budget.head_chunk
    teachers = [sample.teacher for sample in samples if sample.teacher]
    if top_k is None and not teachers:
        return scores
    rows = [torch.tensor(own, device=model.device) for own in hidden.rows]
    with model.autocast():
        if top_k is not None:
            predicted = distribution(hidden.head, hidden.states, top_k, temperature, chunk)
            scores = [replace(each, distribution=predicted.at(own)) for each, own in zip(scores, rows, strict=True)]
        if teachers:
            targets = {row: target for target, row in enumerate(chain(*hidden.rows))}
            teacher = Distribution.join(teachers).at(
                torch.tensor([targets[row] for row in sorted(targets)], device=model.device)
            )
            kl = reverse_kl(hidden.head, hidden.states, teacher, chunk)
            scores = [replace(each, teacher_kl=kl.index_select(0, own)) for each, own in zip(scores, rows, strict=True)]
    return scores


def _target_scores(
    model: LanguageModel, backend: Backend, samples: Sequence[Sample], hidden: Hidden, temperature: float
) -> list[Scores]:
    """The grammar's mass is a target's probability in the whole vocabulary, over its probability in the grammar."""
    queries: list[_Query] = []
    sizes = []
    for sample, rows in zip(samples, hidden.rows, strict=True):
        tokens, free = [sample.tokens[target] for target in sample.targets], (None,) * len(rows)
        for sets in (sample.allowed or free, *([sample.grammar, free] if sample.grammar else [])):
            queries += zip(rows, sets, tokens, strict=True)
            sizes.append(len(rows))
    kinds: dict[bool, list[int]] = {}
    for number, (_, allowed, _) in enumerate(queries):
        kinds.setdefault(bool(allowed and allowed.few), []).append(number)
    parts = [_logprobs(model, backend, hidden, [queries[n] for n in own], temperature) for own in kinds.values()]
    order = torch.tensor([number for numbers in kinds.values() for number in numbers], device=model.device)
    found, scores = iter(torch.cat(parts).index_select(0, order.argsort()).split(sizes)), []
    for sample in samples:
        logprobs, mass = next(found), None
        if sample.grammar:
            in_grammar, in_vocabulary = next(found), next(found)
            mass = in_vocabulary - in_grammar
        scores.append(Scores(logprobs=logprobs, grammar_log_mass=mass))
    return scores


def _logprobs(
    model: LanguageModel, backend: Backend, hidden: Hidden, queries: Sequence[_Query], temperature: float
) -> Tensor:
    """A row is normalised once for each of its sets. Either all the sets have few tokens, or none has."""
    distinct: dict[tuple[int, TokenSet | None], int] = {}
    places = [distinct.setdefault((row, allowed), len(distinct)) for row, allowed, _ in queries]
    rows, tokens = torch.tensor([places, [token for _, _, token in queries]], device=model.device)
    states = hidden.states.index_select(0, torch.tensor([row for row, _ in distinct], device=model.device))
    sets = [allowed for _, allowed in distinct]
    arguments = states, rows, tokens, temperature, model.budget.head_chunk, sets
    if not (sets[0] and sets[0].few) and (kernel := backend.head_kernel(model)):
        return kernel(*arguments)
    with model.autocast():
        return hidden.head.logprobs(*arguments)
