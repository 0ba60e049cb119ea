"""The stages that a recipe asks for, in order."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from drillyard.agent import Agent
from drillyard.model.settings import ComputeSettings
from drillyard.policies.base import Policy
from drillyard.policies.model import ModelPolicy
from drillyard.preflight import Inputs
from drillyard.recipe import Phase, Recipe
from drillyard.runs.folder import RunFolder
from drillyard.seeds import derive
from drillyard.sources import Source
from drillyard.training.grpo import Grpo
from drillyard.training.settings import EXPLORATION, SELF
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
        Plan(name=p.name, kind="grpo", steps=p.steps, begin=partial(_grpo, agent, inputs, p))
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
    teacher = _model_teacher(agent, inputs.teacher) if isinstance(inputs.teacher, str) else inputs.teacher
    rollout = shared_rollout(agent, source, teacher, recipe.grpo.max_turns)
    return played_lessons(rollout, source.tasks("train"), agent.chat, recipe.warmup, limit, seed)


def _model_teacher(agent: Agent, name: str) -> ModelPolicy:
    """A run plays as it was evaluated. Any other model has a grammar, unless the recipe forbids one."""
    recipe = agent.recipe
    if name == SELF:
        exploration = EXPLORATION if recipe.grpo.exploration is None else recipe.grpo.exploration
        grammars = agent.grammars if recipe.grpo.grammar else None
        return replace(agent.policy(recipe.grpo), grammars=grammars, exploration=exploration)
    if (run := RunFolder(Path(name))).exists():
        return Agent.from_run(run).held_out_policy()
    compute = ComputeSettings(device=str(agent.model.device), load_in_4bit=recipe.compute.load_in_4bit)
    own = Recipe(model=name, env=recipe.env or name, grpo=recipe.grpo, compute=compute)
    return Agent.load(own, trainable=False).policy(own.grpo)


def _grpo(agent: Agent, inputs: Inputs, phase: Phase) -> Grpo:
    recipe, source, policy = agent.recipe, inputs.phase_sources[phase.name], agent.policy(phase)
    guided = policy.grammars is not None and inputs.has_tools
    credit = ("turn" if guided else "episode") if phase.credit == "auto" else phase.credit
    settings = phase.model_copy(update={"credit": credit, "exploration": recipe.exploration(phase) if guided else 0.0})
    rollout = shared_rollout(agent, source, policy, phase.max_turns)
    return Grpo(agent.model, rollout, source.tasks("train"), settings, derive(recipe.seed, phase.name))
