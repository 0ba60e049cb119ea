"""What the pipeline asks of a stage that trains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from drillyard.core.episode import Episode, Group
from drillyard.core.errors import RunError
from drillyard.engine.model.sample import Sample


@dataclass(frozen=True, kw_only=True)
class Batch:
    """What one step learns from: episodes in their groups, and for warm-up the demonstrations as tokens."""

    groups: Sequence[Group] = ()
    samples: Sequence[Sample] = ()
    metrics: Mapping[str, Any] = field(default_factory=dict)

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group.episodes]


class Stage(Protocol):
    """Steps count from 1. `gather` changes nothing that is saved, so it may be interrupted. `learn` may not."""

    def gather(self, step: int) -> Batch: ...

    def learn(self, step: int, batch: Batch) -> dict[str, Any]:
        """Returns the step's metrics."""

    def state(self) -> dict[str, Any]:
        """All but the weights that an exact resume needs, as tensors and plain values."""

    def restore(self, state: Mapping[str, Any]) -> None: ...


class FailureWatch:
    """Stops a stage whose environment has stopped working, and rides out one that had a bad moment."""

    PATIENCE = 3

    def __init__(self, steps: int) -> None:
        self._patience = min(self.PATIENCE, steps)
        self._streak = 0

    def see(self, episodes: Sequence[Episode]) -> None:
        self._streak = 0 if any(episode.score for episode in episodes) else self._streak + 1
        if self._streak >= self._patience:
            raise RunError(f"Every episode failed for {self._streak} steps in a row. The last: {episodes[-1].error}")
