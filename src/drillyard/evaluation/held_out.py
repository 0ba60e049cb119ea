"""A run's evaluation: the same held-out episodes at every stage, in each way that the model may be put to use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from drillyard.core.episode import Task
from drillyard.engine.policy import ModelPolicy
from drillyard.engine.samplers.base import Sampling
from drillyard.rollout.loop import Rollout


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    """`every` is the number of steps between evaluations in mid-stage, or 0."""

    rollout: Rollout
    plays: Sequence[tuple[Task, int]]
    every: int
    has_tools: bool

    def ways(self, *, trained: bool) -> dict[str, Rollout]:
        """The recipe's own way of playing has no name."""
        policy, ways = self.rollout.policy, {"": self.rollout}
        assert isinstance(policy, ModelPolicy)
        if policy.sampling.temperature:
            ways["greedy"] = replace(self.rollout, policy=replace(policy, sampling=Sampling(temperature=0.0)))
        if policy.grammars and self.has_tools and trained:
            ways["no_grammar"] = replace(self.rollout, policy=replace(policy, grammars=None))
        return ways
