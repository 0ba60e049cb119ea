"""One weight update: AdamW with its schedule, gradient clipping and loss scaling."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from drillyard.model.language_model import LanguageModel
from drillyard.model.passes import Sample, passes
from drillyard.training.settings import OptimizerSettings

# (index of a sample, log-probs of its targets) -> that sample's share of the loss.
SampleLoss = Callable[[int, Tensor], Tensor]


class Optimizer:
    def __init__(self, model: LanguageModel, settings: OptimizerSettings, default_rate: float) -> None:
        self._model = model
        self._settings = settings
        self._peak_rate = settings.learning_rate or default_rate
        self._weights = list(model.trainable().values())
        self._adamw = torch.optim.AdamW(self._weights, self._peak_rate, weight_decay=settings.weight_decay, fused=True)
        self._scaler = torch.amp.GradScaler(
            model.device.type, enabled=model.dtype == torch.float16, backoff_factor=0.25
        )

    def learning_rate(self, step: int) -> float:
        """For steps 1 to `steps`. It is never 0, so no step is wasted."""
        settings = self._settings
        if step <= settings.warmup_steps:
            return self._peak_rate * step / (settings.warmup_steps + 1)
        done = (step - 1 - settings.warmup_steps) / (settings.steps - settings.warmup_steps)
        factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self._peak_rate * factors[settings.lr_scheduler_type]

    def update(
        self, step: int, samples: Sequence[Sample], loss: SampleLoss, temperature: float = 1.0
    ) -> dict[str, Any]:
        """Descend the sum of the samples' losses. A gradient that is not finite leaves the weights alone."""
        self._adamw.param_groups[0]["lr"] = rate = self.learning_rate(step)
        if not samples:
            return {"loss": 0.0, "grad_norm": 0.0, "learning_rate": rate, "skipped_update": False}
        total, norm = self._finite_gradient(lambda: self._accumulate(samples, loss, temperature))
        if math.isfinite(norm):
            self._adamw.step()
            self._model.version += 1
        self._adamw.zero_grad()
        metrics = {"loss": total, "grad_norm": norm, "learning_rate": rate, "skipped_update": not math.isfinite(norm)}
        return metrics | {"token_budget": self._model.budget.tokens}

    def _finite_gradient(self, accumulate: Callable[[], float]) -> tuple[float, float]:
        """The loss, and the norm before clipping. In fp16 an overflow costs a smaller scale and a pass, not the step."""
        before = self._scaler.state_dict()
        while True:
            total = self._model.within_memory(accumulate)
            self._scaler.unscale_(self._adamw)
            norm = torch.nn.utils.clip_grad_norm_(self._weights, self._settings.max_grad_norm).item()
            self._scaler.update()
            if math.isfinite(norm):
                return total, norm
            if self._scaler.get_scale() <= 1 or not math.isfinite(total):
                self._scaler.load_state_dict(before)  # The scale was not to blame.
                return total, norm

    def _accumulate(self, samples: Sequence[Sample], loss: SampleLoss, temperature: float) -> float:
        self._adamw.zero_grad()
        total = 0.0
        for logprobs in passes(self._model, samples, temperature):
            share = torch.stack([loss(index, values) for index, values in logprobs.items()]).sum()
            self._scaler.scale(share).backward()
            total += share.item()
        return total

    def state(self) -> dict[str, Any]:
        return {"adamw": self._adamw.state_dict(), "scaler": self._scaler.state_dict()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._adamw.load_state_dict(state["adamw"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
