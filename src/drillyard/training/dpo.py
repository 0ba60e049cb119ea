"""DPO: raise the chosen reply against the rejected one, measured from the model as the stage began."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.passes import Scores, score
from drillyard.engine.model.sample import Sample
from drillyard.training.optimizer import Optimizer
from drillyard.training.settings import DpoSettings
from drillyard.training.stage import Batch


class Reference:
    """The summed log-probs of samples under the weights as they are now. Each is computed once."""

    def __init__(self, model: LanguageModel) -> None:
        self.weights: Mapping[str, Tensor] = model.snapshot()
        self._model = model
        self._known: dict[int, float] = {}

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        new = [sample for sample in dict.fromkeys(samples) if hash(sample) not in self._known]
        if self._model.cluster.anyone(bool(new)):
            with self._model.swapped(self.weights):
                self._known |= dict(zip(map(hash, new), summed_logprobs(self._model, new), strict=True))
        return [self._known[hash(sample)] for sample in samples]


class Dpo:
    """A batch's samples are each pair's chosen and rejected in turn."""

    def __init__(self, model: LanguageModel, batches: Callable[[int], Batch], settings: DpoSettings) -> None:
        self._batches = batches
        self._cluster = model.cluster
        self._settings = settings
        self._optimizer = Optimizer(model, settings)
        self._reference = Reference(model)

    def gather(self, step: int) -> Batch:
        return self._batches(step)

    def learn(self, step: int, batch: Batch) -> dict[str, Any]:
        settings, cluster, count = self._settings, self._cluster, len(batch.samples) // 2
        mine = [sample for index, sample in enumerate(batch.samples) if index // 2 % cluster.size == cluster.rank]
        reference, chosen_tokens = self._reference(mine), sum(len(sample.targets) for sample in batch.samples[::2])
        held: dict[int, Tensor] = {}
        margins: dict[int, float] = {}

        def loss(index: int, scores: Scores) -> dict[str, Tensor]:
            logprobs = scores.logprobs
            if index % 2 == 0:
                held[index] = logprobs
                return {"sft": -settings.sft_weight * logprobs.sum() / chosen_tokens} if settings.sft_weight else {}
            chosen = held.pop(index - 1)
            ratios = chosen.sum() - reference[index - 1], logprobs.sum() - reference[index]
            margins[index] = settings.beta * (ratios[0] - ratios[1]).item()
            return {"preference": pair_loss(ratios, (len(chosen), len(logprobs)), settings) / count}

        metrics = self._optimizer.update(step, mine, loss, together=2)
        found = [margin for part in cluster.gather(list(margins.values())) for margin in part]
        means = {"margin": fmean(found), "accuracy": fmean(map(preferred, found))} if found else {}
        return metrics | {"pairs": count} | means

    def state(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer.state(), "reference": self._reference.weights}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._optimizer.restore(state["optimizer"])
        self._reference.weights = state["reference"]


def pair_loss(ratios: tuple[Tensor, Tensor], lengths: tuple[int, int], settings: DpoSettings) -> Tensor:
    """From the log-ratios to the reference, and the tokens, of the chosen reply and the rejected."""
    margin, flipped = settings.beta * (ratios[0] - ratios[1]), settings.label_smoothing
    match settings.loss_type:
        case "hinge":
            return torch.relu(1 - margin)
        case "ipo":
            return (ratios[0] / lengths[0] - ratios[1] / lengths[1] - 1 / (2 * settings.beta)) ** 2
    return (flipped * logsigmoid(-margin) - (1 - flipped) * logsigmoid(margin)) / (1 - 2 * flipped)


def preferred(margin: float) -> float:
    """1 if the chosen reply has gained on the rejected. A tie, within rounding, counts half."""
    return 0.5 if abs(margin) < 1e-4 else float(margin > 0)


def summed_logprobs(model: LanguageModel, samples: Sequence[Sample]) -> list[float]:
    return [scores.logprobs.sum().item() for scores in score(model, samples)]
