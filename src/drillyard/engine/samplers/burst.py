"""Decoding for an accelerator: several tokens at a time, with no wait for the device between them.

Each row is given spare nodes for the whole burst, and those that it keeps then join the tree.
"""

from collections.abc import Sequence

import numpy as np
import torch

from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.samplers.choose import exponentials, kept_sets, pick, require_finite
from drillyard.engine.samplers.graphs import GraphDecoder
from drillyard.engine.samplers.row import Row
from drillyard.engine.tree import Span

# A row that ends early wastes the rest of its burst, and an episode that is ready waits for the next.
BURST_TOKENS = 8


def run_burst(model: LanguageModel, decoder: GraphDecoder, rows: Sequence[Row]) -> None:
    """Add up to `BURST_TOKENS` to each row. They sample alike, with no grammar, and all their tokens are computed."""
    tree, store, device = decoder.cache.tree, decoder.cache.store, model.device
    count = min(BURST_TOKENS, max(row.room for row in rows))
    spare = np.array([[tree.spare() for _ in range(count)] for _ in rows])
    fixed = decoder.pass_for([Span(path=np.r_[row.path, own], count=1) for row, own in zip(rows, spare, strict=True)])
    # A row that has run out of tokens goes on with the rest, but not past the model's last position.
    places = np.array([[len(row.tokens) + min(step, row.room - 1) for row in rows] for step in range(count)])
    hidden = store["hidden"][[row.path[-1] for row in rows]]
    logits, every = model.head(hidden), torch.arange(len(rows), device=device)
    noise = exponentials([row.request.seed for row in rows] * count, places.ravel().tolist(), logits.shape[1])
    noise = noise.to(device).view(count, len(rows), -1)
    drawn, kept = [], []
    for step, (positions, nodes) in enumerate(torch.from_numpy(np.stack([places, spare.T], 1)).to(device)):
        tokens, logprobs, bits = pick(logits, every, noise[step], rows[0].request.sampling)
        drawn.append(torch.stack([tokens.float(), logprobs]))  # Exact for any vocabulary below 16 million.
        kept.append(bits)
        fixed.run(tokens, positions, nodes)
        if step + 1 < count:
            logits = model.head(store["hidden"].index_select(0, nodes))
    tokens, logprobs = torch.stack(drawn, -1).cpu()  # The one wait.
    sets = [kept_sets(bits) for bits in kept if bits is not None]
    for (number, step), node in np.ndenumerate(spare):
        if not (row := rows[number]).finished:
            require_finite(logprob := logprobs[number, step].item())
            row.append(int(tokens[number, step]), logprob, sets[step][number] if sets else None)
        if row.finished:
            tree.release(int(node))
        else:
            tree.adopt(row.path, row.tokens[-1], int(node))
