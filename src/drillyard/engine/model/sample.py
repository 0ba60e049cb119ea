"""The one record that every kind of training hands to the model."""

from dataclasses import dataclass
from functools import cached_property

from drillyard.core.tokenset import TokenSet


@dataclass(frozen=True, kw_only=True)
class Sample:
    """`targets` are the ascending positions, from 1, of the tokens to score. There is at least one.

    The other fields have an entry for each target, or none. `allowed` is the set that it was drawn from, where that
    was not the whole vocabulary. `weights` is its share of the step's loss. Imitation has `advantages` of 1.
    `grammar` is the set on which the format loss puts the model's probability.
    """

    tokens: tuple[int, ...]
    targets: tuple[int, ...]
    allowed: tuple[TokenSet | None, ...] = ()
    advantages: tuple[float, ...] = ()
    weights: tuple[float, ...] = ()
    grammar: tuple[TokenSet | None, ...] = ()

    @property
    def inputs(self) -> tuple[int, ...]:
        """The tokens that some target depends on."""
        return self.tokens[: self.targets[-1]]

    @cached_property
    def queries(self) -> list[tuple[int, TokenSet | None]]:
        """The log-probs that a pass gives, as a position and the set to normalise over.

        Each target over its allowed set; with a grammar, then each over that, then each over the whole vocabulary.
        """
        free = (None,) * len(self.targets)
        rounds = [self.allowed or free, *([self.grammar, free] if self.grammar else [])]
        return [query for sets in rounds for query in zip(self.targets, sets, strict=True)]
