"""Playing plans within a budget of episodes, and telling a success from the rest."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from drillyard.core.episode import Episode, Outcome, Task
from drillyard.core.seeds import derive
from drillyard.rollout.loop import Rollout
from drillyard.rollout.search.plans import Plan, PlanPolicy, generalised, steps_of
from drillyard.rollout.search.text import words_in, words_of

# Where nothing reports `solved`, a success gets this far from the reward for doing nothing to the best one known.
_NEARLY_BEST = 0.95


class OutOfEpisodes(Exception):
    """The budget is spent."""


class Trials:
    """`usual` has, by tool, the words that its results show in every task. The opening's are under ""."""

    def __init__(self, rollout: Rollout, budget: int, seed: int, on_episode: Callable[[Episode], None]) -> None:
        self.played = 0
        self.best: Episode | None = None
        self.usual: dict[str, frozenset[str]] = {}
        self.reports_solved = False
        self.idle_reward = 0.0
        self.best_reward: float | None = None
        self._look_ups_cost = 0.0
        self._rollout, self._budget, self._seed, self._on_episode = rollout, budget, seed, on_episode

    def play(self, plays: Sequence[tuple[Task, Plan]]) -> list[Episode]:
        """At once. An episode's seed comes from its number, so the order in which they end changes nothing."""
        if self.played + len(plays) > self._budget:
            raise OutOfEpisodes
        seeds = [derive(self._seed, self.played + number) for number in range(len(plays))]
        policy = PlanPolicy({seed: plan for seed, (_, plan) in zip(seeds, plays, strict=True)}, dict(self.usual))
        tasks = [(task, seed) for seed, (task, _) in zip(seeds, plays, strict=True)]
        episodes = replace(self._rollout, policy=policy).episodes(tasks, self._on_episode)
        self.played += len(plays)
        self.reports_solved |= any(episode.score.judged for episode in episodes if episode.score)
        self.best = max(filter(is_sound, [*filter(None, [self.best]), *episodes]), key=merit, default=None)
        return episodes

    def succeeded(self, episode: Episode) -> bool:
        if episode.score is None or not is_sound(episode):
            return False
        if self.reports_solved or self.best_reward is None:
            return episode.score.solved
        gain = episode.score.reward + self._look_ups_cost - self.idle_reward
        return gain >= _NEARLY_BEST * (self.best_reward - self.idle_reward)

    def allow_for(self, informed: Episode, guess: Episode) -> None:
        """Where calls cost reward, a lucky guess is paid best. A success may spend a third of its gain on look-ups."""
        if informed.score and guess.score and self.best_reward is not None:
            cost = guess.score.reward - informed.score.reward
            if self._look_ups_cost < cost <= (self.best_reward - self.idle_reward) / 3:
                self._look_ups_cost = cost

    def news(self, episode: Episode, turn: int) -> frozenset[str]:
        """The words of a turn's result, less those that only repeat its call."""
        step = steps_of(episode)[turn]
        echoed = words_of(" ".join(map(str, step.arguments.values())))
        return words_in(episode.turns[turn].results) - (echoed - self.usual.get(step.tool or "", set()))

    def generalised(self, episode: Episode, others: Sequence[Episode] = ()) -> Plan:
        return generalised(episode, others, self.usual.get("", frozenset()))


def is_sound(episode: Episode) -> bool:
    """Whether it did something, was scored, and had no call refused."""
    return bool(episode.score and episode.turns) and all(turn.well_formed for turn in episode.turns)


def merit(episode: Episode) -> tuple[bool, float, bool, int]:
    """Solved, then better paid, then brought to an end, then shorter."""
    assert episode.score is not None
    finished = episode.outcome == Outcome.FINISHED
    return episode.score.solved, round(episode.score.reward, 9), finished, -len(episode.turns)
