"""Reading a user's list of words."""

import csv
import io
import re
import unicodedata
from pathlib import Path

from drillyard.core.errors import InputError
from drillyard.core.textfile import read_text

LENGTHS = range(2, 16)
MAX_BYTES = 10_000_000

_SEPARATOR = re.compile("[,;|\t]")
_WRAPPING = re.compile(r"""[\s"'\[\]\u200b\ufeff]*+""")
_REMARK = re.compile(r"^(?:#(?![,;|\t]).*|sep=.)$", re.MULTILINE)
_HEADINGS = ("word", "words")


def plain(text: str) -> str:
    """A word in lower case, without the spaces, quotes or brackets around it."""
    for _ in ("front", "back"):
        text = _WRAPPING.sub("", text, count=1)[::-1]
    return unicodedata.normalize("NFC", text.replace("\u0130", "i").lower())  # Its own lower case is two characters.


def read_words(path: Path, length: int | None) -> frozenset[str]:
    """The file's words of this length. With no length given, they must all have the same one."""
    found = _entries(path)
    for line, word in found:
        if not (word[:1].isalpha() and all(unicodedata.category(character)[0] in "LM" for character in word)):
            raise InputError(
                f"{path}, line {line}: {word!r:.40} is not a word. Write one word on each line, in letters only."
            )
    if length is None and found:
        sizes = [len(word) for _, word in found]
        length = max(LENGTHS, key=sizes.count)
        for line, word in found:
            if len(word) not in LENGTHS or len(word) != length:
                wanted = length if length in sizes else f"{LENGTHS[0]} to {LENGTHS[-1]}"
                raise InputError(
                    f"{path}, line {line}: {word!r:.40} has {len(word)} letters, not {wanted}. "
                    "Correct it, or set `length` to take only the words of one length."
                )
    words = frozenset(word for _, word in found if len(word) == length)
    if not words:
        raise InputError(f"{path} has no {f'{length}-letter ' if length else ''}words. Write one word on each line.")
    return words


def _entries(path: Path) -> list[tuple[int, str]]:
    """(line, entry) for each cell that is not blank; under a heading `word`, for that column alone."""
    rows = _rows(path)
    column = _headed_column(path, [cells for _, cells in rows[:2]])
    if column is None:
        return [(line, cell) for line, cells in rows for cell in cells if cell]
    return [(line, "".join(cells[column : column + 1])) for line, cells in rows[1:]]


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    """The rows that are neither blank nor comments. The first separator in the file is the one it uses."""
    text = _REMARK.sub("", read_text(path))
    separator = _SEPARATOR.search(text)
    reader = csv.reader(io.StringIO(text), delimiter=separator[0] if separator else ",", skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            if any(words := [plain(cell) for cell in cells]):
                rows.append((line, words))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Write one word on each line.") from error
    return rows


def _headed_column(path: Path, rows: list[list[str]]) -> int | None:
    """`word` and `words` are also words: outside a table, they are a heading only above a word of another length."""
    for column, cell in enumerate(rows[0] if rows else ()):
        if cell in _HEADINGS:
            below = [word for row in rows[1:] for word in row[column : column + 1] if word]
            if path.suffix.lower() in (".csv", ".tsv") or any(len(word) != len(cell) for word in below):
                return column
    return None
