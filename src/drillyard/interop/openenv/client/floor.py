"""What a model's failure to act costs on a server that never hears of it: as much as the worst play."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

PLAYS = 12
_UNSEEN_LOSS = -1.0  # Where random play never ends an episode. It is what most games pay for a loss.


@dataclass(frozen=True, kw_only=True)
class Play:
    """Each step's reward, and whether the last step ended the episode."""

    rewards: Sequence[float | None]
    done: bool


@dataclass(frozen=True, kw_only=True)
class Floor:
    """The lowest rewards seen of a step, a last step and an episode, none above 0."""

    step: float
    ending: float
    episode: float


class Floors:
    """One server's, found by random play on fixed seeds when it is first needed."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._finding = asyncio.Lock()
        self._plays: list[Play] = []

    async def find(self, play: Callable[[int], Awaitable[Play]]) -> Floor | None:
        """None if the server pays nothing even for the episodes that finish."""
        async with self._finding:
            if new := not self._plays:
                self._plays = [await play(seed) for seed in range(PLAYS)]
        plays = self._plays
        if any(p.done for p in plays) and all(reward is None for p in plays for reward in p.rewards):
            return None
        floor = Floor(
            step=min([0.0, *(reward or 0.0 for p in plays for reward in p.rewards[: -1 if p.done else None])]),
            ending=min(0.0, min((p.rewards[-1] or 0.0 for p in plays if p.done), default=_UNSEEN_LOSS)),
            episode=min([0.0, *(math.fsum(reward or 0.0 for reward in p.rewards) for p in plays)]),
        )
        if new:
            logging.getLogger("drillyard").warning(
                f"{self._name} does not score a failure to act. As in its worst random play, a lost turn costs "
                f"{floor.step:g} and a lost episode {floor.ending:g}. The argument unfinished_reward replaces that."
            )
        return floor
