"""Where a value stands in what an episode has shown, said so that it can be found again in another task.

For example: in the last result of `read_runbook`, on the row that matches the task, the word after "owner".
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Literal

from drillyard.core.episode import Episode, Message, text_of
from drillyard.rollout.search.text import Row, rows_of, unmarked, words_of

# A message: the tool that returned it, and how many later results of that tool there are.
Origin = tuple[str, int]
# Stands for a tool's name where the player writes a plain reply.
REPLY = "(reply)"

_RECORD_ROWS = (0, 1, 2, 3, -1)  # A record may go on for some rows after the one that matches.
_UNIT = re.compile(r"(?<=\d)[A-Za-z]{1,3}$")


@dataclass(frozen=True)
class Shown:
    """The text of each message so far, with the tool that returned it. `boilerplate` is in every task's opening."""

    messages: tuple[tuple[str, str], ...]
    boilerplate: frozenset[str]

    @classmethod
    def opening(cls, messages: Sequence[Message], boilerplate: frozenset[str]) -> "Shown":
        return cls((), boilerplate).after("", messages)

    @classmethod
    def before(cls, episode: Episode, turn: int, boilerplate: frozenset[str]) -> "Shown":
        shown = cls.opening(episode.opening, boilerplate)
        for earlier in episode.turns[:turn]:
            shown = shown.after(earlier.reply.calls[0].name if earlier.reply.calls else REPLY, earlier.results)
        return shown

    def after(self, tool: str, messages: Sequence[Message]) -> "Shown":
        return replace(self, messages=(*self.messages, (tool, "\n".join(map(text_of, messages)))))

    def by_origin(self) -> dict[Origin, str]:
        """The latest first."""
        later, found = Counter[str](), {}
        for tool, text in reversed(self.messages):
            found[tool, later[tool]] = text
            later[tool] += 1
        return found


@dataclass(frozen=True, kw_only=True)
class Place:
    """A phrase of the message at `origin`.

    Its row is number `row`, counted from the row that best matches the message `like` if there is one, or with None
    the first row that fits. It starts `offset` words from its `anchor`: the row's start or end, the word `label`, or
    the word that matched. It has `length` words, or runs up to that word, or with None to the end of its clause.
    """

    origin: Origin
    like: Origin | None = None
    row: int | None
    anchor: Literal["start", "end", "label", "match"]
    label: str = ""
    offset: int
    length: int | str | None
    unmarked: bool = False

    def read(self, shown: Shown) -> str | None:
        texts = shown.by_origin()
        if self.origin not in texts or (self.like and self.like not in texts):
            return None
        rows, number, matched = rows_of(texts[self.origin]), self.row, 0
        if number is None:
            return next(filter(None, (self._phrase(row, 0) for row in rows)), None)
        if self.like:
            match = matching_row(texts[self.origin], texts[self.like], shown.boilerplate)
            if match is None or (number := number + match[0]) < 0:
                return None
            matched = match[1]
        return self._phrase(rows[number], matched) if -len(rows) <= number < len(rows) else None

    def _phrase(self, row: Row, matched: int) -> str | None:
        words = row.words
        if self.anchor == "label" and self.label not in words:
            return None
        anchors = {"start": 0, "end": len(words), "match": matched}
        start = self.offset + (words.index(self.label) if self.anchor == "label" else anchors[self.anchor])
        if not 0 <= start < len(words):
            return None
        if isinstance(self.length, str):
            end = words.index(self.length, start + 1) if self.length in words[start + 1 :] else len(words) + 1
        else:
            end = start + self.length if self.length else row.clause_end(start)
        if end > len(words):
            return None
        return unmarked(row.phrase(start, end)) if self.unmarked else row.phrase(start, end)


@lru_cache(maxsize=4096)
def matching_row(text: str, like: str, boilerplate: frozenset[str]) -> tuple[int, int] | None:
    """The row of `text` that shares the rarest words with `like`, and the position of the first of them."""
    rows, wanted = rows_of(text), words_of(like) - boilerplate
    rows_with = Counter(word for row in rows for word in wanted.intersection(row.words))
    scored = [
        (-sum(1 / rows_with[word] for word in sorted(shared)), min(map(row.words.index, shared)), number)
        for number, row in enumerate(rows)
        if (shared := wanted.intersection(row.words))
    ]
    return (min(scored)[2], min(scored)[1]) if scored else None


def places_of(value: str, shown: Shown) -> list[Place]:
    """Every place that holds `value`. Those likeliest to hold the right value in another task come first."""
    wanted = [unmarked(word).replace(",", "") for row in rows_of(value) for word in row.words]
    places = [
        replace(place, unmarked=strip)
        for origin, text in shown.by_origin().items()
        for number, row in enumerate(rows_of(text))
        for start in range(len(row.words) if wanted else 0)
        if same(unmarked(row.words[start]), wanted[0]) and start + len(wanted) <= len(row.words)
        for place in _descriptions(shown, origin, number, start, start + len(wanted))
        for strip in [unmarked(value) == value and unmarked(row.words[start]) != row.words[start]]
    ]
    return [place for place in dict.fromkeys(places) if same(place.read(shown), value)]


def same(read: str | None, value: str) -> bool:
    """Whether two texts are one value, as `1,200.50` and `1200.5` are."""
    if read is None or read.casefold() == value.casefold():
        return read is not None
    return value[-1:].isdecimal() and (number := as_number(read)) is not None and number == as_number(value)


def as_number(text: str) -> float | None:
    """It may have a unit, as `25kg` has."""
    digits = _UNIT.sub("", unmarked(text)).replace(",", "")
    if len(digits) > 100 or not digits.removeprefix("-").replace(".", "", 1).isdecimal():
        return None
    return float(digits) if "." in digits else int(digits)


def _descriptions(shown: Shown, origin: Origin, number: int, start: int, end: int) -> Iterator[Place]:
    """Ways to name words `start` up to `end` of a row. The caller keeps those that lead back to them."""
    texts = shown.by_origin()
    rows = rows_of(texts[origin])
    words = rows[number].words
    matches = {
        like: match
        for like, text in reversed(texts.items())
        if like != origin and (match := matching_row(texts[origin], text, shown.boilerplate))
    }
    choices: list[tuple[Origin | None, int | None]] = [
        (like, step) for step in _RECORD_ROWS for like, match in matches.items() if match[0] + step == number
    ]
    choices += [(None, None), (None, number), (None, number - len(rows))]
    lengths: list[int | str | None] = [None, *words[end : end + 1], end - start]
    for (like, row), length in product(choices, lengths):
        place = Place(origin=origin, like=like, row=row, anchor="start", offset=start, length=length)
        if start:
            yield replace(place, anchor="label", label=words[start - 1], offset=1)
        elif row is None and isinstance(length, str) and end > 1:  # Another task's phrase may have more words.
            yield place
        if like and row == 0:
            yield replace(place, anchor="match", offset=start - matches[like][1])
        if row is not None:
            yield from (place, replace(place, anchor="end", offset=start - len(words)))
        if end < len(words) and length == end - start:
            yield replace(place, anchor="label", label=words[end], offset=start - end)
