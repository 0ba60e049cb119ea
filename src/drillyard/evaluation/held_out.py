"""A run's evaluation: the same held-out episodes at every stage, first of all as the exported model would play them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from drillyard.core.episode import Episode, Task
from drillyard.engine.policy import ModelPolicy
from drillyard.evaluation.plays import check_key
from drillyard.evaluation.settings import EvalSettings
from drillyard.rollout.loop import Rollout


@dataclass(frozen=True, kw_only=True)
class Played:
    """`decoding` has the `temperature` and `grammar` that the episodes were played with. `by` is `eval.by`."""

    episodes: Sequence[Episode]
    decoding: dict[str, Any] | None = None
    by: str | None = None


class Evaluator(Protocol):
    def __len__(self) -> int: ...

    def modes(self) -> list[str]:
        """The evaluation modes. The exported model's comes first, and has no name."""

    def play(self, mode: str, on_episode: Callable[[Episode], None]) -> Played: ...


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    """`policy` plays as the exported model does, and `as_trained` with GRPO's temperature and grammar."""

    rollout: Rollout
    policy: ModelPolicy
    plays: Sequence[tuple[Task, int]]
    has_tools: bool
    as_trained: ModelPolicy
    settings: EvalSettings

    def __post_init__(self) -> None:
        check_key([task for task, _ in self.plays], self.settings.by, "eval.by")

    def __len__(self) -> int:
        return len(self.plays)

    def modes(self) -> list[str]:
        """Less any that would repeat another."""
        modes = [""]
        for mode in ("grammar", "sampled"):
            if mode in self.settings.also and _decoding(self._policy(mode)) not in map(
                _decoding, map(self._policy, modes)
            ):
                modes.append(mode)
        return modes

    def play(self, mode: str, on_episode: Callable[[Episode], None]) -> Played:
        policy = self._policy(mode)
        episodes = replace(self.rollout, policy=policy).episodes(self.plays, on_episode)
        return Played(episodes=episodes, decoding=_decoding(policy), by=self.settings.by)

    def _policy(self, mode: str) -> ModelPolicy:
        grammars = self.as_trained.grammars if mode and self.has_tools else None
        return replace(self.as_trained if mode == "sampled" else self.policy, grammars=grammars)


def _decoding(policy: ModelPolicy) -> dict[str, Any]:
    return {"temperature": policy.sampling.temperature, "grammar": policy.grammars is not None}
