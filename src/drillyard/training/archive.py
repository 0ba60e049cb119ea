"""The best episodes so far, which later groups start from, as in Go-Explore."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from drillyard.core.episode import Episode, Group
from drillyard.engine.grammar.trail import Trail, trail_of

_MOST_KEPT = 16
# An episode that this many groups have not bettered is dropped, or a few tasks would be learned by heart.
_MOST_VISITS = 4


@dataclass(frozen=True, kw_only=True)
class Entry:
    task: str
    reward: float
    trail: Trail
    visits: int = 0


class Archive:
    """`entries` has at most one for a task: the best first, and of equals the newest."""

    def __init__(self, state: Iterable[Mapping[str, Any]] = ()) -> None:
        self.entries = [Entry(**entry) for entry in state]

    def state(self) -> list[dict[str, Any]]:
        return [vars(entry) for entry in self.entries]

    def see(self, groups: Sequence[Group]) -> None:
        for group in groups:
            known = next((entry for entry in self.entries if entry.task == group.task.id), None)
            found = max(_promising(group), key=lambda entry: entry.reward, default=None)
            if found and (known is None or found.reward > known.reward):
                self.entries = [found, *(entry for entry in self.entries if entry is not known)]
            elif known:
                self.entries[self.entries.index(known)] = replace(known, visits=known.visits + 1)
        fresh = [entry for entry in self.entries if entry.visits < _MOST_VISITS]
        self.entries = sorted(fresh, key=lambda entry: entry.reward, reverse=True)[:_MOST_KEPT]


def _promising(group: Group) -> list[Entry]:
    rewards = [episode.score.reward for episode in group.episodes if episode.score]
    return [
        Entry(task=group.task.id, reward=episode.score.reward, trail=trail_of(episode))
        for episode in group.episodes
        if episode.score and episode.score.reward > min(rewards) and _repeatable(episode)
    ]


def _repeatable(episode: Episode) -> bool:
    return bool(episode.turns) and all(turn.grammar and not (turn.cut or turn.restart) for turn in episode.turns)
