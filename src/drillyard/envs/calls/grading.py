"""How near a turn's calls are to the logged ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from drillyard.core.episode import ToolCall
from drillyard.core.schema import arguments_of, takes_null

# Of a call's credit, the share for naming the right tool. Its arguments earn the rest.
_NAME_SHARE = 0.25

# An argument that a call does not give.
_ABSENT = object()


@dataclass(frozen=True, kw_only=True)
class Expected:
    """A logged call. `accepted` has other right values for an argument, where None means that it may be left out."""

    name: str
    arguments: Mapping[str, Any]
    accepted: Mapping[str, Sequence[Any]]


def credit(made: Sequence[ToolCall], expected: Sequence[Expected], schemas: Mapping[str, Mapping[str, Any]]) -> float:
    """From 0 to 1, in any order of calls. It is 1 only if every call is right, and none is missing or extra.

    `schemas` holds each tool's `parameters`.
    """
    scores = [[_call_credit(call, wanted, schemas[wanted.name]) for wanted in expected] for call in made]
    pairs = _right_pairs(scores)
    for row, column in sorted(product(range(len(made)), range(len(expected))), key=lambda at: -scores[at[0]][at[1]]):
        if column not in pairs and row not in pairs.values():
            pairs[column] = row
    return sum(scores[row][column] for column, row in pairs.items()) / max(len(made), len(expected))


def _right_pairs(scores: Sequence[Sequence[float]]) -> dict[int, int]:
    """The most pairs that are wholly right, as column: row. With accepted values, one call can fit several."""
    pairs: dict[int, int] = {}

    def place(row: int, tried: set[int]) -> bool:
        for column, score in enumerate(scores[row]):
            if score == 1 and column not in tried:
                tried.add(column)
                if column not in pairs or place(pairs[column], tried):
                    pairs[column] = row
                    return True
        return False

    for row in range(len(scores)):
        place(row, set())
    return pairs


def _call_credit(call: ToolCall, wanted: Expected, parameters: Mapping[str, Any]) -> float:
    if call.name != wanted.name:
        return 0.0
    named = parameters.get("$defs", {})
    right = _right_fields(call.arguments, wanted.arguments, wanted.accepted, parameters, named)
    return 1.0 if all(right) else _NAME_SHARE + (1 - _NAME_SHARE) * sum(right) / len(right)


def _right_fields(
    given: Mapping[str, Any],
    wanted: Mapping[str, Any],
    accepted: Mapping[str, Sequence[Any]],
    schema: Mapping[str, Any],
    named: Mapping[str, Any],
) -> list[bool]:
    """For each field that either side has."""
    fields, required = arguments_of({**schema, "$defs": named}), schema.get("required") or ()

    def right(key: str) -> bool:
        if key in required and key not in given:
            return False
        others = (_ABSENT if other is None else other for other in accepted.get(key, ()))
        value, *options = (given.get(key, _ABSENT), wanted.get(key, _ABSENT), *others)
        field = fields.get(key)
        return any(_same(_meant(value, field), _meant(option, field), field or {}, named) for option in options)

    return [right(key) for key in {**wanted, **given}]


def _meant(value: Any, field: Mapping[str, Any] | None) -> Any:
    """To leave out a field of the schema means its default. So does null, unless the field takes null."""
    if field is None or not (value is _ABSENT or (value is None and not takes_null(field))):
        return value
    return field.get("default")


def _same(given: Any, wanted: Any, schema: Mapping[str, Any], named: Mapping[str, Any]) -> bool:
    """As JSON Schema compares values: 2 is 2.0, but not "2", and true is not 1."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        return all(_right_fields(given, wanted, {}, _of_type(schema, "object"), named))
    if isinstance(given, list) and isinstance(wanted, list):
        items = {"properties": {"item": _of_type(schema, "array").get("items")}, "$defs": named}
        item = arguments_of(items)["item"]
        return len(given) == len(wanted) and all(_same(*pair, item, named) for pair in zip(given, wanted, strict=True))
    return bool(given == wanted) and isinstance(given, bool) == isinstance(wanted, bool)


def _of_type(schema: Mapping[str, Any], kind: str) -> Mapping[str, Any]:
    """The one of a union's options that is of this kind."""
    return next((option for option in schema.get("anyOf", ()) if option.get("type") == kind), schema)
