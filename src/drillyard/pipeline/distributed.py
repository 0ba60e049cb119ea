"""Playing episodes across the processes of a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from drillyard.core.episode import Episode, Group, Task
from drillyard.engine.model.language_model import LanguageModel
from drillyard.rollout.loop import Rollout


@dataclass(frozen=True, kw_only=True)
class DistributedRollout(Rollout):
    """Each process plays whole groups, and all get every episode. Seeds do not depend on who plays."""

    model: LanguageModel
    together: int = 1

    def groups(self, tasks: Sequence[Task], size: int, seed: int) -> list[Group]:
        return Rollout.groups(replace(self, together=size), tasks, size, seed)

    def episodes(
        self, plays: Sequence[tuple[Task, int]], on_episode: Callable[[Episode], None] = lambda _: None
    ) -> list[Episode]:
        cluster = self.model.cluster
        ranks = [number // self.together % cluster.size for number in range(len(plays))]
        mine = super().episodes([p for p, rank in zip(plays, ranks, strict=True) if rank == cluster.rank], on_episode)
        with self.model.inference():
            self.model.catch_up()
        played = [iter(episodes) for episodes in cluster.gather(mine)]
        return [next(played[rank]) for rank in ranks]
