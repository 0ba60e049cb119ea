"""Template tokens whose embeddings were never trained, as in many base models.

A zero row gives huge gradients, and rows that are copies of each other cannot be told apart, so the model never learns
to end its turn. LoRA leaves embeddings alone and cannot mend either.
"""

from collections.abc import Mapping, Set

import numpy as np
import torch
from torch import Tensor

from drillyard.core.errors import InputError
from drillyard.engine.kernels.products import rows_of, shape_of
from drillyard.engine.model.frozen_weights import set_row
from drillyard.engine.model.language_model import LanguageModel

# Relative to a typical row. Tight, because replacing a row that was trained would do harm.
_SAME = 1e-3


@torch.no_grad()
def repair_untrained(model: LanguageModel, used: Set[int], added: Mapping[int, str]) -> list[str]:
    """Give each `used` token that is zero, or a copy of another added or spare row, a row of its own. Name them.

    The new row is the mean row plus noise of the usual spread, fixed by the token's id. A run's checkpoints do not
    store it, so this rule is part of their format.
    """
    tables = [layer.weight for layer in (model.module.get_input_embeddings(), model.module.get_output_embeddings())]
    size = shape_of(tables[0])[0]
    if missing := sorted(token for token in used if token >= size):
        raise InputError(
            f"The chat template uses {added.get(missing[0], missing[0])!r}, but the model has only {size} embeddings. "
            "The tokenizer is not this model's, or `resize_token_embeddings` was never called."
        )
    peers = sorted({token for token in added if token < size} | used | {size - 1})
    repaired = set()
    for table in tables[:1] if tables[0] is tables[1] else tables:
        typical = rows_of(table, torch.arange(0, size, max(1, size // 4096))).cpu()
        for token in _untrained(table, sorted(used), peers, _SAME * typical.norm(dim=-1).median().item()):
            noise = torch.from_numpy(np.random.RandomState(token).standard_normal(table.shape[-1])).float()
            row = typical.mean(0) + noise * typical.std(0)
            set_row(table, token, row.to(table.device, torch.promote_types(table.dtype, model.dtype)))
            repaired.add(token)
            model.backend.drop_copies()
    return [added.get(token, str(token)) for token in sorted(repaired)]


def _untrained(table: Tensor, used: list[int], peers: list[int], tolerance: float) -> list[int]:
    rows = rows_of(table, torch.tensor(peers))

    def alike(row: Tensor) -> bool:
        return bool(row.norm() < tolerance or ((rows - row).norm(dim=-1) < tolerance).sum() > 1)

    return [token for token in used if alike(rows[peers.index(token)])]
