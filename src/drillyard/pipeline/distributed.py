"""Playing episodes across the processes of a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from drillyard.core.episode import Episode, Group, Task
from drillyard.engine.kernels.threads import stop_openmp_threads
from drillyard.engine.model.language_model import LanguageModel
from drillyard.rollout.loop import Play, Rollout


@dataclass(frozen=True, kw_only=True)
class DistributedRollout(Rollout):
    """Each process plays whole groups, and all get every episode. Seeds do not depend on who plays."""

    model: LanguageModel
    screen: Callable[[Sequence[Task], int], Sequence[Task]] = lambda tasks, seed: tasks
    """Gives other tasks in place of any that repeat a held-out one. Every stage plays its training tasks as groups."""

    def groups(self, tasks: Sequence[Task], size: int, seed: int) -> list[Group]:
        return super().groups(self.screen(tasks, seed), size, seed)

    def episodes(
        self, plays: Sequence[Play], on_episode: Callable[[Episode], None] = lambda _: None, group_size: int = 1
    ) -> list[Episode]:
        cluster = self.model.cluster
        ranks = [number // group_size % cluster.size for number in range(len(plays))]
        own = [play for play, rank in zip(plays, ranks, strict=True) if rank == cluster.rank]
        stop_openmp_threads()  # The sampler has its own.
        mine = super().episodes(own, on_episode, group_size)
        with self.model.inference():
            self.model.catch_up()
        played = [iter(episodes) for episodes in cluster.gather(mine)]
        return [next(played[rank]) for rank in ranks]
