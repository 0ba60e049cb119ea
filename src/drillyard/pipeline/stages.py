"""The stages of a run, in order, and their evaluation. Each is handed its own settings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any, Literal

from drillyard.core.errors import InputError
from drillyard.core.seeds import derive
from drillyard.engine.agent import Agent
from drillyard.engine.model.settings import ComputeSettings
from drillyard.engine.policy import ModelPolicy
from drillyard.engine.samplers.vllm.sampler import VllmSampler
from drillyard.engine.spec import AgentSpec, Decoding
from drillyard.evaluation.held_out import Evaluator, HeldOut
from drillyard.evaluation.plays import choose_plays
from drillyard.interop.sources import Source
from drillyard.pipeline.distributed import DistributedRollout
from drillyard.pipeline.held_out_pairs import HeldOutPairs
from drillyard.pipeline.parts import Parts
from drillyard.pipeline.preflight import Inputs
from drillyard.pipeline.recipe import DpoPhase, Phase
from drillyard.pipeline.trained import trained_agent
from drillyard.rollout.loop import Rollout
from drillyard.rollout.policy import Policy
from drillyard.runs.folder import RunFolder
from drillyard.training.dpo import Dpo, summed_logprobs
from drillyard.training.grpo import Grpo
from drillyard.training.mastery import is_mastered
from drillyard.training.overlap import Overlap
from drillyard.training.pair_batches import Tokenized, data_batches, episode_batches, tokenize_pair
from drillyard.training.pairs import Pair
from drillyard.training.settings import SELF
from drillyard.training.stage import Stage
from drillyard.training.warmup import Batches, Warmup, file_batches, teacher_batches, tokenize


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`begin` is called only when the stage's turn comes, so one stage's optimiser is gone before the next has one."""

    name: str
    kind: Literal["baseline", "warmup", "grpo", "dpo"]
    steps: int = 0
    begin: Callable[[], Stage] | None = None
    stop_early: bool = False

    def ends_after(self, step: int, metrics: Callable[[], Sequence[Mapping[str, Any]]]) -> bool:
        """`metrics` reads the run's, of every stage."""
        if step == self.steps or not self.stop_early:
            return step == self.steps
        return is_mastered([row for row in metrics() if row["stage"] == self.name and row["step"] <= step])


