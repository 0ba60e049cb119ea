"""Several environments as one source of tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from random import Random

from drillyard.core.episode import MixedTask, Split, Task
from drillyard.envs.configured import Judge, User
from drillyard.interop.sources import Source

# Below this many training tasks, rounding would bend the weights. Past the second, a member is sampled.
_FEWEST, _MOST = 1000, 2_000_000


class Mixture(Source):
    """Each member's share of the training tasks is that of its weight, for which its tasks repeat."""

    def __init__(self, members: Mapping[str, Source], weights: Mapping[str, float]) -> None:
        first = next(iter(members.values()))
        self._members, self._weights, self._tasks = members, weights, {}
        self.name, self.arguments, self.only_prompts, self.built_in = " + ".join(members), {}, False, False
        self.probe, self.trainer_state, self.make_env = first.probe, first.trainer_state, first.make_env
        self.add_models((), None)

    def members(self, *, trained: bool = False) -> Mapping[str, Source]:
        return {name: member for name, member in self._members.items() if self._weights[name] or not trained}

    def add_models(self, judges: Sequence[Judge], user: User | None) -> None:
        for member in self._members.values():
            member.add_models(judges, user)
        self.make_env = replace(self.make_env, members={name: m.make_env for name, m in self._members.items()})

    def listed(self, split: Split) -> Sequence[Task]:
        if split not in self._tasks:
            members = self.members(trained=split == "train")
            own = {name: [_mixed(name, task) for task in member.tasks(split)] for name, member in members.items()}
            self._tasks[split] = self._weighted(own) if split == "train" else [t for ts in own.values() for t in ts]
        return self._tasks[split]

    def _weighted(self, own: Mapping[str, Sequence[Task]]) -> list[Task]:
        shares = {name: self._weights[name] / sum(self._weights.values()) for name in own}
        total = max(
            _FEWEST, *(min(len(own[name]) / share, max(_MOST, len(own[name]))) for name, share in shares.items())
        )
        shuffled = {name: cycle(Random(0).sample(tasks, len(tasks))) for name, tasks in own.items()}
        return [task for name, share in shares.items() for task in islice(shuffled[name], max(1, round(total * share)))]


def _mixed(env: str, task: Task) -> MixedTask:
    shared = {key: getattr(task, key) for key in ("seed", "split", "difficulty", "data")}
    return MixedTask(
        id=f"{env}/{task.id}", cluster=task.cluster and f"{env}/{task.cluster}", env=env, own=task, **shared
    )
