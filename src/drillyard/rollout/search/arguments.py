"""Drawing an argument at random, from its schema and from what the episode has shown.

Any word or short phrase can be drawn. Hints make some likelier: it differs from task to task, it follows a word of the
parameter's name, it looks like a thing's name, it is on the row that matches the task, or it came in the latest result.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import ceil, floor
from random import Random
from typing import Any

from drillyard.rollout.search.places import Shown, as_number, matching_row, same
from drillyard.rollout.search.text import Row, rows_of, unmarked, words_of

Schema = Mapping[str, Any]
# By tool, the words that its results have in every task. The opening's are under "".
Usual = Mapping[str, frozenset[str]]
# Where tasks are worded in several ways, this key has the words of them all.
WORDINGS = "(wordings)"

_STRONG_HINT, _WEAK_HINT = 12.0, 4.0
_PHRASE = 0.15  # The weight of some words in a row, against one word.
_LONGEST_PHRASE = 4  # But for a whole clause, or a whole run of words that differ from task to task.
_LONGEST_NAME = 3  # Words that have a row to themselves, or that end a clause after an article.
_ARTICLES = ("a", "an", "the")
_FIELD_WORDS = 3  # A row as short as this may be a field of the record that an earlier row began.
_FROM_SCHEMA = 0.1  # The share of strings that are taken from the tool's description.
_AGAIN = 0.4  # How often an argument repeats the one of its name that another tool was given.
_OPTIONAL = 0.3  # How often an optional argument is given.
_SMALL_NUMBERS, _WIDEST_RANGE = range(21), 200


def resolved(schema: Schema, root: Schema) -> Schema:
    """With a reference followed, and of several types the first that is not null."""
    if not isinstance(schema, Mapping):  # `true` allows anything.
        return {}
    if "$ref" in schema:
        return root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {})
    options = (resolved(each, root) for each in schema.get("anyOf", schema.get("oneOf", ())))
    if option := next((each for each in options if each.get("type") != "null"), None):
        return option
    if isinstance(kinds := schema.get("type"), list):
        return {**schema, "type": next((kind for kind in kinds if kind != "null"), "null")}
    return {**schema, "enum": [schema["const"]]} if "const" in schema else schema


def options_in(schema: Schema) -> Sequence[Any]:
    """The values of an enum or a boolean. Other types have none."""
    return schema.get("enum") or ((True, False) if schema.get("type") == "boolean" else ())


def typed(text: str, schema: Schema) -> Any:
    """`text` as a value of the schema, or None if it is not one."""
    if options := options_in(schema):
        return next((option for option in options if same(text, str(option))), None)
    if schema.get("type") not in ("integer", "number"):
        return text
    if (number := as_number(text)) is None or schema["type"] == "number":
        return number
    return int(number) if number == int(number) else None


class Draws:
    """Arguments for one call of `function`, which is a tool's schema. `given` has other tools' last, by name.

    With `latest`, they are copied from the latest message wherever it has one of the type.
    """

    def __init__(
        self, function: Schema, shown: Shown, given: Mapping[str, Any], usual: Usual, rng: Random, *, latest: bool
    ) -> None:
        self._function, self._usual, self._rng, self._latest = function, usual, rng, latest
        self._shown = replace(shown, messages=shown.messages[-1:]) if latest else shown
        self._given = {} if latest else given
        if WORDINGS in usual and rng.random() < 0.5:  # Not always, since a long phrase that recurs may be a value.
            self._usual = {**usual, "": usual[WORDINGS]}

    def value(self, name: str, schema: Schema, depth: int = 0) -> Any:
        schema, rng = resolved(schema, self._function.get("parameters", {})), self._rng
        kind = schema.get("type")
        if options := options_in(schema):
            return rng.choice(options)
        if kind == "null" or depth > 4:  # A schema may refer to itself.
            return None
        if kind == "object":
            fields, required = schema.get("properties", {}), schema.get("required", ())
            given = [field for field in fields if field in required or rng.random() < _OPTIONAL]
            return {field: self.value(field, fields[field], depth + 1) for field in given}
        if kind == "array":
            count = max(schema.get("minItems", 0), rng.choice((1, 1, 2)))
            return [self.value(name, schema.get("items", {}), depth + 1) for _ in range(count)]
        if name in self._given and rng.random() < _AGAIN and (again := typed(str(self._given[name]), schema)):
            return again
        if kind in ("integer", "number"):
            copied = self._copied(name, numeric=True) if self._latest or rng.random() < 0.6 else None
            number = None if copied is None else typed(copied, schema)
            return rng.choice(_numbers(schema)) if number is None else number
        if rng.random() < _FROM_SCHEMA and (described := self._described(schema)):
            return rng.choice(described)
        return self._copied(name, numeric=False) or ""

    def is_visible(self, value: Any, schema: Schema) -> bool:
        """Whether a model could have read this value, in the episode or in the tool's schema."""
        if "enum" in schema or isinstance(value, bool | None):
            return True
        if not isinstance(value, str):
            words = (word for _, text in self._shown.messages for word in words_of(text))
            return value in _numbers(schema) or any(as_number(word) == value for word in words)
        seen = [*(words_of(text) for _, text in self._shown.messages), words_of(" ".join(self._described(schema)))]
        wanted = set(map(unmarked, words_of(value)))
        return any(wanted <= words or wanted <= set(map(unmarked, words)) for words in seen)

    def _described(self, schema: Schema) -> list[str]:
        rows = rows_of(f"{schema.get('description', '')}\n{self._function.get('description', '')}")
        return [row.phrase(index, index + 1) for row in rows for index in range(len(row.words))]

    def _copied(self, name: str, *, numeric: bool) -> str | None:
        messages, pools, weights = self._shown.messages, [], []
        for number, (tool, text) in enumerate(messages):
            earlier = (matching_row(text, other, self._shown.boilerplate) for _, other in messages[:number])
            matching = frozenset(match[0] for match in earlier if match)
            pool = _candidates(text, name, numeric, self._usual.get(tool, frozenset()), matching)
            if pool:
                # A long message gets more draws than a short one, but does not crowd it out.
                pools.append(pool)
                weights.append(sum(pool.values()) ** 0.5 * (2.0 if 0 < number == len(messages) - 1 else 1.0))
        if not pools:
            return None
        pool = self._rng.choices(pools, weights)[0]
        return self._rng.choices(list(pool), list(pool.values()))[0]


