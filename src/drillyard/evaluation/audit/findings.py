"""What one check found."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from statistics import fmean
from typing import Any, Literal

from drillyard.core.episode import Episode

# Those that can be waived.
Check = Literal["splits", "repeatable", "varied", "rewards", "oracle", "quit", "repeat", "junk"]


class Status(StrEnum):
    PASS = "pass"
    WARNING = "warning"
    FAIL = "fail"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Finding:
    """`advice` says what to do, and is empty only for a pass. A `fatal` failure also stops `train`."""

    check: str
    status: Status
    message: str
    advice: str = ""
    figures: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    fatal: bool = field(default=False, kw_only=True)

    def text(self) -> str:
        return f"{self.message} {self.advice}".rstrip()

    def waived(self, checks: Collection[str]) -> "Finding":
        if self.check not in checks or self.status != Status.FAIL:
            return self
        return replace(self, status=Status.WARNING, message=f"Waived: {self.message}", fatal=False)

    def record(self) -> dict[str, Any]:
        told = {"check": self.check, "status": self.status.value, "message": self.message, "advice": self.advice}
        return told | {"figures": dict(self.figures)}


def paired_means(first: Iterable[Episode], second: Iterable[Episode]) -> tuple[float, float, int] | None:
    """Each side's mean reward on the tasks that both have a score for, and the number of those tasks."""
    left, right = ({e.task.id: e.score.reward for e in episodes if e.score} for episodes in (first, second))
    if not (shared := left.keys() & right.keys()):
        return None
    return fmean(left[task] for task in shared), fmean(right[task] for task in shared), len(shared)
