"""The stages that a recipe asks for, in order."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from drillyard.agent import Agent
from drillyard.policies.base import Policy
from drillyard.preflight import Inputs
from drillyard.recipe import Phase
from drillyard.seeds import derive
from drillyard.sources import Source
from drillyard.training.grpo import Grpo
from drillyard.training.shared import SharedRollout
from drillyard.training.stage import Stage
from drillyard.training.warmup import Lessons, Warmup, played_lessons, written_lessons


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`begin` is called only when the stage's turn comes, so one stage's optimiser is gone before the next has one."""

    name: str
    kind: Literal["baseline", "warmup", "grpo"]
    steps: int = 0
    begin: Callable[[], Stage] | None = None


def plan_stages(agent: Agent, inputs: Inputs) -> list[Plan]:
    recipe = agent.recipe
    plans = [Plan(name="baseline", kind="baseline")] if recipe.eval.episodes else []
    if recipe.warmup.steps:
        begin = partial(Warmup, agent.model, _lessons(agent, inputs), recipe.warmup)
        plans.append(Plan(name="warmup", kind="warmup", steps=recipe.warmup.steps, begin=begin))
    return plans + [
        Plan(name=p.name, kind="grpo", steps=p.steps, begin=partial(_grpo, agent, inputs.phase_sources[p.name], p))
        for p in recipe.grpo_phases()
    ]


def shared_rollout(agent: Agent, source: Source, policy: Policy, max_turns: int | None) -> SharedRollout:
    concurrency = agent.recipe.concurrency
    return SharedRollout(
        make_env=source.make_env, policy=policy, max_turns=max_turns, concurrency=concurrency, model=agent.model
    )


def _lessons(agent: Agent, inputs: Inputs) -> Lessons:
    recipe, source = agent.recipe, inputs.source
    limit, seed = agent.episode_limit(recipe.grpo), derive(recipe.seed, "warmup")
    if inputs.teacher is None:
        return written_lessons(inputs.demonstrations, agent.chat, recipe.warmup, limit, seed)
    teacher = shared_rollout(agent, source, inputs.teacher, recipe.grpo.max_turns)
    return played_lessons(teacher, source.tasks("train"), agent.chat, recipe.warmup, limit, seed)


def _grpo(agent: Agent, source: Source, phase: Phase) -> Grpo:
    recipe = agent.recipe
    rollout = shared_rollout(agent, source, agent.policy(phase), phase.max_turns)
    return Grpo(agent.model, rollout, source.tasks("train"), phase, derive(recipe.seed, phase.name))
