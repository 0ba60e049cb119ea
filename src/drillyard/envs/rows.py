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
from drillyard.core.textfile import read_text, text_suffix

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
    suffix = text_suffix(path)
    is_json = suffix in (".json", ".jsonl", ".ndjson") or (
        suffix not in (".csv", ".tsv") and text.lstrip().startswith(("[", "{"))
    )
    rows = []
    for line, row in json_values(path, text) if is_json else _csv_rows(path, text):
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


def json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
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


def _csv_rows(path: Path, text: str) -> Iterator[tuple[int, dict[str, str]]]:
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's hint.
        delimiter, text = declared[1], text[declared.end() - 1 :]
    else:
        delimiter = _delimiter(path, text)
    records = list(_records(path, text, delimiter))
    # Under a blank first name, pandas writes its index.
    titles = [sum(not _blank(cell) for cell in cells) < 2 and cells != ["", cells[-1]] for _, cells in records]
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
        if any(header[len(cells) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells, but the header has {len(header)}. "
                "Complete the row, or remove it if it is a footer."
            )
        if [cell.strip() for cell in cells] != header:  # Files that were joined repeat their header.
            yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _records(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    lines = text.split("\n")
    # Spaces after a delimiter are the cell's own, unless the header has them too.
    padded = f"{delimiter} " in next((line for line in lines if delimiter in line), "")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=padded, strict=True)
    line = 1
    try:
        for cells in reader:
            if cells and _FENCE.fullmatch(cells[0].strip()) and all(map(_blank, cells[1:])):
                raise InputError(f"{path}, line {line}: this is a Markdown fence. Keep only the rows inside it.")
            spanned = [row.count("\t") + 1 for row in lines[line - 1 : reader.line_num] if row.strip()]
            if delimiter == "\t" and spanned[1:] and min(spanned[0], spanned[-1]) >= max(2, len(cells)):
                raise InputError(
                    f"{path}, line {line}: a double quote here joins the rows up to line {reader.line_num} into one. "
                    "Quote the whole cell, and double the quotes inside it."
                )
            if not all(map(_blank, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: not valid CSV ({error}). Close each quoted cell, and double the quotes inside it."
        ) from error


def _delimiter(path: Path, text: str) -> str:
    """A lone name on the first line heads the only column, unless it is a title above a line of names."""
    first, second, *_ = [*text.lstrip().split("\n", 2), ""]
    named = re.fullmatch(r'"?(\w+)"?\s*', first)
    if named and (named[1].lower() == "prompt" or not re.fullmatch(r'[\w" ]*([,;\t|] ?"?\w*"?)*', second)):
        return "\t" if text_suffix(path) == ".tsv" else ","
    return max(_DELIMITERS, key=lambda candidate: _fit(text, candidate))


def _fit(text: str, delimiter: str) -> tuple[int, int]:
    """How many of the first rows are as wide as the first one that this delimiter splits, and that width."""
    widths = []
    with suppress(csv.Error):
        for cells in islice(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 50):
            if len(cells) > 1:
                widths.append(len(cells))
    return (Counter(widths)[widths[0]], widths[0]) if widths else (0, 0)
