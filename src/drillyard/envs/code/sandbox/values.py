"""Plain values as JSON text. A subclass becomes its built-in base, so no method of the sender's crosses over."""

import json
import re
from collections import deque
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from decimal import Decimal
from fractions import Fraction
from typing import Any

_SHOWN = 200
_COLLECTIONS = (tuple, set, frozenset, deque)
_BUILDERS: dict[str, Callable[[Any], Any]] = {kind.__name__: kind for kind in _COLLECTIONS} | {
    "dict": dict,
    "int": lambda digits: int(digits, 16),
    "bytes": bytes.fromhex,
    "complex": lambda parts: complex(*parts),
    "range": lambda parts: range(*parts),
    "Fraction": lambda parts: Fraction(*parts),
    "Decimal": Decimal,
    "iterator": iter,
}


class NotPlain(TypeError):
    """A value that only its own process could interpret."""


def encode(value: Any) -> str:
    return json.dumps(_flatten(value), separators=(",", ":"))


def decode(text: str) -> Any:
    return json.loads(text, object_hook=_build)


def shorten(text: str) -> str:
    """One short printable line, the same in every process."""
    line = re.sub(r" at 0x[0-9a-f]+", "", text[: 2 * _SHOWN])
    line = "".join(character if character.isprintable() else " " for character in line)
    return line if len(line) <= _SHOWN else line[:_SHOWN] + "..."


def _flatten(value: Any) -> Any:
    if isinstance(value, int):
        return value if value.bit_length() < 2000 else {"int": hex(value)}  # Long decimal numbers are refused.
    if value is None or isinstance(value, str | float):
        return value
    if isinstance(value, list | KeysView | ValuesView | ItemsView):
        return [_flatten(item) for item in value]
    if isinstance(value, dict):
        return {"dict": [[_flatten(key), _flatten(item)] for key, item in value.items()]}
    for kind in _COLLECTIONS:
        if isinstance(value, kind):
            return {kind.__name__: [_flatten(item) for item in value]}
    match value:
        case bytes() | bytearray():
            return {"bytes": value.hex()}
        case complex():
            return {"complex": [value.real, value.imag]}
        case range():
            return {"range": _flatten([value.start, value.stop, value.step])}
        case Fraction():
            return {"Fraction": _flatten([value.numerator, value.denominator])}
        case Decimal():
            return {"Decimal": str(value)}
        case Iterator():
            return {"iterator": [_flatten(item) for item in value]}
    raise NotPlain(f"{type(value).__name__} is not a plain value")


def _build(tagged: dict[str, Any]) -> Any:
    ((tag, content),) = tagged.items()
    return _BUILDERS[tag](content)
