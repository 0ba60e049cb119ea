"""How much better each episode did than the others on its task."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Literal


def advantages(
    groups: Sequence[Sequence[float | None]], scale: Literal["group", "batch", "none"]
) -> list[list[float | None]]:
    """Rewards, centred within each group. None, an excluded episode, stays None and counts in no statistic."""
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


def is_flat(rewards: Sequence[float]) -> bool:
    """Whether a group has nothing to teach. Rounding error is flat too: scaling would make it an advantage."""
    return not rewards or max(rewards) - min(rewards) <= 1e-12 * max(map(abs, rewards))
