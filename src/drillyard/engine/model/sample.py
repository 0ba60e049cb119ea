"""The one record that every kind of training hands to the model, and how a step's are divided into passes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING

from drillyard.core.tokenset import TokenSet
from drillyard.engine.tree import shared_length

if TYPE_CHECKING:
    from drillyard.engine.model.divergence import Distribution


@dataclass(frozen=True, kw_only=True)
class Sample:
    """`targets` are the ascending positions, from 1, of the tokens to score. There is at least one.

    The other fields have an entry for each target, or none. `allowed` is the set that it was drawn from, where that
    was not the whole vocabulary. `weights` is its share of the step's loss. Imitation has `advantages` of 1.
    `grammar` is the set on which the format loss puts the model's probability. `teacher` is what a teacher predicts.
    """

    tokens: tuple[int, ...]
    targets: tuple[int, ...]
    allowed: tuple[TokenSet | None, ...] = ()
    advantages: tuple[float, ...] = ()
    weights: tuple[float, ...] = ()
    grammar: tuple[TokenSet | None, ...] = ()
    teacher: "Distribution | None" = field(default=None, compare=False)

    @property
    def inputs(self) -> tuple[int, ...]:
        """The tokens that some target depends on."""
        return self.tokens[: self.targets[-1]]


def split_samples(samples: Sequence[Sample], budget: int, *, shared: bool) -> list[list[int]]:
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
