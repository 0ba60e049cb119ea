"""Users' files of rows: JSON, JSONL or CSV, however an editor or a spreadsheet saved them."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from drillyard.core.episode import Split
from drillyard.core.errors import InputError
from drillyard.core.textfile import read_text, text_suffix
from drillyard.envs.csv_rows import csv_rows

_JSON_FILES = (".json", ".jsonl", ".ndjson")
TEXT_FILES = (*_JSON_FILES, ".csv", ".tsv", ".txt")
# What a row may call its split.
SPLITS: dict[str, Split] = {"train": "train", "eval": "eval", "dev": "eval", "validation": "eval", "test": "eval"}

_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


def read_rows(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """("file, line N", row) for each row that is not blank. Keys are as written, and a CSV's values are all text."""
    rows = list(file_values(path))
    for origin, row in rows:
        if not isinstance(row, dict):
            raise InputError(f"{origin}: a row must be an object with named fields, not {row!r:.40}.")
    return rows


def file_values(path: Path) -> Iterator[tuple[str, Any]]:
    """As `read_rows`, one at a time, and whatever a row of JSON holds."""
    text = read_text(path)
    is_json = text_suffix(path) in _JSON_FILES or (not is_table(path) and re.match(r"\s*[\[{]", text))
    for line, row in _json_values(path, text) if is_json else csv_rows(path, text):
        if row != {}:
            yield f"{path}, line {line}", row


def is_table(path: Path) -> bool:
    return text_suffix(path) in (".csv", ".tsv")


def field(row: Mapping[str, Any], *names: str) -> Any:
    """The first of `names` that `row` fills in, whatever the key's case, spaces, dashes and underscores; or None."""
    filled = {plain_name(key): value for key, value in row.items() if value == [] or not is_blank(value)}
    return next((filled[plain_name(name)] for name in names if plain_name(name) in filled), None)


@lru_cache(maxsize=1024)
def plain_name(key: str) -> str:
    return re.sub(r"[\s_-]", "", key).casefold()


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip()) or (isinstance(value, list) and not value)


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """The items of one array, or values one after another, each with the line that it starts on."""

    def skip(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    at, line, counted = skip(0), 1, 0
    in_array = text.startswith("[", at)
    try:
        # Once the array is valid, the walk below can trust its commas and brackets.
        if in_array := in_array and skip(_DECODER.raw_decode(text, at)[1]) == len(text):
            at = skip(at + 1)
        while at < len(text) and not (in_array and text[at] == "]"):
            line, counted = line + text.count("\n", counted, at), at
            value, end = _DECODER.raw_decode(text, at)
            yield line, value
            at = skip(end)
            if in_array and text[at] == ",":
                at = skip(at + 1)
    except (ValueError, RecursionError) as error:
        # A JSONL row that was cut short only fails on the next line, so its own first line is named.
        line = getattr(error, "lineno", line) if in_array else line
        raise InputError(
            f"{path}, line {line}: not valid JSON ({getattr(error, 'msg', 'too large')}). "
            "Write one list of objects, or one object on each line."
        ) from error
