"""The kinds of stage that train, and how each is built. A new kind is a table in the recipe and a row of `KINDS`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from drillyard.core.seeds import derive
from drillyard.engine.agent import Agent
from drillyard.engine.model.load import load_tokenizer
from drillyard.engine.samplers.vllm.sampler import VllmSampler
from drillyard.engine.spec import AgentSpec, Decoding
from drillyard.interop.sources import Source
from drillyard.pipeline.distill_teacher import checked_teacher
from drillyard.pipeline.distributed import DistributedRollout
from drillyard.pipeline.frozen_models import load_frozen
from drillyard.pipeline.parts import Parts
from drillyard.pipeline.preflight import Inputs
from drillyard.rollout.loop import Rollout
from drillyard.rollout.policy import Policy
from drillyard.runs.folder import RunFolder
from drillyard.training.distill import Distill
from drillyard.training.dpo import Dpo
from drillyard.training.groups import GroupPlayer
from drillyard.training.grpo import Grpo
from drillyard.training.overlap import OverlappedGrpo
from drillyard.training.pair_batches import Tokenized, data_batches, episode_batches, tokenize_pair
from drillyard.training.pairs import Pair
from drillyard.training.settings import (
    SELF,
    DistillSettings,
    DpoSettings,
    GrpoSettings,
    OptimizerSettings,
    WarmupSettings,
)
from drillyard.training.stage import Batch, Stage
from drillyard.training.warmup import Batches, Warmup, file_batches, teacher_batches

# A builder reads the stage's data at once, so that a fault in it is named before any training. It returns this.
Begin = Callable[[], Stage]
# The most steps of a warm-up that the estimate looks at.
PREVIEWED_STEPS = 16


@dataclass(frozen=True, kw_only=True)
class Context:
    """What all the stages of a run share."""

    agent: Agent
    parts: Parts
    inputs: Inputs

    @property
    def token_limit(self) -> int:
        return self.agent.policy().max_episode_tokens

    def rollout(self, source: Source, policy: Policy, max_turns: int | None) -> Rollout:
        hold_out = self.inputs.hold_out
        return DistributedRollout(
            make_env=source.make_env,
            policy=policy,
            max_turns=max_turns,
            concurrency=self.parts.concurrency,
            model=self.agent.model,
            screen=partial(hold_out.screened, source) if hold_out else lambda tasks, seed: tasks,
        )

    def tokenized(self, pairs: Sequence[Pair]) -> list[Tokenized]:
        limit = self.token_limit
        return [tokenize_pair(pair, self.agent.tokenizer, self.agent.chat, limit) for pair in pairs]


def _warmup(run: Context, name: str, settings: WarmupSettings, decoding: Decoding) -> Begin:
    agent, teacher, source, seed = run.agent, run.inputs.teacher, run.inputs.source, derive(run.parts.seed, name)
    if teacher is None or source is None:
        from_file = file_batches(run.inputs.demonstrations, agent.chat, settings, run.token_limit, seed)
        return partial(Warmup, agent.model, from_file, settings)
    policy = _model_teacher(agent, teacher, decoding) if isinstance(teacher, str) else lambda: teacher
    tasks, hold_out = source.tasks("train"), run.inputs.hold_out

    def counted(play: Batches, step: int) -> Batch:
        """A batch may be played long before its step, so it carries its own count of the tasks that were replaced."""
        batch = play(step)
        return replace(batch, metrics={**batch.metrics, **hold_out.take_metrics()}) if hold_out else batch

    @cache  # The estimate looks at the first steps' batches. The teacher should neither load nor play them twice.
    def batches() -> Batches:
        rollout = run.rollout(source, policy(), run.parts.max_turns)
        play = teacher_batches(rollout, tasks, agent.chat, settings, run.token_limit, seed)
        return lru_cache(PREVIEWED_STEPS)(partial(counted, play))

    return lambda: Warmup(agent.model, batches(), settings)


def _distill(run: Context, name: str, settings: DistillSettings, decoding: Decoding) -> Begin:
    agent, source, grpo = run.agent, run.inputs.phase_sources[name], settings.as_grpo(run.parts.grpo)
    load_teacher, why_no_tools = checked_teacher(agent, settings, has_tools=run.inputs.has_tools)
    rollout = run.rollout(source, agent.policy(decoding), run.parts.max_turns)
    player = GroupPlayer(rollout, source.tasks("train"), grpo, derive(run.parts.seed, name))
    return lambda: Distill(agent.model, load_teacher(), player, settings, grpo, why_no_tools)


def _dpo(run: Context, name: str, settings: DpoSettings, decoding: Decoding) -> Begin:
    seed = derive(run.parts.seed, name)
    if name in run.inputs.pairs:
        batches = data_batches(run.tokenized(run.inputs.pairs[name]), settings, seed)
    else:
        source = run.inputs.phase_sources[name]
        rollout = run.rollout(source, run.agent.policy(decoding), run.parts.max_turns)
        batches = episode_batches(rollout, source.tasks("train"), run.parts.group_size, settings, seed)
    return partial(Dpo, run.agent.model, batches, settings)


def _grpo(run: Context, name: str, settings: GrpoSettings, decoding: Decoding) -> Begin:
    agent, source = run.agent, run.inputs.phase_sources[name]
    rollout = run.rollout(source, agent.policy(decoding), settings.max_turns)
    player = GroupPlayer(rollout, source.tasks("train"), settings, derive(run.parts.seed, name))
    if isinstance(agent.sampler, VllmSampler) and agent.spec.vllm.lag:
        return partial(OverlappedGrpo, agent.model, player, settings, agent.sampler.holding)
    return partial(Grpo, agent.model, player, settings)


# A stage's kind -> the class of its settings, and its builder.
KINDS: dict[str, tuple[type[OptimizerSettings], Callable[[Context, str, Any, Decoding], Begin]]] = {
    "warmup": (WarmupSettings, _warmup),
    "distill": (DistillSettings, _distill),
    "dpo": (DpoSettings, _dpo),
    "grpo": (GrpoSettings, _grpo),
}


def _model_teacher(student: Agent, name: str, decoding: Decoding) -> Callable[[], Policy]:
    """Refuse a wrong name now, and return what loads the model once the stage's turn comes.

    A run plays as it was evaluated, but keeps any grammar that it was trained with.
    """
    if name == SELF:
        return partial(student.policy, decoding)
    load = partial(load_frozen, compute=student.spec.compute, device=student.model.device)
    if (run := RunFolder(Path(name))).exists():
        run.checkpoint()
        return lambda: (agent := load(run)).policy(replace(agent.spec.held_out, grammar=True))
    load_tokenizer(name)
    return lambda: load(AgentSpec(name=name, held_out=decoding, wants_grammar=decoding.grammar)).policy()
