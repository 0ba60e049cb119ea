"""Sampling by transformers' own `generate`: the tree engine's twin, and the fallback for models it cannot serve."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig

from drillyard.engine.model.backends.plain import PlainBackend
from drillyard.engine.model.forks import going_on_from, prefilled, worth_forking
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.samplers.choose import choose
from drillyard.engine.samplers.row import Row


class PlainEngine:
    def __init__(self, model: LanguageModel, backend: PlainBackend) -> None:
        self._model, self._backend = model, backend

    def advance(self, rows: Sequence[Row]) -> None:
        """Finish as many of the rows as the cache has room for."""
        model, module, backend = self._model, self._model.module, self._backend
        rows = _batch(
            rows,
            1 if backend.alone else model.budget.cache_tokens,
            getattr(model.config, "max_position_embeddings", None),
        )
        length = max(len(row.tokens) for row in rows)
        tokens = torch.tensor([[0] * (length - len(row.tokens)) + row.tokens for row in rows], device=model.device)
        real = torch.arange(length) >= torch.tensor([[length - len(row.tokens)] for row in rows])

        def pick(_: Tensor, logits: Tensor) -> Tensor:
            """`generate` is greedy, so it takes the one token that is left."""
            live = [index for index, row in enumerate(rows) if not row.finished]
            forced = torch.full_like(logits, -torch.inf)
            if live:
                seeds, positions = [rows[i].request.seed for i in live], [len(rows[i].tokens) for i in live]
                allowed = [row.ahead()[0] if index in live else None for index, row in enumerate(rows)]
                chosen = choose(
                    logits.float(), live, seeds, positions, [rows[i].request.sampling for i in live], allowed
                )
                for index, token, logprob, among in zip(live, *chosen, strict=True):
                    rows[index].append(token, logprob, among)
                    taken = rows[index].tokens[-1]
                    forced[index, 0 if taken == backend.placeholder else taken] = 0.0
            return forced

        def finished(*_: Tensor) -> Tensor:
            return torch.tensor([all(row.finished for row in rows)] * len(rows), device=model.device)

        model.prepare(tree=False, training=False)
        # `generate` fills in whatever the checkpoint stores, such as a repetition penalty, so hide that from it.
        stored, module.generation_config = module.generation_config, GenerationConfig()
        try:
            with model.inference():
                known = [tuple(row.tokens[:-1]) for row in rows]
                forks = backend.forks_sampling and worth_forking(known, model.device)
                module.generate(
                    **backend.inputs(tokens),
                    **(going_on_from(model, prefilled(model, known)) if forks else {}),
                    attention_mask=real.long().to(model.device),
                    generation_config=GenerationConfig(
                        max_new_tokens=max(row.room for row in rows), do_sample=False, pad_token_id=0
                    ),
                    logits_processor=[pick],
                    stopping_criteria=[finished],
                )
        finally:
            module.generation_config = stored


def _batch(rows: Sequence[Row], room: int, positions: int | None) -> list[Row]:
    """Rows that fit together. A finished row runs on with the rest, and must stay within the model's positions."""
    batch = list(rows)
    if positions and max(len(row.tokens) for row in rows) + max(row.room for row in rows) > positions:
        batch = [row for row in rows if row.room == rows[0].room]
    return batch[: max(1, room // (max(len(row.tokens) for row in batch) + max(row.room for row in batch)))]