def plan_stages(agent: Agent, parts: Parts, inputs: Inputs) -> tuple[list[Plan], Evaluator | None]:
    limit = agent.policy().max_episode_tokens

    def rollout(source: Source, policy: Policy, max_turns: int | None = parts.max_turns) -> Rollout:
        return DistributedRollout(
            make_env=source.make_env,
            policy=policy,
            max_turns=max_turns,
            concurrency=parts.concurrency,
            model=agent.model,
            screen=partial(inputs.hold_out.screened, source) if inputs.hold_out else lambda tasks, seed: tasks,
        )

    def tokenized(pairs: Sequence[Pair]) -> list[Tokenized]:
        return [tokenize_pair(pair, agent.tokenizer, agent.chat, limit) for pair in pairs]

    def demonstrations() -> Batches:
        seed, teacher, source = derive(parts.seed, "warmup"), inputs.teacher, inputs.source
        if teacher is None or source is None:
            return file_batches(inputs.demonstrations, agent.chat, parts.warmup, limit, seed)
        if isinstance(teacher, str):
            teacher = _model_teacher(agent, teacher, parts.teaching, parts.teacher_exploration)
        return teacher_batches(rollout(source, teacher), source.tasks("train"), agent.chat, parts.warmup, limit, seed)

    def preferences(phase: DpoPhase, decoding: Decoding) -> Batches:
        seed = derive(parts.seed, phase.name)
        if phase.name in inputs.pairs:
            return data_batches(tokenized(inputs.pairs[phase.name]), phase, seed)
        own = inputs.phase_sources[phase.name]
        return episode_batches(rollout(own, agent.policy(decoding)), own.tasks("train"), parts.group_size, phase, seed)

    def grpo(phase: Phase, decoding: Decoding) -> Grpo:
        own, policy = inputs.phase_sources[phase.name], agent.policy(decoding)
        guided = policy.grammars is not None and inputs.has_tools
        credit = ("turn" if guided else "episode") if phase.credit == "auto" else phase.credit
        settings = phase.model_copy(update={"credit": credit} | ({} if guided else {"exploration": 0.0, "revisits": 0}))
        playing = rollout(own, policy, phase.max_turns)
        overlap = (
            Overlap(agent.sampler.holding) if isinstance(agent.sampler, VllmSampler) and agent.spec.vllm.lag else None
        )
        return Grpo(agent.model, playing, own.tasks("train"), settings, derive(parts.seed, phase.name), overlap)

    def evaluator(count: int | Literal["all"]) -> Evaluator:
        if source := inputs.source:
            plays, policy = choose_plays(source.tasks("eval"), count, parts.seed), agent.policy()
            return HeldOut(
                rollout=rollout(source, policy),
                policy=policy,
                plays=plays,
                has_tools=inputs.has_tools,
                as_trained=agent.policy(parts.as_trained),
                settings=parts.evaluation,
            )
        usable = [item for item in zip(inputs.held_out_pairs, tokenized(inputs.held_out_pairs), strict=True) if item[1]]
        chosen = Random(derive(parts.seed, "eval")).sample(usable, len(usable))[: None if count == "all" else count]
        return HeldOutPairs(agent.model, chosen, parts.phases[0][0].beta)

    plans = [Plan(name="baseline", kind="baseline")] if parts.evaluation.episodes else []
    if parts.warmup.steps:
        begin = partial(Warmup, agent.model, demonstrations(), parts.warmup)
        plans.append(
            Plan(
                name="warmup", kind="warmup", steps=parts.warmup.steps, begin=begin, stop_early=parts.warmup.stop_early
            )
        )
    for phase, decoding in parts.phases:
        stage: Callable[[], Stage] = (
            partial(grpo, phase, decoding)
            if isinstance(phase, Phase)
            else partial(Dpo, agent.model, preferences(phase, decoding), phase)
        )
        early = isinstance(phase, Phase) and phase.stop_early
        plans.append(Plan(name=phase.name, kind=phase.kind, steps=phase.steps, begin=stage, stop_early=early))
    plays = parts.evaluation.episodes and not inputs.held_out_demonstrations
    return plans, evaluator(parts.evaluation.episodes) if plays else None


def held_out_loss(agent: Agent, parts: Parts, inputs: Inputs) -> Callable[[], float] | None:
    """What measures the loss for each token, on `eval.episodes` of the held-out conversations, if there are any."""
    if not (held_out := inputs.held_out_demonstrations):
        return None
    limit, count = agent.policy().max_episode_tokens, parts.evaluation.episodes
    shuffled = Random(derive(parts.seed, "eval")).sample(held_out, len(held_out))
    usable = filter(None, (tokenize(item, agent.chat, limit) for item in shuffled))
    if not (samples := list(islice(usable, None if count == "all" else count))):
        raise InputError(
            f"In every held-out conversation the prompt fills {limit} tokens. Raise grpo.max_episode_tokens."
        )
    return lambda: -sum(summed_logprobs(agent.model, samples)) / sum(len(sample.targets) for sample in samples)


def _model_teacher(student: Agent, name: str, decoding: Decoding, exploration: float) -> ModelPolicy:
    """A run plays as it was evaluated, but keeps any grammar that it was trained with."""
    if name == SELF:
        return replace(student.policy(decoding), exploration=exploration)
    if (run := RunFolder(Path(name))).exists():
        agent = trained_agent(run)
        return agent.policy(replace(agent.spec.held_out, grammar=True))
    compute = ComputeSettings(device=str(student.model.device), load_in_4bit=student.spec.compute.load_in_4bit)
    return Agent.load(AgentSpec(name=name, held_out=decoding, compute=compute, wants_grammar=decoding.grammar)).policy()
