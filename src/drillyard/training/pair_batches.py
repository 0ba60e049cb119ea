"""What a step of DPO learns from, as tokens. Only the model's own are scored."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from operator import eq
from typing import Any

from drillyard.core.episode import Group, Task, text_of
from drillyard.core.errors import InputError, describe
from drillyard.core.seeds import derive
from drillyard.engine.chat.format import ChatFormat
from drillyard.engine.model.sample import Sample
from drillyard.engine.policy import LONGEST_TOKEN
from drillyard.rollout.loop import Rollout
from drillyard.training.advantages import is_flat
from drillyard.training.draws import draw
from drillyard.training.pairs import Pair
from drillyard.training.samples import sample_of
from drillyard.training.settings import DpoSettings
from drillyard.training.stage import Batch, FailureWatch
from drillyard.training.warmup import Batches

# The chosen sample and the rejected, or none for a pair that is skipped.
Tokenized = tuple[Sample, ...]


def tokenize_pair(pair: Pair, tokenizer: Any, chat: ChatFormat, limit: int) -> Tokenized:
    """Cut at `limit` tokens. A pair is skipped if a side is then empty, or both are the same."""
    most, samples = LONGEST_TOKEN * limit, []
    for side in (pair.chosen, pair.rejected):
        if not (side.strip() if isinstance(side, str) else any(text_of(m) or m.get("tool_calls") for m in side)):
            return ()
        if isinstance(side, str) and isinstance(pair.prompt, str):
            whole = (pair.prompt + side)[:most].removesuffix(tokenizer.eos_token) + tokenizer.eos_token
            prompt, tokens = tokenizer.encode(pair.prompt[:most]), tokenizer.encode(whole)
            targets = list(range(max(1, sum(takewhile(bool, map(eq, prompt, tokens)))), len(tokens)))
        else:
            assert not isinstance(side, str) and not isinstance(pair.prompt, str)
            context = [message | {"weight": 0} for message in pair.prompt]
            messages = [message | {"content": text_of(message)[:most]} for message in (*context, *side)]
            try:
                tokens, own = chat.dialogue(pair.tools, pair.template_kwargs).demonstration(messages)
            except ValueError as error:
                raise InputError(f"{pair.origin}: the conversation cannot be rendered. {describe(error)}") from error
            targets = [position for position, mine in enumerate(own) if mine]
        samples.append(Sample(tokens=tuple(tokens[:limit]), targets=tuple(t for t in targets if t < limit)))
    return _usable(*samples)


def data_batches(pairs: Sequence[Tokenized], settings: DpoSettings, seed: int) -> Batches:
    if not any(pairs):
        raise InputError(
            "Every pair of dpo.data is skipped: its replies are empty or the same, or its prompt fills "
            "grpo.max_episode_tokens."
        )
    return lambda step: _batch(draw(pairs, (step - 1) * settings.pairs_per_step, settings.pairs_per_step, seed))


def episode_batches(rollout: Rollout, tasks: Sequence[Task], size: int, settings: DpoSettings, seed: int) -> Batches:
    """The best and the worst of each group of `size`."""
    count, watch = settings.pairs_per_step, FailureWatch(settings.steps)

    def batches(step: int) -> Batch:
        groups = rollout.groups(draw(tasks, (step - 1) * count, count, seed), size, derive(seed, step))
        batch = replace(_batch([_extremes(group) for group in groups]), groups=groups)
        watch.see(batch.episodes)
        return batch

    return batches


def _extremes(group: Group) -> Tokenized:
    scored = [(e.score.reward, e) for e in group.episodes if e.score and e.turns]
    if is_flat([reward for reward, _ in scored]):
        return ()
    best, worst = (pick(scored, key=lambda item: item[0])[1] for pick in (max, min))
    return _usable(*(replace(sample_of(episode.branches()[-1]), allowed=()) for episode in (best, worst)))


def _usable(chosen: Sample, rejected: Sample) -> Tokenized:
    return (chosen, rejected) if chosen.targets and rejected.targets and chosen != rejected else ()


def _batch(pairs: Sequence[Tokenized]) -> Batch:
    return Batch(samples=[sample for pair in pairs for sample in pair], metrics={"skipped_pairs": pairs.count(())})
