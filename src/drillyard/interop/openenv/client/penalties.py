"""The penalty for an invalid action, which a server never hears of and so never scores: as much as the worst play."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from drillyard.core.waiting import waiting_for

RANDOM_EPISODES = 12
_UNSEEN_LOSS = -1.0  # Where random play never ends an episode. It is what most games pay for a loss.


@dataclass(frozen=True, kw_only=True)
class RandomEpisode:
    """Each step's reward, and whether the last step ended the episode."""

    rewards: Sequence[float | None]
    done: bool


@dataclass(frozen=True, kw_only=True)
class Penalties:
    """The lowest rewards seen of a step, a last step and an episode, none above 0."""

    step: float
    ending: float
    episode: float


class PenaltyEstimator:
    """Finds one server's penalties by random play on fixed seeds, when they are first needed."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._playing = asyncio.Lock()
        self._episodes: list[RandomEpisode] = []

    async def estimate(self, play: Callable[[int], Awaitable[RandomEpisode]]) -> Penalties | None:
        """None if the server pays nothing even for the episodes that finish.

        The caller must hold no session. The random episodes need one, and the server may have room for no other.
        """
        with waiting_for(f"{RANDOM_EPISODES} random episodes at {self._url}, which set an invalid action's penalty"):
            async with self._playing:
                if new := not self._episodes:
                    self._episodes = [await play(seed) for seed in range(RANDOM_EPISODES)]
        played = self._episodes
        if any(e.done for e in played) and all(reward is None for e in played for reward in e.rewards):
            return None
        penalties = Penalties(
            step=min([0.0, *(reward or 0.0 for e in played for reward in e.rewards[: -1 if e.done else None])]),
            ending=min(0.0, min((e.rewards[-1] or 0.0 for e in played if e.done), default=_UNSEEN_LOSS)),
            episode=min([0.0, *(math.fsum(reward or 0.0 for reward in e.rewards) for e in played)]),
        )
        if new:
            logging.getLogger("drillyard").warning(
                f"{self._url} does not score a failure to act. As in its worst random play, a lost turn costs "
                f"{penalties.step:g} and a lost episode {penalties.ending:g}. "
                "The argument unfinished_reward replaces that."
            )
        return penalties
