"""GRPO: play groups of episodes, then move towards those that beat their group.

Departures from the paper: the default loss averages over the step's tokens (DAPO) and not per episode, and the KL
term is off by default. The first update on a batch is on-policy, so it needs no pass for the old policy, and without
a KL term an episode with no advantage needs no pass at all.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from drillyard.core.episode import Episode, Group, Task
from drillyard.core.seeds import derive
from drillyard.engine.grammar.exploration import Endings
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.passes import passes
from drillyard.engine.model.sample import Sample
from drillyard.engine.policy import ModelPolicy
from drillyard.rollout.loop import Rollout
from drillyard.training.advantages import is_flat
from drillyard.training.agreement import agreement
from drillyard.training.archive import Archive
from drillyard.training.curriculum import SuccessRates
from drillyard.training.draws import draw_tasks
from drillyard.training.losses import format_losses, token_losses
from drillyard.training.optimizer import Optimizer
from drillyard.training.overlap import Overlap
from drillyard.training.samples import samples_by_group
from drillyard.training.settings import GrpoSettings
from drillyard.training.stage import Batch, FailureWatch

# The part of a phase over which exploration falls to nothing. The rest trains the policy as it will be used.
_EXPLORING = 0.75


class Grpo:
    def __init__(
        self,
        model: LanguageModel,
        rollout: Rollout,
        tasks: Sequence[Task],
        settings: GrpoSettings,
        seed: int,
        overlap: Overlap | None = None,
    ) -> None:
        self._overlap = overlap
        self._model = model
        self._rollout = rollout
        self._tasks = tasks
        self._by_id = {task.id: task for task in tasks} if settings.revisits else {}
        self._settings = settings
        self._seed = seed
        self._optimizer = Optimizer(model, settings, _default_rate(model, settings))
        self._reference = model.snapshot() if settings.beta else None
        self._watch = FailureWatch(settings.steps)
        self._drawn = 0
        self._success = SuccessRates()
        self._endings = Endings()
        self._archive = Archive()

    def gather(self, step: int) -> Batch:
        batch = (self._overlap and self._overlap.take()) or self._play(step, self._drawn)
        self._watch.see(batch.episodes)
        return batch

    def learn(self, step: int, batch: Batch) -> dict[str, Any]:
        settings, drawn, update = self._settings, self._drawn + len(batch.groups), partial(self._update, step, batch)
        versions = [turn.policy_version for episode in batch.episodes for turn in episode.turns]
        lag = max((self._model.version - version for version in versions if version is not None), default=0)
        if self._overlap and step < settings.steps:
            metrics = self._overlap.together(update, partial(self._play, step + 1, drawn))
        else:
            metrics = update()
        self._drawn = drawn
        if settings.exploration or settings.revisits:
            self._endings.see(batch.episodes)
        if settings.revisits:
            self._archive.see(batch.groups)
        if settings.task_sampling == "learnable":
            for group in batch.groups:
                self._success.see(group)
        return metrics | _flat_shares(batch.groups) | {"policy_lag": lag}

    def _play(self, step: int, drawn: int) -> Batch:
        settings, groups = self._settings, list[Group]()
        rollout, metrics, revisited = self._rollout, {}, list[Task]()
        if (settings.exploration or settings.revisits) and isinstance(rollout.policy, ModelPolicy):
            left = max(0.0, 1 - (step - 1) / (_EXPLORING * settings.steps))
            metrics["exploration"] = (settings.exploration or 0.0) * left
            entries = self._archive.entries[: settings.revisits]
            revisited = [self._by_id[entry.task] for entry in entries]
            policy = replace(
                rollout.policy,
                exploration=metrics["exploration"],
                final_tools=self._endings.final_tools(),
                trails={entry.task: entry.trail for entry in entries},
            )
            rollout = replace(rollout, policy=policy)
        for attempt in range(1 + settings.max_redraws):
            if wanted := settings.tasks_per_step - sum(not _flat(group) for group in groups):
                tasks = self._draw(drawn + len(groups), wanted)
                if not attempt:
                    tasks[: len(revisited)] = revisited
                seed = derive(self._seed, step, attempt) if attempt else derive(self._seed, step)
                with nullcontext() if self._overlap else self._model.keeping():  # Then the model is the update's.
                    groups += rollout.groups(tasks, settings.group_size, seed)
        return Batch(groups=groups, metrics=metrics)

    def _update(self, step: int, batch: Batch) -> dict[str, Any]:
        settings = self._settings
        # Redraws take the places of flat groups.
        kept = sorted(batch.groups, key=_flat)[: settings.tasks_per_step] if settings.max_redraws else batch.groups
        cluster = self._model.cluster
        items = [one for group in samples_by_group(kept, settings)[cluster.rank :: cluster.size] for one in group]
        samples = [item.sample for item in items]
        sampled = [_sampler_logprobs(item.episode).to(self._model.device) for item in items]
        reference = self._reference_logprobs([replace(sample, grammar=()) for sample in samples])
        old: dict[int, Tensor] = {}

        def loss(index: int, scored: Tensor) -> Tensor:
            sample = samples[index]
            logprobs, *with_and_without = scored.split(len(sample.targets))
            old.setdefault(index, logprobs.detach())
            inexact = None if items[index].episode.turns[0].exact else sampled[index]
            advantages = scored.new_tensor(sample.advantages)
            losses = token_losses(logprobs, old[index], reference.get(index), advantages, settings, inexact)
            if with_and_without:
                losses = losses + format_losses(with_and_without[0], with_and_without[1], advantages)
            return losses @ scored.new_tensor(sample.weights)

        updates = [
            self._optimizer.update(step, samples, loss, settings.temperature) for _ in range(settings.num_iterations)
        ]
        self._model.kept = None
        metrics = updates[-1] | {"skipped_update": any(update["skipped_update"] for update in updates)}
        return metrics | agreement(self._model.cluster, old, sampled, reference)

    def state(self) -> dict[str, Any]:
        state = {"optimizer": self._optimizer.state(), "reference": self._reference, "endings": self._endings.lead}
        return state | {"drawn": self._drawn, "success": self._success.rates, "archive": self._archive.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._optimizer.restore(state["optimizer"])
        self._reference, self._drawn = state["reference"], state["drawn"]
        self._success = SuccessRates(state["success"])
        self._endings = Endings(state.get("endings", {}))
        self._archive = Archive(state.get("archive", ()))

    def _draw(self, position: int, count: int) -> list[Task]:
        if self._settings.task_sampling == "learnable":
            return self._success.draw(self._tasks, count, derive(self._seed, "learnable", position))
        return draw_tasks(self._tasks, position, count, self._seed)

    def _reference_logprobs(self, samples: Sequence[Sample]) -> dict[int, Tensor]:
        if self._reference is None:
            return {}
        with self._model.swapped(self._reference):
            parts = self._model.within_memory(lambda: list(passes(self._model, samples, self._settings.temperature)))
            return {index: logprobs for part in parts for index, logprobs in part.items()}


def _default_rate(model: LanguageModel, settings: GrpoSettings) -> float:
    """A model that explores has a whole task to learn, and the narrower it is, the higher the rate that it bears."""
    if not model.adapter:
        return 2e-6
    return max(5e-5, min(3e-4, 0.17 / model.config.hidden_size)) if settings.exploration else 5e-5


def _sampler_logprobs(episode: Episode) -> Tensor:
    return torch.tensor([logprob for turn in episode.turns for logprob in turn.sampler_logprobs])


def _flat(group: Group) -> bool:
    return is_flat([episode.score.reward for episode in group.episodes if episode.score])


def _flat_shares(groups: Sequence[Group]) -> dict[str, float | None]:
    """The share of groups with nothing to teach, and how much of that is all solved or none solved."""
    scored = [group for group in groups if any(episode.score for episode in group.episodes)]
    flat = [[e.score.solved for e in group.episodes if e.score] for group in scored if _flat(group)]
    total = max(len(scored), 1)
    judged = any(episode.score.judged for group in scored for episode in group.episodes if episode.score)
    return {
        "flat_groups": len(flat) / total,
        "flat_all_solved": sum(all(solved) for solved in flat) / total if judged else None,
        "flat_all_failed": sum(not any(solved) for solved in flat) / total if judged else None,
    }
