"""On-policy distillation: the student plays, and at each token that it wrote it moves towards a teacher's prediction.

The loss is the reverse KL, averaged over the step's sampled tokens, so an episode that failed teaches as much as any.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from drillyard.core.errors import InputError
from drillyard.core.tokenset import FIRST_IMAGE_TOKEN
from drillyard.engine.model.divergence import Distribution
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.passes import Scores, score
from drillyard.engine.model.sample import Sample
from drillyard.engine.samplers.vllm.teacher import ServedTeacher
from drillyard.training.groups import GroupPlayer
from drillyard.training.grpo_metrics import agreement
from drillyard.training.losses import episode_losses
from drillyard.training.optimizer import Optimizer
from drillyard.training.samples import samples_by_group
from drillyard.training.settings import DistillSettings, GrpoSettings
from drillyard.training.stage import Batch


class Distill:
    """`grpo` is how the `player` plays, and defines the loss that `grpo_weight` adds.

    `why_no_tools` is the refusal of an episode with tools, where the teacher would misread them.
    """

    def __init__(
        self,
        model: LanguageModel,
        teacher: LanguageModel | ServedTeacher,
        player: GroupPlayer,
        settings: DistillSettings,
        grpo: GrpoSettings,
        why_no_tools: str | None = None,
    ) -> None:
        self._model, self._teacher, self._why_no_tools = model, teacher, why_no_tools
        self._player = player
        self._settings, self._grpo = settings, grpo
        self._optimizer = Optimizer(model, settings)

    def gather(self, step: int) -> Batch:
        with self._model.backend.keeping(self._model):
            return self._player.play(step)

    def learn(self, step: int, batch: Batch) -> dict[str, Any]:
        self._player.move_past(batch)
        model, cluster, grpo_weight = self._model, self._model.cluster, self._settings.grpo_weight
        groups = samples_by_group(batch.groups, self._grpo, keep_flat=True)
        everyones = [item.sample for group in groups for item in group]
        if any(max(sample.inputs) >= FIRST_IMAGE_TOKEN for sample in everyones):
            raise InputError("An episode has an image, and distill.teacher reads only text. Use warmup.teacher.")
        if self._why_no_tools and any(episode.tools for episode in batch.episodes):
            raise InputError(self._why_no_tools)
        tokens = sum(len(sample.targets) for sample in everyones)
        own = [item for group in groups[cluster.rank :: cluster.size] for item in group]
        samples = self._with_teacher([item.sample for item in own])
        sampler_logprobs = [item.sampler_logprobs().to(model.device) for item in own]
        trainer_logprobs: dict[int, Tensor] = {}

        def loss(index: int, scores: Scores) -> dict[str, Tensor]:
            assert scores.teacher_kl is not None
            old = trainer_logprobs[index] = scores.logprobs.detach()
            terms = {"distill": scores.teacher_kl.sum() / tokens}
            if grpo_weight:
                sampled = None if own[index].episode.turns[0].exact else sampler_logprobs[index]
                added = episode_losses(samples[index], scores, old, None, self._grpo, sampled)
                terms |= {name: grpo_weight * term for name, term in added.items()}
            return terms

        metrics = self._optimizer.update(step, samples, loss, self._grpo.temperature)
        model.backend.drop_kept()
        metrics |= {"teacher_kl": metrics.get("distill_loss", metrics["loss"]) if tokens else None}
        return metrics | {"trained_tokens": tokens} | agreement(cluster, trainer_logprobs, sampler_logprobs, {})

    def _with_teacher(self, samples: list[Sample]) -> list[Sample]:
        """Both models range over the whole vocabulary, whatever a grammar or `top_p` let the student draw from."""
        taught: Sequence[Distribution | None]
        if isinstance(self._teacher, ServedTeacher):
            taught = self._teacher.predict(samples)
        else:
            unmasked = [Sample(tokens=sample.tokens, targets=sample.targets) for sample in samples]
            scored = score(self._teacher, unmasked, self._grpo.temperature, top_k=self._settings.teacher_top_k)
            taught = [scores.distribution for scores in scored]
        return [
            replace(sample, teacher=predicted, grammar=sample.grammar if self._settings.grpo_weight else ())
            for sample, predicted in zip(samples, taught, strict=True)
        ]

    def state(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer.state()} | self._player.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self._optimizer.restore(state["optimizer"])
        self._player.restore(state)
