"""Reading a judge's scores from its answer."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from drillyard.envs.tools import BadCall

TOP = 10


def scores_in(labels: Sequence[str], form: str, answer: Any) -> list[float]:
    """In text, the last object with a score counts: earlier ones may be quoted from the episode."""
    with suppress(IndexError, KeyError):
        given = [found for found in _objects(answer) if labels[0] in found][-1] if isinstance(answer, str) else answer
        scores = [given[label] for label in labels]
        if all(type(score) in (int, float) and 0 <= score <= TOP for score in scores):
            return scores
    raise BadCall(f"answer with {form}, where a score is a number from 0 to {TOP}")


def _objects(text: str) -> Iterator[dict[str, Any]]:
    """The JSON objects in `text`, each after those that are its values. What is in their strings is not looked at."""
    found: list[dict[str, Any]] = []

    def keep(item: dict[str, Any]) -> dict[str, Any]:
        found.append(item)
        return item

    # Judges write LaTeX such as \( in a string with one backslash, which JSON does not allow.
    text = re.sub(r'(\\[\\"])|\\', lambda escape: escape[1] or "\\\\", text)
    decoder, at = json.JSONDecoder(object_hook=keep, strict=False), text.find("{")
    while at >= 0:
        found.clear()
        try:
            end = decoder.raw_decode(text, at)[1]
            yield from found
        except (ValueError, RecursionError):
            end = at + 1
        at = text.find("{", end)
