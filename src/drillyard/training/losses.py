"""The policy losses, an episode at a time. A step's loss is the sum over its episodes, whatever pass each falls in."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from drillyard.engine.model.passes import Scores
from drillyard.engine.model.sample import Sample
from drillyard.training.settings import GrpoSettings

# Log-ratios are capped before `exp`, low enough that the result fits in fp16.
_MOST_LOG_RATIO = 10.0
_FORMAT_WEIGHT = 0.1


def imitated(sample: Sample, weight: float) -> Sample:
    count = len(sample.targets)
    return replace(sample, advantages=(1.0,) * count, weights=(weight,) * count)


def imitation_loss(sample: Sample, logprobs: Tensor) -> Tensor:
    return -(logprobs * logprobs.new_tensor(sample.advantages) * logprobs.new_tensor(sample.weights)).sum()


def format_losses(grammar_log_mass: Tensor, advantages: Tensor) -> Tensor:
    """For each token, a multiple of -log P(the grammar's set).

    A mask takes the gradient from whatever it decides. This gives it back, in full where the turn did well, so that
    the model comes to make the same calls unaided.
    """
    return -grammar_log_mass * (_FORMAT_WEIGHT + advantages.clamp(min=0))


def episode_losses(
    sample: Sample,
    scores: Scores,
    old_logprobs: Tensor,
    reference_logprobs: Tensor | None,
    settings: GrpoSettings,
    sampler_logprobs: Tensor | None,
) -> dict[str, Tensor]:
    """An episode's share of each term of GRPO's loss."""
    advantages, weights = scores.logprobs.new_tensor([sample.advantages, sample.weights])
    terms = token_losses(scores.logprobs, old_logprobs, reference_logprobs, advantages, settings, sampler_logprobs)
    if scores.grammar_log_mass is not None:
        terms["format"] = format_losses(scores.grammar_log_mass, advantages)
    return {name: losses @ weights for name, losses in terms.items()}


def episode_weights(lengths: Sequence[int], settings: GrpoSettings) -> list[float]:
    """What each token of each episode counts for. `lengths` covers the whole step; a masked episode's is 0."""
    match settings.loss_type:
        case "grpo":
            return [1 / (len(lengths) * max(length, 1)) for length in lengths]
        case "dr_grpo":
            return [1 / (len(lengths) * settings.max_turn_tokens) for _ in lengths]
    return [1 / max(sum(lengths), 1)] * len(lengths)


def token_losses(
    logprobs: Tensor,
    old_logprobs: Tensor,
    reference_logprobs: Tensor | None,
    advantage: Tensor | float,
    settings: GrpoSettings,
    sampler_logprobs: Tensor | None = None,
) -> dict[str, Tensor]:
    """The terms of one episode's loss, for each of its sampled tokens. All tensors are [tokens].

    `sampler_logprobs` are given where the sampler was not quite the trainer's model, to correct for that.
    """
    logprobs = logprobs.float()
    log_ratio = logprobs - old_logprobs.float()
    ratio = _exp(
        log_ratio.mean().expand_as(log_ratio) if settings.importance_sampling_level == "sequence" else log_ratio
    )
    if settings.loss_type == "cispo":
        losses = -ratio.clamp(max=settings.epsilon_high or 5.0).detach() * advantage * logprobs
    else:
        clipped = ratio.clamp(1 - settings.epsilon, 1 + (settings.epsilon_high or settings.epsilon))
        capped = ratio if settings.delta is None else ratio.clamp(max=settings.delta)
        losses = -torch.minimum(capped * advantage, clipped * advantage)
    if sampler_logprobs is not None and settings.vllm_importance_sampling_correction:
        weights = _exp((old_logprobs.float() - sampler_logprobs).nan_to_num(0.0))
        losses = losses * weights.clamp(max=settings.vllm_importance_sampling_clip_max)
    if reference_logprobs is None:
        return {"policy": losses}
    # Weighting by the ratio makes the gradient that of the KL itself, not only of its estimate.
    return {"policy": losses, "kl": settings.beta * kl_estimate(logprobs, reference_logprobs) * _exp(log_ratio)}


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Schulman's k3 for each token: never negative, and 0 where the two agree."""
    gap = (reference_logprobs.float() - logprobs.float()).clamp(max=_MOST_LOG_RATIO)
    return gap.exp() - gap - 1


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_MOST_LOG_RATIO).exp()
