"""Log-probs of chosen tokens: on the token tree, and by the plain padded pass that is its oracle and fallback."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from drillyard.core.tokenset import TokenSet
from drillyard.engine.model.attention import BlockPass
from drillyard.engine.model.flex import FlexPass
from drillyard.engine.model.forks import after_prefix, shared_prompt, split_by_prompt
from drillyard.engine.model.fused.frozen_head import frozen_logprobs
from drillyard.engine.model.fused.trainer import fused_hidden
from drillyard.engine.model.head import masked, pick_logprobs
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.prefix import SharedPrefix
from drillyard.engine.model.sample import Sample
from drillyard.engine.model.tree import Span, TokenTree, new_nodes, shared_length


def passes(
    model: LanguageModel, samples: Sequence[Sample], temperature: float = 1.0, together: int = 1
) -> Iterator[dict[int, Tensor]]:
    """Yield, a pass at a time, {index of a sample: log-probs of its queries}. Run `backward` before taking the next.

    A run of `together` samples is never divided, so any loss that sums over those has the same gradient however the
    passes fall. That gradient is whole only once the iterator is used up.
    """
    on_tree = model.plain_reason is None
    longest = [max(samples[i : i + together], key=lambda s: s.targets[-1]) for i in range(0, len(samples), together)]
    budget = 1 if model.alone else model.budget.tokens // together
    forks = "update" in model.forks and not model.budget.checkpointing  # Which turns the cache off.
    runs = split_by_prompt(longest, budget) if forks else split(longest, budget, shared=on_tree)
    groups = [[run * together + place for run in group for place in range(together)] for group in runs]
    prefix = None
    # Checkpointing would write the prefix twice, FlexAttention takes only whole trees, and FSDP counts passes.
    if on_tree and len(groups) > 1 and not (model.budget.checkpointing or model.flex or model.sharded):
        prefix = _shared_prefix(model, samples)
    for indices in groups:
        chosen = [samples[index] for index in indices]
        logprobs = (
            tree_logprobs(model, chosen, temperature, prefix)
            if on_tree
            else plain_logprobs(model, chosen, temperature, shared_prompt(chosen) if forks else 0)
        )
        yield dict(zip(indices, logprobs.split([len(sample.queries) for sample in chosen]), strict=True))
    if prefix:
        prefix.backward()
    model.catch_up()


def split(samples: Sequence[Sample], budget: int, *, shared: bool) -> list[list[int]]:
    """Indices of the samples of each pass. A pass holds at most `budget` tokens, or one sample that is longer.

    With `shared` a common prefix counts once, and a pass ends where the next has least to compute again. Without,
    padding counts.
    """
    inputs = [sample.inputs for sample in samples]
    order = sorted(range(len(samples)), key=lambda i: inputs[i] if shared else (len(inputs[i]),))
    lengths = [len(inputs[index]) for index in order]
    common = [0, *(shared_length(inputs[a], inputs[b]) if shared else 0 for a, b in pairwise(order)), 0]
    groups, start = [], 0
    while start < len(order):
        sizes = {start + 1: lengths[start]}  # By where the pass would end.
        for end in range(start + 1, len(order)):
            size = sizes[end] + lengths[end] - common[end] if shared else (end + 1 - start) * lengths[end]
            if size > budget:
                break
            sizes[end + 1] = size
        ends = [end for end in reversed(sizes) if 3 * sizes[end] >= budget or end == len(sizes) + start]
        end = min(ends, key=common.__getitem__)
        groups.append(order[start:end])
        start = end
    return groups


def tree_logprobs(
    model: LanguageModel,
    samples: Sequence[Sample],
    temperature: float,
    prefix: SharedPrefix | None = None,
) -> Tensor:
    """Every sample's log-probs, joined: [queries]. Each distinct token is computed once."""
    tree, spans, paths = TokenTree(), [], [list[int]() for _ in samples]
    first = tree.extend([], samples[0].tokens[: prefix.length]) if prefix else 0
    for sample, path in sorted(zip(samples, paths, strict=True), key=lambda pair: pair[0].inputs):
        if count := tree.extend(path, sample.inputs):
            spans.append(Span(path=np.array(path), count=count))
    queries = [
        (path[target - 1] - first, allowed, sample.tokens[target])
        for sample, path in zip(samples, paths, strict=True)
        for target, allowed in sample.queries
    ]
    wanted = {node: place for place, node in enumerate(sorted({node for node, _, _ in queries}))}
    hidden = _hidden(model, tree, spans, prefix, torch.tensor(list(wanted), device=model.device))
    kinds: dict[bool, list[int]] = {}
    for number, (_, allowed, _) in enumerate(queries):
        kinds.setdefault(bool(allowed and allowed.few), []).append(number)
    parts = [
        _score(model, hidden, [(wanted[queries[n][0]], *queries[n][1:]) for n in numbers], temperature, few=few)
        for few, numbers in kinds.items()
    ]
    order = torch.tensor([number for numbers in kinds.values() for number in numbers], device=model.device)
    return torch.cat(parts).index_select(0, order.argsort())


