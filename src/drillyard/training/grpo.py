"""GRPO: play a group of episodes of each task, then move the policy towards those that beat their group.

Departures from the paper: the default loss averages over the step's tokens (DAPO) and not per episode, and the KL
term is off by default. The first update on a batch is on-policy, so it needs no pass for the old policy, and without
a KL term an episode with no advantage needs no pass at all.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.passes import Scores, score
from drillyard.engine.model.sample import Sample
from drillyard.training.groups import GroupPlayer
from drillyard.training.grpo_metrics import agreement, flat_shares, policy_lag
from drillyard.training.losses import episode_losses
from drillyard.training.optimizer import Optimizer
from drillyard.training.samples import samples_by_group
from drillyard.training.settings import GrpoSettings
from drillyard.training.stage import Batch


class Grpo:
    def __init__(self, model: LanguageModel, player: GroupPlayer, settings: GrpoSettings) -> None:
        self._model = model
        self._player = player
        self._settings = settings
        self._optimizer = Optimizer(model, settings)
        self._reference = model.snapshot() if settings.beta else None

    def gather(self, step: int) -> Batch:
        # 1. Play the groups. The model keeps the activations of sampling, so that the update can reuse them.
        with self._model.backend.keeping(self._model):
            return self._player.play(step)

    def learn(self, step: int, batch: Batch) -> dict[str, Any]:
        self._player.move_past(batch)
        return self._update(step, batch)

    def _update(self, step: int, batch: Batch) -> dict[str, Any]:
        model, settings, cluster = self._model, self._settings, self._model.cluster
        metrics = flat_shares(batch.groups) | policy_lag(batch.episodes, model.version)

        # 2. Give each sampled token its advantage: the reward, against the others of its group.
        groups = samples_by_group(self._player.to_train_on(batch), settings)
        own = [item for group in groups[cluster.rank :: cluster.size] for item in group]
        samples = [item.sample for item in own]
        sampler_logprobs = [item.sampler_logprobs().to(model.device) for item in own]
        reference_logprobs = self._reference_logprobs(samples)
        old_logprobs: dict[int, Tensor] = {}

        # 3. The loss of one episode: the clipped policy ratio times the advantage, and the KL term.
        def loss(index: int, scores: Scores) -> dict[str, Tensor]:
            old = old_logprobs.setdefault(index, scores.logprobs.detach())
            sampled = None if own[index].episode.turns[0].exact else sampler_logprobs[index]
            return episode_losses(samples[index], scores, old, reference_logprobs.get(index), settings, sampled)

        # 4. Update the weights.
        updates = [
            self._optimizer.update(step, samples, loss, settings.temperature) for _ in range(settings.num_iterations)
        ]
        model.backend.drop_kept()

        last = updates[-1] | {"skipped_update": any(update["skipped_update"] for update in updates)}
        return last | agreement(cluster, old_logprobs, sampler_logprobs, reference_logprobs) | metrics

    def _reference_logprobs(self, samples: Sequence[Sample]) -> dict[int, Tensor]:
        """Under the weights with which the stage began, if there is a KL term."""
        if self._reference is None:
            return {}
        plain = [replace(sample, grammar=()) for sample in samples]
        with self._model.swapped(self._reference):
            scores = score(self._model, plain, self._settings.temperature)
        return {index: each.logprobs for index, each in enumerate(scores)}

    def state(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer.state(), "reference": self._reference} | self._player.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self._optimizer.restore(state["optimizer"])
        self._reference = state["reference"]
        self._player.restore(state)
