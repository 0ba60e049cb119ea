"""GRPO: play groups of episodes, then move towards those that beat their group.

Departures from the paper: the default loss averages over the step's tokens (DAPO) and not per episode, and the KL
term is off by default. The first update on a batch is on-policy, so it needs no pass for the old policy, and without
a KL term an episode with no advantage needs no pass at all.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from drillyard.episode import Episode, Group, Outcome, Task
from drillyard.model.language_model import LanguageModel
from drillyard.model.passes import Sample, passes
from drillyard.rollout import Rollout
from drillyard.seeds import derive
from drillyard.training.advantages import advantages, is_flat
from drillyard.training.agreement import agreement
from drillyard.training.curriculum import SuccessRates
from drillyard.training.draws import draw
from drillyard.training.losses import episode_weights, token_losses
from drillyard.training.optimizer import Optimizer
from drillyard.training.settings import GrpoSettings
from drillyard.training.stage import Batch, FailureWatch


@dataclass(frozen=True, kw_only=True)
class _Lesson:
    """`weight` is what each of the episode's tokens counts for in the step's loss."""

    episode: Episode
    advantage: float
    weight: float


class Grpo:
    def __init__(
        self, model: LanguageModel, rollout: Rollout, tasks: Sequence[Task], settings: GrpoSettings, seed: int
    ) -> None:
        self._model = model
        self._rollout = rollout
        self._tasks = tasks
        self._settings = settings
        self._seed = seed
        self._optimizer = Optimizer(model, settings, default_rate=5e-5 if model.adapter else 2e-6)
        self._reference = model.snapshot() if settings.beta else None
        self._watch = FailureWatch(settings.steps)
        self._drawn = 0
        self._success = SuccessRates()

    def gather(self, step: int) -> Batch:
        settings, groups = self._settings, list[Group]()
        for attempt in range(1 + settings.max_redraws):
            if wanted := settings.tasks_per_step - sum(not _flat(group) for group in groups):
                tasks = self._draw(self._drawn + len(groups), wanted)
                seed = derive(self._seed, step, attempt) if attempt else derive(self._seed, step)
                groups += self._rollout.groups(tasks, settings.group_size, seed)
        batch = Batch(groups=groups)
        self._watch.see(batch.episodes)
        return batch

    def learn(self, step: int, batch: Batch) -> dict[str, Any]:
        settings = self._settings
        # Redraws take the places of flat groups.
        kept = sorted(batch.groups, key=_flat)[: settings.tasks_per_step] if settings.max_redraws else batch.groups
        lessons = self._own_lessons(kept)
        samples = [sample_of(lesson.episode) for lesson in lessons]
        sampled = [_sampler_logprobs(lesson.episode).to(self._model.device) for lesson in lessons]
        reference = self._reference_logprobs(samples)
        old: dict[int, Tensor] = {}

        def loss(index: int, logprobs: Tensor) -> Tensor:
            lesson = lessons[index]
            old.setdefault(index, logprobs.detach())
            inexact = None if lesson.episode.turns[0].exact else sampled[index]
            losses = token_losses(logprobs, old[index], reference.get(index), lesson.advantage, settings, inexact)
            return losses.sum() * lesson.weight

        updates = [
            self._optimizer.update(step, samples, loss, settings.temperature) for _ in range(settings.num_iterations)
        ]
        self._drawn += len(batch.groups)
        if settings.task_sampling == "learnable":
            for group in batch.groups:
                self._success.see(group)
        metrics = updates[-1] | {"skipped_update": any(update["skipped_update"] for update in updates)}
        return metrics | _flat_shares(batch.groups) | agreement(self._model.cluster, old, sampled, reference)

    def state(self) -> dict[str, Any]:
        state = {"optimizer": self._optimizer.state(), "reference": self._reference}
        return state | {"drawn": self._drawn, "success": self._success.rates}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._optimizer.restore(state["optimizer"])
        self._reference, self._drawn = state["reference"], state["drawn"]
        self._success = SuccessRates(state["success"])

    def _draw(self, position: int, count: int) -> list[Task]:
        if self._settings.task_sampling == "learnable":
            return self._success.draw(self._tasks, count, derive(self._seed, "learnable", position))
        return draw(self._tasks, position, count, self._seed)

    def _own_lessons(self, groups: Sequence[Group]) -> list[_Lesson]:
        """The episodes that have a gradient and are this process's. Weights count those of every process."""
        settings, cluster = self._settings, self._model.cluster
        rewards = [[e.score.reward if e.score else None for e in group.episodes] for group in groups]
        scored = [
            (number, episode, advantage)
            for number, values in enumerate(advantages(rewards, settings.scale_rewards))
            for episode, advantage in zip(groups[number].episodes, values, strict=True)
            if advantage is not None
        ]
        lengths = [self._trained_tokens(episode) for _, episode, _ in scored]
        weights = episode_weights(lengths, settings)
        by_group: dict[int, list[_Lesson]] = defaultdict(list)
        for (number, episode, advantage), length, weight in zip(scored, lengths, weights, strict=True):
            if length and (advantage or settings.beta):
                by_group[number].append(_Lesson(episode=episode, advantage=advantage, weight=weight))
        return [lesson for group in list(by_group.values())[cluster.rank :: cluster.size] for lesson in group]

    def _trained_tokens(self, episode: Episode) -> int:
        if self._settings.mask_truncated_completions and episode.outcome == Outcome.OUT_OF_TOKENS:
            return 0
        return sum(len(turn.sampled_tokens) for turn in episode.turns)

    def _reference_logprobs(self, samples: Sequence[Sample]) -> dict[int, Tensor]:
        if self._reference is None:
            return {}
        with self._model.swapped(self._reference):
            parts = self._model.within_memory(lambda: list(passes(self._model, samples, self._settings.temperature)))
            return {index: logprobs for part in parts for index, logprobs in part.items()}


def sample_of(episode: Episode) -> Sample:
    """The episode's tokens exactly as they were sampled. Only the model's own are targets."""
    tokens: list[int] = []
    targets: list[int] = []
    for turn in episode.turns:
        tokens += turn.context_tokens
        targets += range(len(tokens), len(tokens) + len(turn.sampled_tokens))
        tokens += turn.sampled_tokens
    return Sample(tokens=tuple(tokens), targets=tuple(targets))


def _sampler_logprobs(episode: Episode) -> Tensor:
    return torch.tensor([logprob for turn in episode.turns for logprob in turn.sampler_logprobs])


def _flat(group: Group) -> bool:
    return is_flat([episode.score.reward for episode in group.episodes if episode.score])


def _flat_shares(groups: Sequence[Group]) -> dict[str, float]:
    """The share of groups with nothing to teach, and how much of that is all solved or none solved."""
    scored = [group for group in groups if any(episode.score for episode in group.episodes)]
    flat = [[e.score.solved for e in group.episodes if e.score] for group in scored if _flat(group)]
    total = max(len(scored), 1)
    return {
        "flat_groups": len(flat) / total,
        "flat_all_solved": sum(all(solved) for solved in flat) / total,
        "flat_all_failed": sum(not any(solved) for solved in flat) / total,
    }
