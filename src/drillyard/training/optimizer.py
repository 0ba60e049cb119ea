"""One weight update: AdamW with its schedule, gradient clipping and loss scaling."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm
from transformers import get_scheduler

from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.passes import Scores, passes
from drillyard.engine.model.sample import Sample
from drillyard.engine.model.sharding import is_sliced, joined, sliced_like
from drillyard.training.settings import OptimizerSettings

# (index of a sample, its scores) -> its share of each term of the loss, by name. The loss is their sum.
SampleLoss = Callable[[int, Scores], Mapping[str, Tensor]]
Terms = dict[str, float]


class Optimizer:
    def __init__(self, model: LanguageModel, settings: OptimizerSettings) -> None:
        assert settings.learning_rate, "the run chooses one before its first step"
        self._model = model
        self._settings = settings
        self._peak_rate = settings.learning_rate
        self._weights = list(model.trainable().values())
        batched = not model.trains_slices()  # Kernels that take many tensors refuse sliced and whole together.
        self._adamw = torch.optim.AdamW(
            self._weights,
            self._peak_rate,
            eps=settings.adam_epsilon,
            weight_decay=settings.weight_decay,
            fused=batched,
            foreach=False,
        )
        self._scaler = torch.amp.GradScaler(
            model.device.type, enabled=model.dtype == torch.float16, backoff_factor=0.25
        )
        # Steps count from 1, so with one more at each end the rate is never 0 and no step is wasted.
        name = {"constant": "constant_with_warmup"}.get(settings.lr_scheduler_type, settings.lr_scheduler_type)
        (self._schedule,) = get_scheduler(name, self._adamw, settings.warmup_steps + 1, settings.steps + 1).lr_lambdas

    def learning_rate(self, step: int) -> float:
        return self._peak_rate * self._schedule(step)

    def update(
        self, step: int, samples: Sequence[Sample], loss: SampleLoss, temperature: float = 1.0, *, together: int = 1
    ) -> dict[str, Any]:
        """Descend the sum of the losses of every process's samples. A gradient that is not finite changes nothing.

        Each run of `together` samples is in one pass, and reaches `loss` in order.
        """
        self._adamw.param_groups[0]["lr"] = rate = self.learning_rate(step)
        if not self._model.cluster.anyone(bool(samples)):
            return {"loss": 0.0, "grad_norm": 0.0, "learning_rate": rate, "skipped_update": False}
        terms, norm = self._finite_gradient(lambda: self._accumulate(samples, loss, temperature, together))
        if math.isfinite(norm):
            self._adamw.step()
            self._model.stepped()
        self._adamw.zero_grad()
        metrics: dict[str, Any] = {
            "loss": sum(terms.values()),
            **{f"{name}_loss": value for name, value in terms.items() if len(terms) > 1},
        }
        metrics |= {"grad_norm": norm, "learning_rate": rate, "skipped_update": not math.isfinite(norm)}
        return metrics | {"token_budget": self._model.budget.tokens}

    def _finite_gradient(self, accumulate: Callable[[], Terms]) -> tuple[Terms, float]:
        """The loss's terms, and the norm before clipping. An overflow in fp16 costs another pass, not the step."""
        before = self._scaler.state_dict()
        while True:
            terms = _added(self._model.cluster.gather(self._model.within_memory(accumulate)))
            self._add_up_gradients()
            self._scaler.unscale_(self._adamw)
            norm = self._clip()
            self._scaler.update()
            if math.isfinite(norm):
                return terms, norm
            if self._scaler.get_scale() <= 1 or not math.isfinite(sum(terms.values())):
                self._scaler.load_state_dict(before)  # The scale was not to blame.
                return terms, norm

    def _add_up_gradients(self) -> None:
        """FSDP has already added up those of sliced weights."""
        whole = [weight for weight in self._weights if not is_sliced(weight)]
        for weight in whole:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        self._model.cluster.add_up(_gradients(whole))

    def _clip(self) -> float:
        kinds = [_gradients(w for w in self._weights if is_sliced(w) == sliced) for sliced in (False, True)]
        norm = math.hypot(*(joined(get_total_norm(gradients)).item() for gradients in kinds if gradients))
        if math.isfinite(norm) and norm > self._settings.max_grad_norm:
            for gradient in _gradients(self._weights):
                gradient *= self._settings.max_grad_norm / norm
        return norm

    def _accumulate(self, samples: Sequence[Sample], loss: SampleLoss, temperature: float, together: int) -> Terms:
        self._adamw.zero_grad()
        self._scaler.scale(torch.zeros((), device=self._model.device))  # Starts it, in a process with no samples too.
        found = []
        for part in passes(self._model, samples, temperature, together):
            terms = _added(loss(index, scores) for index, scores in part.items())
            self._scaler.scale(torch.stack(list(terms.values())).sum()).backward()
            found.append({name: term.item() for name, term in terms.items()})
        return _added(found)

    def state(self) -> dict[str, Any]:
        """The same for any number of processes."""
        moments = {
            index: {name: joined(value).cpu() for name, value in held.items()}
            for index, held in self._adamw.state_dict()["state"].items()
        }
        return {"moments": moments, "scaler": self._scaler.state_dict()}

    def restore(self, state: Mapping[str, Any]) -> None:
        moments = {
            index: {k: value if k == "step" else sliced_like(value, self._weights[index]) for k, value in held.items()}
            for index, held in state["moments"].items()
        }
        self._adamw.load_state_dict(self._adamw.state_dict() | {"state": moments})
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])


def _added(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """By name."""
    totals: dict[str, Any] = {}
    for part in parts:
        totals |= {name: totals.get(name, 0) + value for name, value in part.items()}
    return totals


def _gradients(weights: Iterable[Tensor]) -> list[Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]
