"""The episodes that most checks read: a few tasks, each played alone by the oracle and by players with no idea."""

import math
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic

from drillyard.core.episode import Episode, Task
from drillyard.core.seeds import derive
from drillyard.envs.base import defines
from drillyard.evaluation.audit.probes import MOST_TURNS, Limited, Rewording, borrowed
from drillyard.interop.sources import Source
from drillyard.rollout.loop import Rollout
from drillyard.rollout.policy import Policy
from drillyard.rollout.scripted import ScriptedPolicy

RESETS_TRIED = 5

PLAYERS: dict[str, Policy] = {
    "oracle": ScriptedPolicy("oracle"),
    "random": Limited(ScriptedPolicy("random"), MOST_TURNS),
    "borrower": Limited(Rewording(borrowed), MOST_TURNS),
}


@dataclass(frozen=True, kw_only=True)
class Survey:
    """`played` holds each player's episodes, on the first of `tasks`.

    A `hurried` survey ran out of time. If that stopped its last episode between two turns, it is also `cut`.
    """

    source: Source
    tasks: Sequence[Task]
    played: dict[str, list[Episode]]
    hurried: bool
    cut: bool
    used_global_generator: bool

    @property
    def episodes(self) -> list[Episode]:
        return [episode for episodes in self.played.values() for episode in episodes]

    @property
    def has_oracle(self) -> bool:
        return "oracle" in self.played


def sample(source: Source, count: int) -> list[Task]:
    """Training tasks from all over the list, and the same ones every time. With none, held-out ones."""
    tasks = source.listed("train") or source.tasks("eval")
    return random.Random(derive("audit")).sample(tasks, min(count, len(tasks)))


def play(source: Source, policy: Policy, tasks: Sequence[Task]) -> list[Episode]:
    """An episode of each task, all at once. A player's seed depends only on the task."""
    rollout = Rollout(make_env=source.make_env.without_models(), policy=policy)
    return rollout.episodes([(task, derive("audit", task.id)) for task in tasks])


def survey(source: Source, count: int, seconds: float, *, hurry: bool = False) -> Survey:
    """Play up to `count` tasks, and begin none after `seconds`. In a `hurry`, also stop between two turns."""
    deadline, before = monotonic() + seconds, _global_generators()
    played: dict[str, list[Episode]] = {
        name: [] for name in PLAYERS if name != "oracle" or defines(source.probe, "oracle")
    }
    tasks: list[Task] = []
    started = False
    late: set[str] = set()
    for task in sample(source, count):
        tasks.append(task)
        for name, episodes in played.items():
            episodes += play(
                source, Limited(PLAYERS[name], deadline=deadline if hurry else math.inf, late=late), [task]
            )
            started |= bool(episodes[-1].opening)
            if not episodes[-1].opening or (hurry and monotonic() > deadline):
                break
        if monotonic() > deadline if started else len(tasks) == RESETS_TRIED:
            break
    after = _global_generators()
    return Survey(
        source=source,
        tasks=tasks,
        played=played,
        hurried=hurry and monotonic() > deadline,
        cut=bool(late),
        used_global_generator=any(after[name] != state for name, state in before.items()),
    )


def _global_generators() -> dict[str, object]:
    states: dict[str, object] = {"random": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        _, key, *position = numpy_random.get_state()
        states["numpy"] = (key.tobytes(), position)
    return states