@lru_cache(maxsize=4096)
def _candidates(
    text: str, name: str, numeric: bool, usual: frozenset[str], matching: frozenset[int]
) -> dict[str, float]:
    """Each phrase of `text` with its weight as the argument `name`. `matching` are rows' numbers."""
    labels, found = _parts(name), dict[str, float]()
    rows = rows_of(text)
    for number, row in enumerate(rows):
        for start, end, weight in _spans(row, usual):
            weight *= _STRONG_HINT if start and labels & _parts(row.words[start - 1]) else 1.0
            if number in matching and len(rows) > 1:
                weight *= _WEAK_HINT * len(rows) ** 0.5
            elif len(row.words) <= _FIELD_WORDS and matching.intersection(range(number - 3, number)):
                weight *= _WEAK_HINT
            phrase = row.phrase(start, end)
            for value, share in ((phrase, 1.0), (unmarked(phrase), 0.3)):
                if not numeric or as_number(value) is not None:
                    found[value] = max(found.get(value, 0.0), weight * share)
    return found


def _spans(row: Row, usual: frozenset[str]) -> Iterator[tuple[int, int, float]]:
    """Where each phrase starts and ends, and its weight."""
    varies = [word not in usual for word in row.words]
    for start in range(len(row.words)):
        clause = row.clause_end(start)
        run = next((index for index in range(start, clause) if not varies[index]), clause)
        begins = row.begins_clause(start)
        for end in sorted({*range(start + 1, min(start + _LONGEST_PHRASE, clause) + 1), clause, max(run, start + 1)}):
            whole_run = end == run and (begins or not varies[start - 1])
            whole = end == start + 1 or whole_run or (begins and end == clause)
            short = end == clause and end - start <= _LONGEST_NAME
            named = short and (row.words[start - 1] in _ARTICLES if start else end == len(varies) and varies[0])
            whole |= named
            hint = _STRONG_HINT if whole_run or named else _WEAK_HINT if end <= run else 1.0
            yield start, end, hint * (1.0 if whole else _PHRASE)
        if glued := row.glued_end(start):
            yield start, glued, _STRONG_HINT if any(varies[start:glued]) else 1.0


@lru_cache(maxsize=4096)
def _parts(name: str) -> frozenset[str]:
    return frozenset(part.casefold() for part in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name))


def _numbers(schema: Schema) -> range:
    """The whole numbers that the schema allows, if they are few, and otherwise the first of them."""
    low = ceil(schema.get("minimum", min(0, schema.get("maximum", 0))))
    high = floor(schema.get("maximum", low + len(_SMALL_NUMBERS) - 1))
    return range(low, max(low, min(high, low + _WIDEST_RANGE)) + 1)
