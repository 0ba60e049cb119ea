"""When a stage has nothing left to learn. It is read from the steps' metrics, so a resumed run decides the same."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

_STEPS = 3
_LOSS = 0.05  # Of a whole demonstration: the model would write 95% of them exactly.
_ALL_SOLVED = 0.9


def is_mastered(steps: Sequence[Mapping[str, Any]]) -> bool:
    """`steps` are one stage's so far. A warm-up step's loss is measured before it has learned from that batch."""
    if len(latest := steps[-_STEPS:]) < _STEPS:
        return False
    if latest[0]["kind"] == "warmup":
        return all(0 < row["demonstrations"] * _LOSS > row["loss"] * row["trained_tokens"] for row in latest)
    return fmean(row.get("flat_all_solved") or 0.0 for row in latest) >= _ALL_SOLVED