def _score(
    model: LanguageModel,
    hidden: Tensor,
    queries: Sequence[tuple[int, TokenSet | None, int]],
    temperature: float,
    *,
    few: bool,
) -> Tensor:
    """The log-prob of each (row of `hidden`, allowed set, token). A row is normalised once for each of its sets."""
    distinct: dict[tuple[int, TokenSet | None], int] = {}
    places = [distinct.setdefault((row, allowed), len(distinct)) for row, allowed, _ in queries]
    rows, tokens = torch.tensor([places, [token for _, _, token in queries]], device=model.device)
    states = hidden.index_select(0, torch.tensor([row for row, _ in distinct], device=model.device))
    sets = [allowed for _, allowed in distinct]
    head, arguments = model.head, (rows, tokens, temperature, model.budget.head_chunk, sets)
    if "head" in model.triton and not few:
        from drillyard.engine.kernels.gpu.head import logprobs

        return logprobs(head, states.to(model.dtype), *arguments)
    if model.trains_fused() and not few and head.is_plain and not (weight := head.linear.weight).requires_grad:
        return frozen_logprobs(states / (temperature or 1.0), weight, rows, tokens, model.fused_decoder(), sets)
    with model.autocast():
        return head.logprobs(states, *arguments)


def _shared_prefix(model: LanguageModel, samples: Sequence[Sample]) -> SharedPrefix | None:
    """It stops short of any node that predicts a target."""
    prompts = [sample.tokens[: sample.targets[0] - 1] for sample in samples]
    if not (length := shared_length(min(prompts), max(prompts))):
        return None
    tree, prefix = TokenTree(), SharedPrefix(length)
    tree.extend([], prompts[0][:length])
    chain = Span(path=np.arange(length), count=length)
    _hidden(model, tree, [chain], prefix, torch.tensor([0], device=model.device))
    return prefix


def _hidden(
    model: LanguageModel,
    tree: TokenTree,
    spans: list[Span],
    prefix: SharedPrefix | None,
    wanted: Tensor,
) -> Tensor:
    """Compute the nodes of the spans, which are the tree's last, and return the final states of those `wanted`."""
    tokens, positions = model.inputs(tree, new_nodes(spans).tolist())
    model.prepare(tree=True, training=torch.is_grad_enabled())
    if model.trains_fused():
        decoder, kept, spare = model.fused_decoder(), model.reusable(), 2 * model.budget.kept_tokens
        return decoder.own.norm(fused_hidden(decoder, tokens, tree, spans, prefix, kept, spare).index_select(0, wanted))
    store = prefix.write if prefix else None
    tree_pass = FlexPass(spans, model.device) if model.flex else BlockPass(spans, store, model.device)
    with model.autocast():
        return model.own_decoder(tokens, positions, tree_pass).index_select(0, wanted)


def plain_logprobs(model: LanguageModel, samples: Sequence[Sample], temperature: float, prefix: int = 0) -> Tensor:
    """The same from the model's own attention, with a padded row for each sample after their `prefix`."""
    if model.alone and len(samples) > 1:
        return torch.cat([plain_logprobs(model, [sample], temperature) for sample in samples])
    length = max(len(sample.inputs) for sample in samples)
    tokens = torch.tensor([s.inputs + (0,) * (length - len(s.inputs)) for s in samples], device=model.device)
    real = torch.arange(length) < torch.tensor([[len(sample.inputs)] for sample in samples])
    model.prepare(tree=False, training=torch.is_grad_enabled())
    queries = [(row, target, allowed) for row, sample in enumerate(samples) for target, allowed in sample.queries]
    places = torch.tensor(
        [row * (length - prefix) + target - 1 - prefix for row, target, _ in queries], device=model.device
    )
    wanted = torch.tensor([samples[row].tokens[target] for row, target, _ in queries], device=model.device)
    rows, sets = torch.arange(len(places), device=model.device), [allowed for _, _, allowed in queries]
    with model.autocast():
        with after_prefix(model, samples[0].tokens[:prefix], len(samples)) as cached, _head_input(model) as hidden:
            mask = real.long().to(model.device)
            logits = model.module(**model.plain_inputs(tokens[:, prefix:]), attention_mask=mask, **cached).logits
        if hidden:
            states = hidden[0].flatten(0, 1).index_select(0, places)
            return model.head.logprobs(states, rows, wanted, temperature, model.budget.head_chunk, sets)
    return pick_logprobs(masked(logits.flatten(0, 1).index_select(0, places).float(), sets), rows, wanted, temperature)


@contextmanager
def _head_input(model: LanguageModel) -> Iterator[list[Tensor]]:
    """With a chunked head, catch the final states on their way into the head, which is left one position to compute."""
    caught: list[Tensor] = []

    def catch(_: object, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if not model.chunked_head:
            return None
        caught.append(inputs[0])
        return inputs[0][:, :1]

    with model.head.linear.register_forward_pre_hook(catch):
        yield caught
