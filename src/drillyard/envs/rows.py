"""Users' files of rows: JSON, JSONL or CSV, however an editor or a spreadsheet saved them."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from drillyard.core.episode import Split
from drillyard.core.errors import InputError
from drillyard.core.textfile import read_text

TEXT_FILES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt")
# What a row may call its split.
SPLITS: dict[str, Split] = {"train": "train", "eval": "eval", "dev": "eval", "validation": "eval", "test": "eval"}

_FENCE = re.compile(r"(`{3,}|~{3,}) ?\w*")
_DELIMITERS = ",;\t|"
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


def read_rows(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """("file, line N", row) for each row that is not blank. Keys are as written, and a CSV's values are all text."""
    text = read_text(path)
    suffix = path.suffix.lower()
    is_json = suffix in (".json", ".jsonl", ".ndjson") or (
        suffix not in (".csv", ".tsv") and text.lstrip().startswith(("[", "{"))
    )
    rows = []
    for line, row in _json_rows(path, text) if is_json else _csv_rows(path, text):
        if not isinstance(row, dict):
            raise InputError(f"{path}, line {line}: a row must be an object with named fields, not {row!r:.40}.")
        if row:
            rows.append((f"{path}, line {line}", row))
    return rows


def field(row: Mapping[str, Any], *names: str) -> Any:
    """The first of `names` that `row` fills in, whatever the key's case, spaces, dashes and underscores; or None."""
    filled = {_plain(key): value for key, value in row.items() if not _blank(value)}
    return next((filled[_plain(name)] for name in names if _plain(name) in filled), None)


def _plain(key: str) -> str:
    return re.sub(r"[\s_-]", "", key).casefold()


def _blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _json_rows(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """The items of one array, or values one after another, each with the line that it starts on."""

    def skip(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    at, line, counted = skip(0), 1, 0
    in_array = text.startswith("[", at)
    try:
        if in_array:
            json.loads(text)  # Once the whole is valid, the walk below can trust its commas and brackets.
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


def _csv_rows(path: Path, text: str) -> Iterator[tuple[int, dict[str, str]]]:
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's hint.
        delimiter, text = declared[1], text[declared.end() - 1 :]
    else:
        delimiter = max(_DELIMITERS, key=lambda candidate: _fit(text, candidate))
    records = list(_records(path, text, delimiter))
    titles = [sum(not _blank(cell) for cell in cells) < 2 for _, cells in records]
    start = titles.index(False) if titles.count(False) >= max(2, len(titles) / 3) else 0
    if not records:
        return
    header_line, header = records[start][0], [name.strip() for name in records[start][1]]
    if repeated := next((name for name in header if name and header.count(name) > 1), None):
        raise InputError(f"{path}, line {header_line}: two columns are called {repeated!r:.40}. Rename one.")
    for line, cells in records[start + 1 :]:
        if any(not _blank(cell) for cell in cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells, but the header has {len(header)}. "
                f"Put double quotes around a cell that contains {delimiter!r}."
            )
        if [cell.strip() for cell in cells] != header:  # Files that were joined repeat their header.
            yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _records(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if cells and _FENCE.fullmatch(cells[0].strip()) and all(map(_blank, cells[1:])):
                raise InputError(f"{path}, line {line}: this is a Markdown fence. Keep only the rows inside it.")
            if not all(map(_blank, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: not valid CSV ({error}). Close each quoted cell, and double the quotes inside it."
        ) from error


def _fit(text: str, delimiter: str) -> tuple[int, int]:
    """How many of the first rows are as wide as the first one that this delimiter splits, and that width."""
    widths = []
    with suppress(csv.Error):
        for cells in islice(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 50):
            if len(cells) > 1:
                widths.append(len(cells))
    return (Counter(widths)[widths[0]], widths[0]) if widths else (0, 0)
