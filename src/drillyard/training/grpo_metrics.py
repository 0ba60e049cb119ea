"""What a GRPO step logs besides its loss."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from drillyard.core.episode import Episode, Group
from drillyard.engine.cluster import Cluster
from drillyard.training.advantages import is_flat_group
from drillyard.training.losses import kl_estimate

_KEYS = ("logprob_gap", "logprob_gap_max", "ratio_min", "ratio_mean", "ratio_max", "kl")


def agreement(
    cluster: Cluster, trainer: Mapping[int, Tensor], sampler: Sequence[Tensor], reference: Mapping[int, Tensor]
) -> dict[str, float | None]:
    """How far the trainer's log-probs are from the sampler's and from the reference's.

    It covers every process's trained tokens, less those that the sampler gave no log-prob. None if there are none.
    """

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


def flat_shares(groups: Sequence[Group]) -> dict[str, float | None]:
    """The share of groups with nothing to teach, and how much of that is all solved or none solved."""
    scored = [group for group in groups if any(episode.score for episode in group.episodes)]
    flat = [[e.score.solved for e in group.episodes if e.score] for group in scored if is_flat_group(group)]
    total = max(len(scored), 1)
    judged = any(episode.score.judged for group in scored for episode in group.episodes if episode.score)
    return {
        "flat_groups": len(flat) / total,
        "flat_all_solved": sum(all(solved) for solved in flat) / total if judged else None,
        "flat_all_failed": sum(not any(solved) for solved in flat) / total if judged else None,
    }


def policy_lag(episodes: Sequence[Episode], version: int) -> dict[str, int]:
    """How many updates the oldest weights that played were behind the trainer's `version`."""
    played = [turn.policy_version for episode in episodes for turn in episode.turns]
    return {"policy_lag": max((version - each for each in played if each is not None), default=0)}
