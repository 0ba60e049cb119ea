"""The stages of a run, in order, and their evaluation. Each is handed its own settings."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from drillyard.core.seeds import derive
from drillyard.engine.agent import Agent
from drillyard.engine.model.settings import ComputeSettings
from drillyard.engine.policy import ModelPolicy
from drillyard.engine.spec import AgentSpec, Decoding
from drillyard.evaluation.held_out import HeldOut
from drillyard.evaluation.plays import choose_plays
from drillyard.pipeline.distributed import DistributedRollout
from drillyard.pipeline.parts import Parts
from drillyard.pipeline.preflight import Inputs
from drillyard.pipeline.recipe import Phase
from drillyard.pipeline.trained import trained_agent
from drillyard.runs.folder import RunFolder
from drillyard.training.grpo import Grpo
from drillyard.training.settings import SELF
from drillyard.training.stage import Stage
from drillyard.training.warmup import Batches, Warmup, file_batches, teacher_batches


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`begin` is called only when the stage's turn comes, so one stage's optimiser is gone before the next has one."""

    name: str
    kind: Literal["baseline", "warmup", "grpo"]
    steps: int = 0
    begin: Callable[[], Stage] | None = None


def plan_stages(agent: Agent, parts: Parts, inputs: Inputs) -> tuple[list[Plan], HeldOut | None]:
    source, evaluation = inputs.source, parts.evaluation
    rollout = DistributedRollout(
        make_env=source.make_env,
        policy=agent.policy(),
        max_turns=parts.max_turns,
        concurrency=parts.concurrency,
        model=agent.model,
    )

    def batches() -> Batches:
        limit, seed, teacher = agent.policy().max_episode_tokens, derive(parts.seed, "warmup"), inputs.teacher
        if teacher is None:
            return file_batches(inputs.demonstrations, agent.chat, parts.warmup, limit, seed)
        if isinstance(teacher, str):
            teacher = _model_teacher(agent, teacher, parts.teaching, parts.teacher_exploration)
        taught = replace(rollout, policy=teacher)
        return teacher_batches(taught, source.tasks("train"), agent.chat, parts.warmup, limit, seed)

    def grpo(phase: Phase, decoding: Decoding) -> Grpo:
        own, policy = inputs.phase_sources[phase.name], agent.policy(decoding)
        guided = policy.grammars is not None and inputs.has_tools
        credit = ("turn" if guided else "episode") if phase.credit == "auto" else phase.credit
        settings = phase.model_copy(update={"credit": credit, "exploration": phase.exploration if guided else 0.0})
        playing = replace(rollout, make_env=own.make_env, policy=policy, max_turns=phase.max_turns)
        return Grpo(agent.model, playing, own.tasks("train"), settings, derive(parts.seed, phase.name))

    plans, held_out = [], None
    if evaluation.episodes:
        plans.append(Plan(name="baseline", kind="baseline"))
        plays = choose_plays(source.tasks("eval"), evaluation.episodes, parts.seed)
        held_out = HeldOut(rollout=rollout, plays=plays, every=evaluation.every, has_tools=inputs.has_tools)
    if parts.warmup.steps:
        begin = partial(Warmup, agent.model, batches(), parts.warmup)
        plans.append(Plan(name="warmup", kind="warmup", steps=parts.warmup.steps, begin=begin))
    plans += [Plan(name=p.name, kind="grpo", steps=p.steps, begin=partial(grpo, p, d)) for p, d in parts.phases]
    return plans, held_out


def _model_teacher(student: Agent, name: str, decoding: Decoding, exploration: float) -> ModelPolicy:
    """A run plays as it was evaluated."""
    if name == SELF:
        return replace(student.policy(decoding), exploration=exploration)
    if (run := RunFolder(Path(name))).exists():
        return trained_agent(run).policy()
    compute = ComputeSettings(device=str(student.model.device), load_in_4bit=student.spec.compute.load_in_4bit)
    return Agent.load(AgentSpec(name=name, held_out=decoding, compute=compute, wants_grammar=decoding.grammar)).policy()
