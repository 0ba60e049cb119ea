"""A run's evaluation: the same held-out episodes at every stage, in each way that the model may be put to use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from drillyard.core.episode import Episode, Task
from drillyard.engine.policy import ModelPolicy
from drillyard.engine.samplers.base import Sampling
from drillyard.rollout.loop import Rollout


class Evaluator(Protocol):
    def __len__(self) -> int: ...

    def ways(self, *, trained: bool) -> list[str]:
        """The recipe's own way of playing comes first, and has no name."""

    def play(self, way: str, on_episode: Callable[[Episode], None]) -> list[Episode]: ...


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    rollout: Rollout
    policy: ModelPolicy
    plays: Sequence[tuple[Task, int]]
    has_tools: bool

    def __len__(self) -> int:
        return len(self.plays)

    def ways(self, *, trained: bool) -> list[str]:
        guided = bool(self.policy.grammars) and self.has_tools and trained
        return ["", *["greedy"] * bool(self.policy.sampling.temperature), *["no_grammar"] * guided]

    def play(self, way: str, on_episode: Callable[[Episode], None]) -> list[Episode]:
        policies = {
            "": self.policy,
            "greedy": replace(self.policy, sampling=Sampling(temperature=0.0)),
            "no_grammar": replace(self.policy, grammars=None),
        }
        return replace(self.rollout, policy=policies[way]).episodes(self.plays, on_episode)
