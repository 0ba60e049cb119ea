"""Whether an answer means the gold rows.

An answer is read in every way that a person could have meant it, and is right if one reading is the gold table.
"""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from drillyard.envs.sql.database import Row
from drillyard.envs.sql.display import read_line, show_cell

Key = Decimal | str | None
Table = Sequence[Sequence[Any]]

_MAX_CHARACTERS = 300_000
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,39})(\.[0-9]{1,40})?")
_WRITTEN_NUMBER = re.compile(r"[-+]?(([0-9]{1,3}(,[0-9]{3})+|[0-9]+)(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]{1,3})?")
_RULE = re.compile(r"[-:|+ ]*+")
_NOISE = Decimal("1e-12")
_ROUNDING = Decimal("0.005")


def is_right(answer: Any, gold: Sequence[Row], *, ordered: bool, headers: Collection[Sequence[str]] = ()) -> bool:
    """`answer` is text or a JSON value. It may begin with one of `headers`, the column names that were shown."""
    if len(str(answer)) > _MAX_CHARACTERS:
        return False
    names = {tuple(map(_key, header)) for header in headers}
    for table in _readings(answer, len(gold[0])):
        rows = table[1:] if len(table) == len(gold) + 1 and tuple(map(_key, table[0])) in names else table
        if len(rows) != len(gold) or any(len(row) != len(gold[0]) for row in rows):
            continue
        if _same(rows, gold, ordered) or _same(_numbers_last(rows), _numbers_last(gold), ordered):
            return True
    return False


def overlap(rows: Sequence[Row], total: int, gold: Sequence[Row]) -> float:
    """From 0 to 1, how near a result is to holding the gold's values and no others. `rows` are the first of `total`."""
    found, wanted = (Counter(_key(cell) for row in table for cell in row) for table in (rows, gold))
    return (found & wanted).total() / max(total * len(rows[0]), wanted.total()) if rows else 0.0


def _readings(answer: Any, width: int) -> Iterator[Table]:
    if isinstance(answer, str):
        yield [[answer]]
        text = re.sub(r"(?s)\A```\w*\n(.*)\n```\Z", r"\1", answer.strip())
        yield from _text_readings(text, width)
        with suppress(ValueError):
            value = _decode(text)
            yield from [[[value]], *_text_readings(value, width)] if isinstance(value, str) else _readings(value, width)
    elif isinstance(answer, dict):
        values = list(answer.values())
        yield list(answer.items())
        yield from _readings(values[0] if len(values) == 1 else values, width)
    elif not isinstance(answer, list | tuple):
        yield [[answer]]
    elif all(isinstance(row, list | tuple | dict) for row in answer):
        yield [_by_name(row, answer[0]) if isinstance(row, dict) else row for row in answer]
    else:
        yield [[cell] for cell in answer] if width == 1 else [answer]
        if all(isinstance(line, str) for line in answer):
            yield from ([read_line(line, separator) for line in answer] for separator in "|,")


def _text_readings(text: str, width: int) -> Iterator[Table]:
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if lines and all(line.startswith("|") and line.endswith("|") for line in lines):  # Markdown.
        lines = [line[1:-1] for n, line in enumerate(lines) if n != 1 or not _RULE.fullmatch(line)]
    for separator in "|,\t":
        table = [read_line(line, separator) for line in lines]
        yield table
        if len(table) == 1 and width == 1:
            yield [[cell] for cell in table[0]]


def _decode(text: str) -> Any:
    """JSON, or a Python literal."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    if text.startswith(("[", "(", "{", "'")):
        with (
            suppress(SyntaxError, TypeError, OverflowError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            return ast.literal_eval(text)
    raise ValueError("not a literal")


def _by_name(row: dict[Any, Any], first: Any) -> list[Any]:
    return [row[name] for name in (first if isinstance(first, dict) and first.keys() == row.keys() else row)]


def _numbers_last(table: Table) -> Table:
    """Text and numbers cannot be taken for each other, so it does not matter how their columns interleave."""
    columns = sorted(zip(*table, strict=True), key=lambda column: any(isinstance(_key(c), Decimal) for c in column))
    return list(zip(*columns, strict=True))


def _same(rows: Table, gold: Table, ordered: bool) -> bool:
    wanted = [tuple(map(_key, row)) for row in gold]
    columns = [set(column) for column in zip(*wanted, strict=True)]
    given = [tuple(_meant(cell, column) for cell, column in zip(row, columns, strict=True)) for row in rows]
    return given == wanted if ordered else Counter(given) == Counter(wanted)


def _key(cell: Any) -> Key:
    """Equal for values that are plainly the same. Text such as 007 is a code, and not the number 7."""
    if cell is None:
        return None
    text = " ".join((show_cell(cell) if isinstance(cell, float) else str(cell)).split()).casefold()
    is_number = _WRITTEN_NUMBER if isinstance(cell, float) else _PLAIN_NUMBER
    return Decimal(text) if is_number.fullmatch(text) else text


def _meant(cell: Any, column: set[Key]) -> Key:
    """The value of the gold's column that `cell` stands for, or its own key if there is none."""
    key = _key(cell)
    if key is None or key in column:
        return key
    if key in ("null", "none"):
        return None
    if isinstance(cell, bool):
        return Decimal(cell)
    text = str(key).lower()
    if not _WRITTEN_NUMBER.fullmatch(text) or re.match(r"0[0-9]", text) or len(text) > 100:
        return key
    number = Decimal(text.replace(",", ""))
    nearest = min((v for v in column if isinstance(v, Decimal)), key=lambda v: (abs(v - number), v), default=None)
    return nearest if nearest is not None and _close(number, nearest) else key


def _close(given: Decimal, gold: Decimal) -> bool:
    """Equal but for floating-point noise, or rounded to two decimals or more and within half a percent."""
    places, gap = -int(given.as_tuple().exponent), abs(given - gold)
    if given == given.to_integral_value() and gold == gold.to_integral_value():
        return not gap
    rounded = places >= 2 and gap <= min(Decimal(5).scaleb(-places - 1), _ROUNDING * abs(gold))
    return rounded or gap <= _NOISE * abs(gold)
