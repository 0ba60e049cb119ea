"""When a stage has nothing left to learn. It is read from the steps' metrics, so a resumed run decides the same."""

from collections.abc import Mapping, Sequence
from typing import Any

from drillyard.core.episode import Group, Score

_DEMONSTRATIONS = 24
_STEPS = 3
# With no `solved`, a reward that has stopped rising may only be stuck, so it gets longer to move.
_STEPS_BY_REWARD = 8


def is_mastered(steps: Sequence[Mapping[str, Any]]) -> bool:
    """`steps` are one stage's so far. Each is measured before the model has learned from its batch."""
    if not steps:
        return False
    if steps[-1]["kind"] == "warmup":
        return _reproduced_in_a_row(steps) >= _DEMONSTRATIONS
    count = _STEPS_BY_REWARD if steps[-1]["solved"] is None else _STEPS
    return len(steps) >= count and all(row.get("mastered_groups") == 1 for row in steps[-count:])


def mastered_share(groups: Sequence[Group]) -> float:
    """The share of groups in which most episodes succeed and none does better, so that greedy play would succeed."""
    scores = [[episode.score for episode in group.episodes if episode.score] for group in groups]
    best_of_all = max((score.reward for own in scores for score in own), default=0.0)

    def succeeds(score: Score, own: Sequence[Score]) -> bool:
        if score.judged:
            return score.solved and score.reward == max(other.reward for other in own)
        return score.reward == best_of_all > 0

    successes = [sum(succeeds(score, own) for score in own) for own in scores]
    return sum(2 * count > len(group.episodes) for count, group in zip(successes, groups, strict=True)) / len(groups)


def _reproduced_in_a_row(steps: Sequence[Mapping[str, Any]]) -> int:
    count = 0
    for row in steps:
        count = count + row["demonstrations"] if row.get("reproduced") == row["demonstrations"] else 0
    return count
