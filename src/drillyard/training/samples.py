"""From a step's groups to the samples that GRPO learns from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import torch
from torch import Tensor

from drillyard.core.episode import Episode, Group, Outcome
from drillyard.engine.model.sample import Sample
from drillyard.training.advantages import advantages, turn_advantages
from drillyard.training.losses import episode_weights
from drillyard.training.settings import GrpoSettings


@dataclass(frozen=True, kw_only=True)
class EpisodeSample:
    episode: Episode
    sample: Sample

    def sampler_logprobs(self) -> Tensor:
        return torch.tensor([logprob for turn in self.episode.turns for logprob in turn.sampler_logprobs])


def samples_by_group(
    groups: Sequence[Group], settings: GrpoSettings, *, keep_flat: bool = False
) -> list[list[EpisodeSample]]:
    """The episodes that have a gradient, for each group that has any. Weights count every scored episode.

    With `keep_flat`, an episode with no advantage has a gradient too.
    """
    scored = [[episode for episode in group.episodes if episode.score] for group in groups]
    rewards = [[episode.score.reward for episode in episodes if episode.score] for episodes in scored]
    lengths = [_trained_tokens(episode, settings) for episodes in scored for episode in episodes]
    weights = iter(episode_weights(lengths, settings))
    result = []
    for episodes, values in zip(scored, advantages(rewards, settings.scale_rewards), strict=True):
        whole = [value or 0.0 for value in values]
        if settings.credit == "turn":
            by_turn = turn_advantages(episodes, whole, settings.scale_rewards, list(chain(*rewards)))
        else:
            by_turn = [[value] * len(episode.turns) for episode, value in zip(episodes, whole, strict=True)]
        trained = [
            (episode, turns, weight)
            for episode, turns, weight in zip(episodes, by_turn, weights, strict=False)
            if _trained_tokens(episode, settings)
        ]
        useful = [item for item in trained if any(item[1]) or settings.beta or keep_flat]
        if not useful:  # A flat group still shows the syntax, and one episode of it is enough for that.
            useful = [(e, turns, weight * len(trained)) for e, turns, weight in trained if _calls_by_grammar(e)][:1]
        result.append([sample for item in useful for sample in _branch_samples(*item)])
    return [items for items in result if items]


def sample_of(episode: Episode) -> Sample:
    """The episode's tokens exactly as they were sampled. Only the model's own are targets."""
    tokens: list[int] = []
    targets: list[int] = []
    for turn in episode.turns:
        tokens += turn.context_tokens
        targets += range(len(tokens), len(tokens) + len(turn.sampled_tokens))
        tokens += turn.sampled_tokens
    allowed = tuple(among for turn in episode.turns for among in turn.allowed)
    return Sample(tokens=tuple(tokens), targets=tuple(targets), allowed=allowed)


def _branch_samples(episode: Episode, by_turn: Sequence[float], weight: float) -> list[EpisodeSample]:
    left = iter(by_turn)
    return [_episode_sample(branch, list(islice(left, len(branch.turns))), weight) for branch in episode.branches()]


def _episode_sample(episode: Episode, by_turn: Sequence[float], weight: float) -> EpisodeSample:
    values = tuple(value for turn, value in zip(episode.turns, by_turn, strict=True) for _ in turn.sampled_tokens)
    grammar = tuple(among for turn in episode.turns for among in turn.grammar)
    sample = replace(sample_of(episode), advantages=values, weights=(weight,) * len(values), grammar=grammar)
    return EpisodeSample(episode=episode, sample=sample)


def _calls_by_grammar(episode: Episode) -> bool:
    return any(turn.grammar and turn.reply.calls for turn in episode.turns)


def _trained_tokens(episode: Episode, settings: GrpoSettings) -> int:
    if settings.mask_truncated_completions and episode.outcome == Outcome.OUT_OF_TOKENS:
        return 0
    return sum(len(turn.sampled_tokens) for turn in episode.turns)
