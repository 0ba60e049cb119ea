"""The model's own forward pass on padded rows: the twin of every other backend, and their fallback."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from drillyard.engine.kernels.head import Head
from drillyard.engine.model.backends.base import Backend, Hidden
from drillyard.engine.model.forks import after_prefix, shared_prompt, split_by_prompt
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.prefix import SharedPrefix
from drillyard.engine.model.sample import Sample, split_samples


@dataclass(frozen=True, kw_only=True)
class PlainBackend(Backend):
    """`reason` says why the token tree is not used. A model that runs episodes `alone` has one in each pass.

    `inputs` makes the model's arguments of its tokens, and reads a sampled image `placeholder` as token 0.
    """

    name = "plain"
    reason: str = "it is the twin"
    alone: bool = False
    chunked_head: bool = False
    forks_sampling: bool = False
    forks_update: bool = False
    inputs: Callable[[Tensor], dict[str, Any]] = lambda tokens: {"input_ids": tokens}
    placeholder: int | None = None

    def split(self, model: LanguageModel, samples: Sequence[Sample], budget: int) -> list[list[int]]:
        if self._forks(model):
            return split_by_prompt(samples, budget)
        return split_samples(samples, 1 if self.alone else budget, shared=False)

    def hidden(self, model: LanguageModel, samples: Sequence[Sample], prefix: SharedPrefix | None = None) -> Hidden:
        """Without a chunked head the states are the model's own logits."""
        batches = [[sample] for sample in samples] if self.alone else [samples]
        ends = accumulate((len(sample.targets) for sample in samples), initial=0)
        return Hidden(
            states=torch.cat([self._states(model, batch) for batch in batches]),
            rows=[range(*pair) for pair in pairwise(ends)],
            head=model.head if self.chunked_head else Head(nn.Identity(), None),
        )

    def fast_paths(self, model: LanguageModel) -> list[str]:
        shares = self.forks_sampling or self._forks(model)
        return ["logits in chunks"] * self.chunked_head + ["shared prefixes"] * shares

    def _forks(self, model: LanguageModel) -> bool:
        return self.forks_update and not model.budget.checkpointing  # Which turns transformers' cache off.

    def _states(self, model: LanguageModel, samples: Sequence[Sample]) -> Tensor:
        """A row for each target."""
        shared, length = shared_prompt(samples) if self._forks(model) else 0, max(len(s.inputs) for s in samples)
        tokens = torch.tensor([s.inputs + (0,) * (length - len(s.inputs)) for s in samples], device=model.device)
        mask = (torch.arange(length) < torch.tensor([[len(s.inputs)] for s in samples])).long().to(model.device)
        places = [
            row * (length - shared) + t - 1 - shared for row, sample in enumerate(samples) for t in sample.targets
        ]
        model.prepare(tree=False, training=torch.is_grad_enabled())
        with (
            model.autocast(),
            after_prefix(model, samples[0].tokens[:shared], len(samples)) as cached,
            self._head_input(model) as caught,
        ):
            logits = model.module(**self.inputs(tokens[:, shared:]), attention_mask=mask, **cached).logits
        states = caught[0] if self.chunked_head else logits
        return states.flatten(0, 1).index_select(0, torch.tensor(places, device=model.device))

    @contextmanager
    def _head_input(self, model: LanguageModel) -> Iterator[list[Tensor]]:
        """Catch the final states on their way into the head. A chunked head is left one position to compute."""
        caught: list[Tensor] = []

        def catch(_: object, inputs: tuple[Tensor, ...]) -> Tensor | None:
            caught.append(inputs[0])
            return inputs[0][:, :1] if self.chunked_head else None

        with model.head.linear.register_forward_pre_hook(catch):
            yield caught
