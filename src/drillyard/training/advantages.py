"""How much better each episode, or each turn, did than the others on its task."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Literal

from drillyard.core.episode import Episode, Group, text_of


def advantages(
    groups: Sequence[Sequence[float | None]], scale: Literal["group", "batch", "none"], batch: Sequence[float] = ()
) -> list[list[float | None]]:
    """Rewards, centred within each group. None, an excluded episode, stays None and counts in no statistic.

    `batch` holds the step's rewards, where `groups` are not those.
    """
    if is_flat(batch):  # There is no spread to divide by.
        batch = [reward for group in groups for reward in group if reward is not None]
    batch_spread = stdev(batch) if scale == "batch" and len(batch) > 1 else 0.0
    result: list[list[float | None]] = []
    for group in groups:
        rewards = [reward for reward in group if reward is not None]
        if is_flat(rewards):
            result.append([None if reward is None else 0.0 for reward in group])
            continue
        mean = fmean(rewards)
        divisor = 1.0 if scale == "none" else (stdev(rewards) if scale == "group" else batch_spread) + 1e-4
        result.append([None if reward is None else (reward - mean) / divisor for reward in group])
    return result


def turn_advantages(
    episodes: Sequence[Episode],
    whole: Sequence[float],
    scale: Literal["group", "batch", "none"],
    batch: Sequence[float],
) -> list[list[float]]:
    """For one group's scored episodes, given the advantage of each as a `whole`: that of each of their turns.

    Turns that answer the same observation are compared by the reward that was still to come, as in GiGPO. A turn's
    advantage is the mean of that and its episode's, or its episode's alone if no other turn had its observation.
    Scaled by batch, both are divided by the spread of `batch`, the step's rewards.
    """
    peers: dict[tuple[str, ...], list[tuple[int, int, float]]] = defaultdict(list)
    for member, episode in enumerate(episodes):
        heard, to_come = episode.opening, episode.score.reward if episode.score else 0.0
        for place, turn in enumerate(episode.turns):
            peers[tuple(map(text_of, heard))].append((member, place, to_come))
            heard, to_come = turn.results, to_come - turn.reward
    compared = [turns for turns in peers.values() if len({member for member, _, _ in turns}) > 1]
    result = [[advantage] * len(episode.turns) for episode, advantage in zip(episodes, whole, strict=True)]
    returns = [[round(to_come, 9) for _, _, to_come in turns] for turns in compared]
    for turns, values in zip(compared, advantages(returns, scale, batch), strict=True):
        for (member, place, _), value in zip(turns, values, strict=True):
            result[member][place] = (whole[member] + (value or 0.0)) / 2
    return result


def is_flat_group(group: Group) -> bool:
    return is_flat([episode.score.reward for episode in group.episodes if episode.score])


def is_flat(rewards: Sequence[float]) -> bool:
    """Whether a group has nothing to teach. Rounding error is flat too: scaling would make it an advantage."""
    return not rewards or max(rewards) - min(rewards) <= 1e-12 * max(map(abs, rewards))
