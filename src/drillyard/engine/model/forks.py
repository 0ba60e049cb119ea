"""Shared prefixes for models whose convolutions or linear attention keep them off the token tree.

A prefix is computed once into transformers' own cache, which is then copied, state and all, where the sequences part.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from inspect import signature
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Cache

from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.sample import Sample
from drillyard.engine.tree import shared_length

Tokens = tuple[int, ...]


def shared_prompt(samples: Sequence[Sample]) -> int:
    """The length of the prefix of all. It leaves each two tokens, since a lone one is taken for decoding."""
    prompts = [sample.tokens[: min(sample.targets[0], sample.targets[-1] - 1) - 1] for sample in samples]
    return shared_length(min(prompts), max(prompts)) if samples[1:] and min(s.targets[-1] for s in samples) > 1 else 0


def split_by_prompt(samples: Sequence[Sample], budget: int) -> list[list[int]]:
    """Indices of the samples of each pass, whose prefix and padded rows are within `budget`, unless it has one row."""

    def tokens(group: list[int]) -> int:
        prefix = shared_prompt([samples[index] for index in group])
        return prefix + len(group) * (max(len(samples[index].inputs) for index in group) - prefix)

    groups: list[list[int]] = []
    for index in sorted(range(len(samples)), key=lambda index: samples[index].inputs):
        if groups and tokens([*groups[-1], index]) <= min(budget, tokens(groups[-1]) + tokens([index]) + 32):
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups


@contextmanager
def after_prefix(model: LanguageModel, prefix: Tokens, rows: int) -> Iterator[dict[str, Any]]:
    """The arguments with which `rows` sequences go on from `prefix`. Gradients flow back into it."""
    if not prefix:
        yield {"use_cache": False}
        return
    cache = _extended(model, None, prefix)
    cache.reorder_cache(torch.zeros(rows, dtype=torch.long, device=model.device))
    states = {state.untyped_storage().data_ptr() for layer in cache.layers for _, _, state in _states(layer)}

    def saved(tensor: Tensor) -> Tensor:  # The cache overwrites its states, which the backward pass needs as they were.
        return tensor.detach().clone() if tensor.untyped_storage().data_ptr() in states else tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(saved, lambda tensor: tensor):
        yield {"use_cache": True} | going_on_from(model, cache)


def worth_forking(sequences: Sequence[Tokens], device: torch.device) -> bool:
    """Each branch takes a pass of its own, which costs about as much as this many tokens."""
    pass_cost, ordered = 32 if device.type == "cpu" else 1024, sorted(sequences)
    saved = sum(shared_length(*pair) for pair in pairwise(ordered))
    return all(sequences) and saved > 2 * pass_cost * (len(set(ordered)) - 1)


def prefilled(model: LanguageModel, sequences: Sequence[Tokens]) -> Any:
    """The cache of a batch of these, padded on the left. Without gradients."""
    caches: dict[Tokens, Any] = {}
    pending = [(sorted(set(sequences)), 0, None)]
    while pending:
        members, depth, cache = pending.pop()
        end = shared_length(members[0], members[-1])
        cache = _extended(model, deepcopy(cache), members[0][depth:end]) if end > depth else cache
        for following, group in groupby(members, key=lambda member: member[end : end + 1]):
            if following:
                pending.append((list(group), end, cache))
            else:
                caches[next(group)] = cache
    batch = deepcopy(caches[max(sequences, key=len)])
    for index, layer in enumerate(batch.layers):
        own = [caches[sequence].layers[index] for sequence in sequences]
        for name in ("keys", "values") if getattr(layer, "keys", None) is not None else ():
            parts, length = [getattr(each, name) for each in own], getattr(layer, name).shape[2]
            setattr(layer, name, torch.cat([functional.pad(p, (0, 0, length - p.shape[2], 0)) for p in parts]))
        for name, number, _ in _states(layer):
            getattr(layer, name)[number] = torch.cat([getattr(each, name)[number] for each in own])
    return batch


def going_on_from(model: LanguageModel, cache: Any) -> dict[str, Any]:
    """The model's arguments for that. transformers is renaming one, a family at a time."""
    return {"cache" if "cache" in signature(model.module.forward).parameters else "past_key_values": cache}


def _extended(model: LanguageModel, cache: Any, tokens: Tokens) -> Any:
    ids = torch.tensor([tokens], device=model.device)
    found = model.module.get_decoder()(input_ids=ids, use_cache=True, **going_on_from(model, cache))
    return next(value for value in found.values() if isinstance(value, Cache))


def _states(layer: Any) -> list[tuple[str, int, Tensor]]:
    held = [(name, getattr(layer, name, {})) for name in ("conv_states", "recurrent_states")]
    return [(name, number, state) for name, states in held for number, state in states.items() if state is not None]
