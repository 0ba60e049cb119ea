"""A message as rows of words. A row is a line, a sentence, or one object of a JSON value."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from drillyard.core.episode import Message, text_of

# Ids, paths, addresses, times and amounts are one word each.
_WORD = re.compile(r"(?:(?<!\w)(?:[#@$+-]|(?:~|\.\.?)?/\.?))?\w+(?:(?:[-.@+]|/\.?|://|(?<=\d)[:,](?=\d))\w+)*")
# Words with only these between them may be a label and its value, or one name such as `nginx:1.25`.
_GLUE = re.compile(r"[:?#=&%]+")
_ROW_END = re.compile(r"\n|; |(?<=[^\W_]{3}[.?!]) (?=[A-Z])")
_MOST_CHARACTERS = 8000  # Of one message. The rest is not read.


@dataclass(frozen=True)
class Row:
    """`words` are in lower case, and `bounds` says where each is in `text`."""

    text: str
    words: tuple[str, ...]
    bounds: tuple[tuple[int, int], ...]

    def phrase(self, start: int, end: int) -> str:
        """Words `start` up to `end`, as they were written."""
        return self.text[self.bounds[start][0] : self.bounds[end - 1][1]]

    def clause_end(self, start: int) -> int:
        """Where the words from `start` on meet the closing quote, or else punctuation, a column's gap or the end."""
        first = self.bounds[start][0]
        if first and (quote := self.text[first - 1]) in "\"'`" and (closing := self.text.find(quote, first)) > 0:
            return sum(begins < closing for begins, _ in self.bounds)
        end = start + 1
        while end < len(self.words) and self._joins(end):
            end += 1
        return end

    def begins_clause(self, index: int) -> bool:
        return index == 0 or not self._joins(index)

    def glued_end(self, start: int) -> int | None:
        """Where a name of several words ends, if one that is written with no space begins at `start`."""
        end = start + 1
        while self._is_glued(end):
            end += 1
        return end if end > start + 1 and not self._is_glued(start) else None

    def _joins(self, index: int) -> bool:
        return self._gap(index) in (" ", "'", " & ") or self._is_glued(index)

    def _is_glued(self, index: int) -> bool:
        return 0 < index < len(self.words) and bool(_GLUE.fullmatch(self._gap(index)))

    def _gap(self, index: int) -> str:
        return self.text[self.bounds[index - 1][1] : self.bounds[index][0]]


@lru_cache(maxsize=4096)
def rows_of(text: str) -> tuple[Row, ...]:
    try:
        lines = list(_json_lines(json.loads(text))) if text.lstrip().startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        lines = None
    rows, left = [], _MOST_CHARACTERS
    for line in _ROW_END.split(text) if lines is None else lines:
        if found := list(_WORD.finditer(line[: max(left, 0)])):
            rows.append(Row(line, tuple(word[0].casefold() for word in found), tuple(word.span() for word in found)))
        left -= len(line)
    return tuple(rows)


@lru_cache(maxsize=4096)
def words_of(text: str) -> frozenset[str]:
    return frozenset(word for row in rows_of(text) for word in row.words)


def words_in(messages: Iterable[Message]) -> frozenset[str]:
    return words_of("\n".join(map(text_of, messages)))


@lru_cache(maxsize=4096)
def shaped_like(value: str, text: str) -> tuple[str, ...]:
    """The phrases of `text` that have digits and letters where `value` has, as "12 pears" has for "3 figs"."""
    length = sum(len(row.words) for row in rows_of(value))
    phrases = (
        row.phrase(start, start + length) for row in rows_of(text) for start in range(len(row.words) - length + 1)
    )
    return tuple(dict.fromkeys(each for each in phrases if _shape(each) == _shape(value))) if length else ()


def _shape(text: str) -> str:
    return re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", text))


def unmarked(word: str) -> str:
    """Without a leading sign that may or may not belong to the value, as in `#12` or `$40`."""
    return word.lstrip("#@$+")


def _json_lines(value: Any, name: str = "") -> Iterator[str]:
    """`name` is the key that holds `value`. An object's plain fields share a line."""
    if isinstance(value, dict):
        plain = (f'{key}: "{item}"' for key, item in value.items() if not isinstance(item, dict | list))
        yield f"{name} | {', '.join(plain)}"
        for key, item in value.items():
            if isinstance(item, dict | list):
                yield from _json_lines(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _json_lines(item, name)
    else:
        yield f'{name}: "{value}"'
