"""How far the trainer's log-probs are from the sampler's and from the reference's."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from drillyard.engine.cluster import Cluster
from drillyard.training.losses import kl_estimate

_KEYS = ("logprob_gap", "logprob_gap_max", "ratio_min", "ratio_mean", "ratio_max", "kl")


def agreement(
    cluster: Cluster, trainer: Mapping[int, Tensor], sampler: Sequence[Tensor], reference: Mapping[int, Tensor]
) -> dict[str, float | None]:
    """Over every process's trained tokens, less those that the sampler gave no log-prob. None if there are none."""

    def everyones(values: Sequence[Tensor]) -> Tensor:
        return torch.cat(cluster.gather(torch.cat(list(values)).cpu() if values else torch.zeros(0)))

    gaps = everyones([trainer[index] - sampled for index, sampled in enumerate(sampler)]).double()
    divergences = everyones([kl_estimate(trainer[index], logprobs) for index, logprobs in reference.items()])
    found: dict[str, Tensor] = {"kl": divergences.mean()} if len(divergences) else {}
    if len(gaps := gaps[gaps.isfinite()]):
        ratios = gaps.exp()
        found |= {"logprob_gap": gaps.abs().mean(), "logprob_gap_max": gaps.abs().max()}
        found |= {"ratio_min": ratios.min(), "ratio_mean": ratios.mean(), "ratio_max": ratios.max()}
    return {key: found[key].item() if key in found else None for key in _KEYS}
