"""A slot is one or more of a tool's arguments, with a way to draw their values and to say them in a request."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

# Draws a value, and the words in which a person would give it.
Draw = Callable[[Random], tuple[Any, str]]

_LABELLED = (
    *("with {a} {label} of {v}", "with {a} {label} of {v}", "with {label} {v}", "with the {label} {v}"),
    *("for the {label} {v}", "given {a} {label} of {v}", "where the {label} is {v}", "if the {label} is {v}"),
    *("with {v} as the {label}", "using the {label} {v}", "when its {label} is {v}", "with {label}={v}"),
)


@dataclass(frozen=True, kw_only=True)
class Slot:
    """`draw` gives the value of the only one of `properties`, or a tuple with a value for each.

    `labels` are names by which a request may call it. `phrases` say it with no such name, as "in {v}" does.
    """

    properties: Mapping[str, Mapping[str, Any]]
    draw: Draw
    labels: Sequence[str] = ()
    phrases: Sequence[str] = ()
    required: bool = False

    @property
    def schema(self) -> Mapping[str, Any]:
        return next(iter(self.properties.values()))

    @property
    def is_scalar(self) -> bool:
        return len(self.properties) == 1 and self.schema["type"] in ("string", "integer", "number")

    def arguments(self, value: Any) -> dict[str, Any]:
        return dict(zip(self.properties, value if len(self.properties) > 1 else [value], strict=True))

    def phrase(self, rng: Random, said: str, *, labelled: bool = False) -> str:
        """Words that can follow a request's first clause. `labelled` is for a slot that another could be taken for."""
        if self.phrases and not (self.labels and (labelled or rng.random() < 0.25)):
            return rng.choice(self.phrases).replace("{v}", said)
        label = rng.choice(self.labels)
        return rng.choice(_LABELLED).format(a="an" if label[0] in "aeiou" else "a", label=label, v=said)


def words(name: str) -> list[str]:
    """Of an identifier in any style, in lower case but for acronyms."""
    parts = re.findall(r"[A-Z]{2,}(?![a-z])|[A-Z]?[a-z]+|[A-Z]|\d+", name)
    return [part if part.isupper() and len(part) > 1 else part.lower() for part in parts]


def listed(rng: Random, items: Sequence[str]) -> str:
    if len(items) == 1:
        return items[0]
    return ", ".join(items[:-1]) + (rng.choice((", and ", " and ")) if len(items) > 2 else " and ") + items[-1]


def distinct(rng: Random, draw: Draw, count: int) -> list[tuple[Any, str]]:
    """Up to `count` draws with different values."""
    return list({repr(value): (value, said) for value, said in (draw(rng) for _ in range(3 * count))}.values())[:count]
