"""The types of a table's cells. A column has one type in all of a run's data sets, or no reward could compare it."""

import json
import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from drillyard.core.errors import InputError

Rows = Sequence[tuple[str, dict[str, Any]]]  # Each with its origin.

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?(e[-+]\d\d)?", re.ASCII)
_GROUPED = re.compile(r"-?\d+([, '\xa0\u202f]\d{3})+([.,]\d+)?|-?\d+(\.\d{3})*,\d+", re.ASCII)
_MISSING = ("N/A", "n/a", "#N/A", "NA", "NaN", "nan", "null", "NULL")


def type_cells(cells: Rows, typed: Sequence[Rows], kept: Sequence[str]) -> None:
    """Give types to `cells`, which came from CSVs, in place. They follow the data sets that are `typed` already.

    An empty cell is None. A column holds numbers or booleans if all its cells are those, and none loses anything.
    """
    for column in dict.fromkeys(
        name for rows in (cells, *typed) for _, row in rows for name in row if name not in kept
    ):
        kind = _settled_kind(column, typed)
        texts = {text: origin for origin, row in reversed(cells) if isinstance(text := row.get(column), str)}
        texts = {text: origin for text, origin in texts.items() if text.strip()}
        values = {} if kind == "text" else _values(column, texts, kind)
        for _, row in cells:
            if isinstance(row.get(column), str):
                row[column] = values.get(row[column], row[column]) if row[column] in texts else None


def _settled_kind(column: str, typed: Sequence[Rows]) -> str | None:
    """Text or number, if the data sets that have types of their own say so. They must not contradict each other."""
    found = [[(origin, row[column]) for origin, row in rows if row.get(column) is not None] for rows in typed]
    numbers = [cells[0] for cells in found if cells and all(type(value) in (int, float, bool) for _, value in cells)]
    texts = [cell for cells in found if all(isinstance(value, str) for _, value in cells) for cell in cells]
    if numbers and (alike := next((cell for cell in texts if _is_numeric(cell[1])), None)):
        raise _two_types(column, *alike, f"{numbers[0][0]} has {numbers[0][1]!r}")
    return "text" if texts else "number" if numbers else None


def _values(column: str, texts: Mapping[str, str], kind: str | None) -> dict[str, Any]:
    """By cell, or none if the column is text. `texts` gives each distinct cell's first origin, the last first."""
    values = {text: _value(text) for text in texts if text.strip() not in _MISSING}
    if kind == "number":
        values |= {text: json.loads(text) for text in values if _NUMBER.fullmatch(text.strip())}
    odd = [text for text, value in reversed(values.items()) if value is None]
    if not odd and (values or kind) and len({isinstance(value, bool) for value in values.values()}) < 2:
        return dict.fromkeys(texts) | values
    if odd and kind == "number" and (len(odd) < len(values) or any(map(_is_numeric, odd))):
        raise _two_types(column, texts[odd[0]], odd[0], "the run's other rows have numbers")
    grouped = [text for text in odd if _GROUPED.fullmatch(text.strip())]
    if grouped and len(odd) < len(values) and all(text in grouped or _NUMBER.fullmatch(text.strip()) for text in odd):
        raise InputError(
            f"{texts[grouped[0]]}: {column!r} holds numbers, and {grouped[0]!r} can be read in more than one way. "
            "Write it with no separator but a decimal point, or save the rows as JSONL to keep it as text."
        )
    if odd and (2 * len(odd) <= len(values) or all(map(_is_numeric, odd))):
        logging.getLogger("drillyard").warning(
            f"{texts[odd[0]]}: {odd[0]!r:.40} is not a plain number, so all of the column {column!r} is read as text."
        )
    return {}


def _value(text: str) -> Any:
    """A boolean, or a number that reads back the same, as `3.10`, `007` and `12e4` do not. Otherwise None."""
    if (text := text.strip()).lower() in ("true", "false"):
        return text.lower() == "true"
    return json.loads(text) if _NUMBER.fullmatch(text) and str(json.loads(text)) == text else None


def _is_numeric(text: str) -> bool:
    """Whether a reward might take it for a number or a boolean, as it would not an id such as `gsm-12`."""
    text = unicodedata.normalize("NFKC", text)
    return _value(text) is not None or bool(re.fullmatch(r"[-+\d\s.,/]*\d([eE][-+]?\d+)?[\s.%]*", text))


def _two_types(column: str, origin: str, text: str, other: str) -> InputError:
    return InputError(
        f"{origin}: {column!r} is the text {text!r:.40}, but {other}. A column has one type in a run: "
        "give it the same in every data set."
    )
