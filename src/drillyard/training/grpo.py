"""GRPO: play groups of episodes, then move towards those that beat their group.

Departures from the paper: the default loss averages over the step's tokens (DAPO) and not per episode, and the KL
term is off by default. The first update on a batch is on-policy, so it needs no pass for the old policy, and without
a KL term an episode with no advantage needs no pass at all.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from drillyard.episode import Episode, Group, Outcome, Task
from drillyard.model.language_model import LanguageModel
from drillyard.model.passes import Sample, passes
from drillyard.rollout import Rollout
from drillyard.seeds import derive
from drillyard.training.advantages import advantages, is_flat
from drillyard.training.curriculum import SuccessRates
from drillyard.training.draws import draw
from drillyard.training.losses import episode_weights, kl_estimate, token_losses
from drillyard.training.optimizer import Optimizer
from drillyard.training.settings import GrpoSettings
from drillyard.training.stage import Batch, FailureWatch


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
        episodes, advantage, weight = self._worth_a_pass(Batch(groups=kept))
        samples = [sample_of(episode) for episode in episodes]
        reference = self._reference_logprobs(samples)
        old: dict[int, Tensor] = {}

        def loss(index: int, logprobs: Tensor) -> Tensor:
            old.setdefault(index, logprobs.detach())
            losses = token_losses(logprobs, old[index], reference.get(index), advantage[index], settings)
            return losses.sum() * weight[index]

        updates = [
            self._optimizer.update(step, samples, loss, settings.temperature) for _ in range(settings.num_iterations)
        ]
        self._drawn += len(batch.groups)
        if settings.task_sampling == "learnable":
            for group in batch.groups:
                self._success.see(group)
        metrics = updates[-1] | {"skipped_update": any(update["skipped_update"] for update in updates)}
        return metrics | _flat_shares(batch.groups) | _agreement(episodes, old, reference)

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

    def _worth_a_pass(self, batch: Batch) -> tuple[list[Episode], list[float], list[float]]:
        """The episodes that have a gradient, with the advantage and the weight of their tokens."""
        settings = self._settings
        rewards = [[e.score.reward if e.score else None for e in group.episodes] for group in batch.groups]
        every = (value for group in advantages(rewards, settings.scale_rewards) for value in group)
        scored = [(episode, value) for episode, value in zip(batch.episodes, every, strict=True) if value is not None]
        lengths = [
            0
            if settings.mask_truncated_completions and episode.outcome == Outcome.OUT_OF_TOKENS
            else sum(len(turn.sampled_tokens) for turn in episode.turns)
            for episode, _ in scored
        ]
        weights = episode_weights(lengths, settings)
        kept = [i for i, (_, value) in enumerate(scored) if lengths[i] and (value or settings.beta)]
        return [scored[i][0] for i in kept], [scored[i][1] for i in kept], [weights[i] for i in kept]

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


def _agreement(
    episodes: Sequence[Episode], trainer: Mapping[int, Tensor], reference: Mapping[int, Tensor]
) -> dict[str, float | None]:
    """How far the trainer's log-probs are from the sampler's and the reference's. None where no pass was needed."""
    if not episodes:
        return {"logprob_gap": None, "logprob_gap_max": None, "kl": None}
    trainer_logprobs = torch.cat([trainer[index] for index in range(len(episodes))])
    sampler_logprobs = [value for episode in episodes for turn in episode.turns for value in turn.sampler_logprobs]
    gaps = (trainer_logprobs.cpu() - torch.tensor(sampler_logprobs)).abs().tolist()
    kl = None
    if reference:
        kl = kl_estimate(trainer_logprobs, torch.cat([reference[i] for i in range(len(episodes))])).mean().item()
    return {"logprob_gap": fmean(gaps), "logprob_gap_max": max(gaps), "kl": kl}
