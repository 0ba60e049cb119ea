"""CSV and TSV files, however a spreadsheet or a program saved them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from drillyard.core.errors import InputError
from drillyard.core.textfile import text_suffix

_FENCE = re.compile(r"(`{3,}|~{3,}) ?\w*")
_DELIMITERS = ",;\t|"
_TOTAL = re.compile(r"((grand|sub)[ -]?)?(totals?|sum|average|mean)( ?\(.*\))?\W*", re.IGNORECASE)


def csv_rows(path: Path, text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row with the line that it starts on. A title above the header is left out."""
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's hint.
        delimiter, text = declared[1], text[declared.end() - 1 :]
    else:
        delimiter = _delimiter(path, text)
    try:
        records = list(_records(path, text, delimiter, quoted=True))
    except InputError:
        if delimiter != "\t":
            raise
        records = list(_records(path, text, delimiter, quoted=False))  # Many programs write TSV with no quoting.
    # Under a blank first name, pandas writes its index.
    titles = [sum(not _blank(cell) for cell in cells) < 2 and cells != ["", cells[-1]] for _, cells in records]
    start = titles.index(False) if titles.count(False) >= max(2, len(titles) / 3) else 0
    if not records:
        return
    header_line, header = records[start][0], [name.strip() for name in records[start][1]]
    if repeated := next((name for name in header if name and header.count(name) > 1), None):
        raise InputError(f"{path}, line {header_line}: two columns are called {repeated!r:.40}. Rename one.")
    # A note may stand below the totals, as a title does above the header.
    last = max((line for (line, _), title in zip(records, titles, strict=True) if not title), default=records[-1][0])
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
        if line >= last and line > records[start + 1][0] and _is_total(cells):
            raise InputError(
                f"{path}, line {line}: {', '.join(filter(None, cells))!r:.60} sums up the rows. Remove it."
            )
        if [cell.strip() for cell in cells] != header:  # Files that were joined repeat their header.
            yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _records(path: Path, text: str, delimiter: str, *, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    lines = text.split("\n")
    # Spaces after a delimiter are the cell's own, unless the header has them too.
    padded = f"{delimiter} " in next((line for line in lines if delimiter in line), "")
    quote = '"' if quoted else None
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quotechar=quote, skipinitialspace=padded, strict=True)
    line = 1
    try:
        for cells in reader:
            if cells and _FENCE.fullmatch(cells[0].strip()) and all(map(_blank, cells[1:])):
                raise InputError(f"{path}, line {line}: this is a Markdown fence. Keep only the rows inside it.")
            spanned = [row.count("\t") + 1 for row in lines[line - 1 : reader.line_num] if row.strip()]
            if delimiter == "\t" and spanned[1:] and min(spanned[0], spanned[-1]) >= max(2, len(cells)):
                raise csv.Error("a double quote joins whole rows into one")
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


def _is_total(cells: Sequence[str]) -> bool:
    """Whether a spreadsheet's sums are in it: a word such as Total, and otherwise only numbers."""
    words = [cell.strip() for cell in cells if re.search(r"[^\W\d]", cell)]
    return len(words) == 1 and bool(_TOTAL.fullmatch(words[0]))


def _blank(cell: str) -> bool:
    return not cell.strip()
