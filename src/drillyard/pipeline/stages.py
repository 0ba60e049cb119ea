"""The stages of a run, in order, and their evaluation. Each is handed its own settings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random
from typing import Any, Literal

from drillyard.core.errors import InputError
from drillyard.core.seeds import derive
from drillyard.engine.agent import Agent
from drillyard.evaluation.held_out import Evaluator, HeldOut
from drillyard.evaluation.plays import choose_plays
from drillyard.pipeline.builders import KINDS, Context
from drillyard.pipeline.held_out_pairs import HeldOutPairs
from drillyard.pipeline.parts import Parts
from drillyard.pipeline.preflight import Inputs
from drillyard.training.dpo import summed_logprobs
from drillyard.training.mastery import is_mastered
from drillyard.training.settings import DpoSettings
from drillyard.training.stage import Stage
from drillyard.training.warmup import tokenize


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`begin` is called only when the stage's turn comes, so one stage's optimiser is gone before the next has one."""

    name: str
    kind: str
    steps: int = 0
    begin: Callable[[], Stage] | None = None
    stop_early: bool = False

    def ends_after(self, step: int, metrics: Callable[[], Sequence[Mapping[str, Any]]]) -> bool:
        """`metrics` reads the run's, of every stage."""
        if step == self.steps or not self.stop_early:
            return step == self.steps
        return is_mastered([row for row in metrics() if row["stage"] == self.name and row["step"] <= step])


def plan_stages(agent: Agent, parts: Parts, inputs: Inputs) -> tuple[list[Plan], Evaluator | None]:
    run, count = Context(agent=agent, parts=parts, inputs=inputs), parts.evaluation.episodes
    plans = [Plan(name="baseline", kind="baseline")] if count else []
    for name, (settings, decoding) in parts.stages.items():
        kind, build = next((kind, build) for kind, (table, build) in KINDS.items() if isinstance(settings, table))
        begin, stop_early = build(run, name, settings, decoding), getattr(settings, "stop_early", False)
        plans.append(Plan(name=name, kind=kind, steps=settings.steps, begin=begin, stop_early=stop_early))
    return plans, _evaluator(run, count) if count and not inputs.held_out_demonstrations else None


def _evaluator(run: Context, count: int | Literal["all"]) -> Evaluator:
    agent, parts, inputs = run.agent, run.parts, run.inputs
    if source := inputs.source:
        plays, policy = choose_plays(source.tasks("eval"), count, parts.seed), agent.policy()
        return HeldOut(
            rollout=run.rollout(source, policy, parts.max_turns),
            policy=policy,
            plays=plays,
            has_tools=inputs.has_tools,
            as_trained=agent.policy(parts.as_trained),
            settings=parts.evaluation,
        )
    usable = [item for item in zip(inputs.held_out_pairs, run.tokenized(inputs.held_out_pairs), strict=True) if item[1]]
    chosen = Random(derive(parts.seed, "eval")).sample(usable, len(usable))[: None if count == "all" else count]
    first = next(settings for settings, _ in parts.stages.values() if isinstance(settings, DpoSettings))
    return HeldOutPairs(agent.model, chosen, first.beta)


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
