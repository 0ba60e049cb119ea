"""Warm-up: supervised steps on demonstrations, with loss on the model's tokens only."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

from torch import Tensor

from drillyard.core.episode import Episode, Task, text_of
from drillyard.core.errors import InputError, describe
from drillyard.core.seeds import derive
from drillyard.core.tokenset import FIRST_IMAGE_TOKEN
from drillyard.engine.chat.format import ChatFormat
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.passes import Scores
from drillyard.engine.model.sample import Sample
from drillyard.engine.policy import LONGEST_TOKEN, ModelPolicy
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy
from drillyard.training.demonstrations import Demonstration
from drillyard.training.draws import draw, draw_tasks
from drillyard.training.losses import imitated, imitation_loss
from drillyard.training.optimizer import Optimizer
from drillyard.training.settings import WarmupSettings
from drillyard.training.stage import Batch, FailureWatch

# A step's number -> what it learns from.
Batches = Callable[[int], Batch]

# The steps that a teacher gets for its first success.
_PATIENCE = 8
# Greedy decoding is sure to choose a token whose log-prob is above this.
_GREEDY_CHOICE = math.log(0.5)


class Warmup:
    def __init__(self, model: LanguageModel, batches: Batches, settings: WarmupSettings) -> None:
        self._batches = batches
        self._cluster = model.cluster
        self._optimizer = Optimizer(model, settings)

    def gather(self, step: int) -> Batch:
        return self._batches(step)

    def learn(self, step: int, batch: Batch) -> dict[str, Any]:
        targets = sum(len(sample.targets) for sample in batch.samples)
        mine = [imitated(sample, 1 / targets) for sample in batch.samples[self._cluster.rank :: self._cluster.size]]
        reproduced: dict[int, bool] = {}

        def loss(index: int, scores: Scores) -> dict[str, Tensor]:
            reproduced[index] = bool(scores.logprobs.min() > _GREEDY_CHOICE)
            return {"imitation": imitation_loss(mine[index], scores.logprobs)}

        return self._optimizer.update(step, mine, loss) | {
            "demonstrations": len(batch.samples),
            "reproduced": sum(self._cluster.gather(sum(reproduced.values()))),
            "trained_tokens": targets,
        }

    def state(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._optimizer.restore(state["optimizer"])


def teacher_batches(
    teacher: Rollout, tasks: Sequence[Task], chat: ChatFormat, settings: WarmupSettings, limit: int, seed: int
) -> Batches:
    """Fresh episodes from a teacher at each step: all of a scripted player's, and a model's that succeeded."""
    count, watch = settings.episodes_per_step, FailureWatch(settings.steps)
    found: list[int] = []  # Demonstrations at each step.

    def batches(step: int) -> Batch:
        drawn = draw_tasks(tasks, (step - 1) * count, count, seed)
        played = Batch(groups=teacher.groups(drawn, 1, derive(seed, step)))
        if isinstance(teacher.policy, ModelPolicy):
            teacher.policy.sampler.release()
        watch.see(played.episodes)
        scored = [episode for episode in played.episodes if episode.score and episode.turns]
        kept = scored if isinstance(teacher.policy, ScriptedPolicy) else _successes(scored)
        shown = [part for episode in kept for part in _sound_parts(episode)]
        if step == 1 and scored and not any(_sound_part(episode).turns for episode in scored):
            raise InputError(
                "warmup.teacher began every episode with a turn that was malformed or cut off. "
                "Raise grpo.max_turn_tokens, or use a teacher that can call the tools."
            )
        samples = [s for part in shown if (s := tokenize(Demonstration.of(part), chat, limit, len(part.opening)))]
        found.append(len(samples))
        if len(found) == step == min(_PATIENCE, settings.steps) and not any(found):
            if shown:
                raise _nothing_to_learn(Demonstration.of(shown[0]), limit)
            raise InputError(
                f"warmup.teacher succeeded in none of its first {step * count} episodes, so there is nothing to "
                "imitate. Use a stronger teacher or easier tasks, or skip the stage with warmup.steps = 0."
            )
        return Batch(groups=played.groups, samples=samples, metrics={"too_long": len(shown) - len(samples)})

    return batches


def file_batches(
    demonstrations: Sequence[Demonstration], chat: ChatFormat, settings: WarmupSettings, limit: int, seed: int
) -> Batches:
    """Demonstrations from a file. All are tokenized now, so that a bad one is named before any training."""
    samples = [tokenize(item, chat, limit) for item in demonstrations]
    if not any(samples):
        raise _nothing_to_learn(demonstrations[0], limit)
    count = settings.episodes_per_step
    classes = _classes(samples, most=count)

    def batches(step: int) -> Batch:
        drawn = draw(samples, (step - 1) * count, count, seed, classes)
        return Batch(samples=[sample for sample in drawn if sample], metrics={"too_long": drawn.count(None)})

    return batches


def _classes(samples: Sequence[Sample | None], most: int) -> tuple[int, ...]:
    """Which reply each sample has, if there are only a few, as in sorting or labelling.

    A small batch that happens to favour one of them teaches that bias, which drowns what tells them apart.
    """
    replies = [sample and tuple(sample.tokens[target] for target in sample.targets) for sample in samples]
    numbers = {reply: number for number, reply in enumerate(dict.fromkeys(replies))}
    return tuple(map(numbers.__getitem__, replies)) if len(numbers) <= most else ()


def _successes(episodes: Sequence[Episode]) -> list[Episode]:
    """Where the environment never says what is solved, those with the best reward, if that is above 0."""
    if len(envs := dict.fromkeys(episode.env for episode in episodes)) > 1:
        return [kept for env in envs for kept in _successes([episode for episode in episodes if episode.env == env])]
    scores = [(episode, episode.score) for episode in episodes if episode.score]
    if any(score.judged for _, score in scores):
        return [episode for episode, score in scores if score.solved]
    best = max((score.reward for _, score in scores), default=0.0)
    return [episode for episode, score in scores if score.reward == best > 0]


def _sound_part(episode: Episode) -> Episode:
    """Up to the first turn that was malformed or cut off, which a model must not learn to write."""
    return replace(episode, turns=tuple(takewhile(lambda turn: turn.well_formed and not turn.cut, episode.turns)))


def _sound_parts(episode: Episode) -> list[Episode]:
    """A branch ends before the messages that restart the conversation."""
    branches = (branch for branch in _sound_part(episode).branches() if branch.turns)
    return [replace(b, turns=(*b.turns[:-1], replace(b.turns[-1], results=()))) for b in branches]


def tokenize(item: Demonstration, chat: ChatFormat, limit: int, opening: int = 0) -> Sample | None:
    """Cut at `limit` tokens, as an episode would be. None if that leaves nothing of the model's.

    The first `opening` messages are the prompt, even those of the assistant.
    """
    try:
        messages = [message | {"content": text_of(message)[: LONGEST_TOKEN * limit]} for message in item.messages]
        dialogue = chat.dialogue(item.tools, item.template_kwargs)
        if any(message["role"] == "assistant" for message in messages[:opening]):
            # A template may write past turns otherwise than they were sampled, as Qwen3's drops their reasoning.
            prompt = dialogue.open(messages[:opening])
            tokens, own = dialogue.demonstration([{"role": "user", "content": "?"}, *messages[opening:]])
            first = own.index(True)
            tokens, own = prompt + tokens[first:], [False] * len(prompt) + own[first:]
        else:
            tokens, own = dialogue.demonstration(messages)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{item.origin}: the conversation cannot be rendered. {describe(error)}") from error
    targets = tuple(position for position, mine in enumerate(own[:limit]) if mine and position)
    return Sample(tokens=tuple(tokens[:limit]), targets=targets) if targets else None


def rendered(sample: Sample, tokenizer: Any) -> list[tuple[str, bool]]:
    """The sample's text in pieces, each with whether it is trained on."""
    targets = set(sample.targets)
    runs = groupby(enumerate(sample.tokens), key=lambda item: (item[0] in targets, item[1] >= FIRST_IMAGE_TOKEN))
    return [
        ("[image]" if is_image else tokenizer.decode([token for _, token in run]), trained)
        for (trained, is_image), run in runs
    ]


def _nothing_to_learn(example: Demonstration, limit: int) -> InputError:
    return InputError(
        f"No demonstration has a token to train on: in {example.origin} the prompt alone fills {limit} tokens. "
        "Raise grpo.max_episode_tokens."
    )
