"""The time and memory that each stage will take: the tokens of its episodes, times what the probe says a token costs.

The warm-up's first demonstrations stand for the episodes after it. With no warm-up, the model plays a few.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from math import ceil
from statistics import fmean
from time import perf_counter

from drillyard.core.seeds import derive
from drillyard.engine.model.backends.fused import FusedBackend
from drillyard.engine.model.memory import cache_bytes
from drillyard.engine.model.sample import Sample
from drillyard.engine.tree import shared_length
from drillyard.evaluation.held_out import Evaluator
from drillyard.pipeline.builders import PREVIEWED_STEPS, Context
from drillyard.pipeline.peak_memory import peak_gib
from drillyard.pipeline.probe import Costs, distinct_tokens, measure_costs
from drillyard.pipeline.stages import Plan
from drillyard.rollout.scripted import ScriptedPolicy
from drillyard.training.draws import draw_tasks
from drillyard.training.samples import sample_of
from drillyard.training.settings import DistillSettings, DpoSettings, GrpoSettings, OptimizerSettings

# What a probe of the untrained model cannot measure: a `_Shape`'s shares after a warm-up of a set length, and after
# one that goes on until the model can write the demonstrations.
_WARMED, _LEARNED = (0.8, 0.8), (0.1, 0.3)
# The tokens that a pass yields on a CPU after a warm-up, by speculative decoding.
_DRAFTED = 3
_PREVIEW_SECONDS = 3


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """`seconds` is for all of a stage's steps and its evaluations. `gib` is the run's peak by the end of it."""

    plan: Plan
    seconds: float
    gib: float


@dataclass(frozen=True, kw_only=True)
class _Shape:
    """An episode in tokens: those `shared` by all tasks, the rest of its `prompt`, then those `written` and `heard`.

    Siblings have `differing` of the last two to themselves. The sampler takes `passes` for the longest episode.
    The share `updated` of GRPO's tokens cost an update: flat groups need none, and a CPU reuses what sampling computed.
    """

    shared: int
    prompt: float
    written: float
    heard: float
    passes: float
    differing: float = 1.0
    updated: float = 0.5

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "_Shape":
        prompts = [sample.tokens[: sample.targets[0]] for sample in samples]
        shared, prompt = shared_length(min(prompts), max(prompts)), fmean(map(len, prompts))
        written = [len(sample.targets) for sample in samples]
        heard = fmean(sample.targets[-1] + 1 for sample in samples) - prompt - fmean(written)
        return cls(shared=shared, prompt=prompt - shared, written=fmean(written), heard=heard, passes=max(written))

    def tokens(self, tasks: int, group_size: int = 1) -> float:
        return self.shared + tasks * self.prompt + self._distinct(tasks, group_size) * (self.written + self.heard)

    def seconds(self, costs: Costs, concurrency: int, tasks: int, group_size: int = 1) -> float:
        """To play them."""
        written = self._distinct(tasks, group_size) * self.written
        passes = self.passes * ceil(tasks * group_size / concurrency)
        read = self.tokens(tasks, group_size) - written
        return read * costs.read + written * max(costs.written, costs.read) + passes * costs.each_pass

    def _distinct(self, tasks: int, group_size: int) -> float:
        return tasks * (1 + (group_size - 1) * self.differing)


@dataclass(frozen=True, kw_only=True)
class _Work:
    """Of one step: its seconds, the tokens that its update holds at once, and those in the sampler's KV cache."""

    seconds: float = 0.0
    held: float = 0.0
    cached: float = 0.0


@dataclass(frozen=True, kw_only=True)
class _Preview:
    """The first steps: all their `samples`, each one's distinct `tokens`, and the mean `seconds` to gather one."""

    samples: Sequence[Sample]
    tokens: Sequence[int]
    seconds: float


def estimate(run: Context, plans: Sequence[Plan], evaluator: Evaluator | None) -> list[Estimate]:
    """Nothing, if no episode or row that was tried has a token of the model's."""
    model, parts = run.agent.model, run.parts
    first = {p.name: _preview(run, p) for p in plans if p.kind == "warmup" or p.name in run.inputs.pairs}
    shown = first["warmup"].samples if "warmup" in first else ()
    if not (samples := shown or (_played(run) if run.inputs.source else next(iter(first.values())).samples)):
        return []
    one_step = ceil(len(shown) / len(first["warmup"].tokens)) if shown else None
    costs, untrained = measure_costs(run.agent, samples[:one_step]), _Shape.of(samples)
    shape, on_cpu = untrained, model.device.type == "cpu"
    if shown:  # Until its warm-up, a model mostly writes one turn to the limit.
        limit = run.agent.spec.held_out.max_turn_tokens
        untrained = replace(shape, written=limit, heard=0, passes=limit)
        differing, updated = _LEARNED if any(p.stop_early for p in plans if p.kind == "warmup") else _WARMED
        shape = replace(shape, differing=differing, updated=updated, passes=shape.passes / (_DRAFTED if on_cpu else 1))
    estimates, held, cached, peak = [], 0.0, 0.0, peak_gib(model.device)
    moments = 2 * sum(weight.nbytes for weight in model.trainable().values())
    for plan in plans:
        step = _Work()
        if plan.name in first:
            tokens = first[plan.name].tokens
            seconds = first[plan.name].seconds + fmean(tokens) * (costs.trained + costs.read * (plan.kind == "dpo"))
            step = _Work(seconds=seconds, held=min(max(tokens), model.budget.tokens))
        elif plan.steps:
            step = _played_step(run, parts.stages[plan.name][0], shape, costs)
        evaluation = _evaluation(run, plan, evaluator, shape if plan.steps else untrained, costs)
        held = max(held, step.held - costs.tokens)  # A process seldom gives memory back.
        cached = min(max(cached, step.cached, evaluation.cached), model.budget.cache_tokens)
        more = held * costs.activation_bytes + cached * cache_bytes(model.config, model.dtype)
        gib = peak + (more + moments * bool(plan.steps)) / 2**30
        estimates.append(Estimate(plan=plan, seconds=plan.steps * step.seconds + evaluation.seconds, gib=gib))
    return estimates


def estimate_text(estimates: Sequence[Estimate]) -> str:
    if not estimates:
        return "There is no estimate of time and memory, because the model got no turn in the episodes that were tried."

    def line(name: str, seconds: float, gib: float, most: bool) -> str:
        minutes = f"{seconds / 60:,.0f}" if seconds >= 570 else f"{seconds / 60:.1f}"
        return f"  {name}: {'at most ' * most}{minutes} min, {gib:.1f} GiB"

    early = any(each.plan.stop_early for each in estimates)
    lines = [line(each.plan.name, each.seconds, each.gib, each.plan.stop_early) for each in estimates]
    lines.append(line("in all", sum(each.seconds for each in estimates), estimates[-1].gib, early))
    heading = "Estimated time and peak memory, with evaluation"
    return "\n".join([heading + ". A stage that may end early is counted in full" * early + ":", *lines])


def _preview(run: Context, plan: Plan) -> _Preview:
    """Steps differ in size, so it takes several, unless a model has to play for them."""
    assert plan.begin
    stage, batches, started = plan.begin(), list[Sequence[Sample]](), perf_counter()
    scripted = isinstance(run.inputs.teacher, ScriptedPolicy | None)
    for step in range(1, min(plan.steps, PREVIEWED_STEPS if scripted else 1) + 1):
        batches.append(stage.gather(step).samples)
        if (seconds := perf_counter() - started) > _PREVIEW_SECONDS:
            break
    return _Preview(samples=[*chain(*batches)], tokens=[*map(distinct_tokens, batches)], seconds=seconds / len(batches))


def _played(run: Context) -> list[Sample]:
    """An episode of each of four tasks, as the first stage that plays would play them. They are not recorded."""
    parts, inputs, seed = run.parts, run.inputs, derive(run.parts.seed, "estimate")
    assert inputs.source
    name = next((name for name in inputs.phase_sources if name not in inputs.pairs), None)
    source, policy = inputs.phase_sources.get(name or "", inputs.source), run.agent.policy()
    if name:
        policy = run.agent.policy(parts.stages[name][1])
    tasks = draw_tasks(source.tasks("train" if inputs.phase_sources else "eval"), 0, 4, seed)
    episodes = run.rollout(source, policy, parts.max_turns).episodes([(t, seed + n) for n, t in enumerate(tasks)])
    run.agent.sampler.release()
    return [sample_of(episode.branches()[-1]) for episode in episodes if episode.turns]


def _played_step(run: Context, settings: OptimizerSettings, shape: _Shape, costs: Costs) -> _Work:
    budget, concurrency = run.agent.model.budget, run.parts.concurrency
    if isinstance(settings, DpoSettings):
        tasks, size = settings.pairs_per_step, run.parts.group_size
        pairs = replace(shape, differing=1.0).tokens(tasks, 2)
        seconds = shape.seconds(costs, concurrency, tasks, size) + pairs * (costs.trained + costs.read)
        return _Work(seconds=seconds, held=min(pairs, budget.tokens), cached=shape.tokens(tasks, size))
    most = budget.tokens
    if isinstance(run.agent.model.backend, FusedBackend):  # Its update holds only what sampling has kept.
        most = int(budget.kept_bytes / max(costs.activation_bytes, 1))
    if isinstance(settings, DistillSettings):  # The teacher is not loaded yet, so it counts as one more student.
        tasks, size = settings.tasks_per_step, settings.group_size
        tokens = shape.tokens(tasks, size)
        seconds = shape.seconds(costs, concurrency, tasks, size) + tokens * (costs.trained + costs.read)
        return _Work(seconds=seconds, held=min(tokens, most), cached=tokens)
    assert isinstance(settings, GrpoSettings)
    tasks, size = settings.tasks_per_step, settings.group_size
    tokens, rounds = shape.tokens(tasks, size), 2 - 0.5**settings.max_redraws  # Each round replaces about half.
    update = shape.updated * rounds * settings.num_iterations * costs.trained + costs.read * bool(settings.beta)
    seconds = rounds * shape.seconds(costs, concurrency, tasks, size) + tokens * update
    return _Work(seconds=seconds, held=min(tokens, most), cached=tokens)


def _evaluation(run: Context, plan: Plan, evaluator: Evaluator | None, shape: _Shape, costs: Costs) -> _Work:
    """All of a stage's: at its end in each evaluation mode, and every `eval.every` steps."""
    settings, rows = run.parts.evaluation, len(run.inputs.held_out_demonstrations)
    interim = (plan.steps - 1) // settings.every if settings.every and plan.steps else 0
    if evaluator is None or run.inputs.source is None:  # Conversations or pairs are scored, and not played.
        rows = rows if settings.episodes == "all" else min(rows, settings.episodes)
        count = 2 * len(evaluator) if evaluator else rows
        return _Work(seconds=(1 + interim) * shape.tokens(count) * costs.read * bool(count))
    modes = 1 if plan.kind == "baseline" and "warmup" in run.parts.stages else len(evaluator.modes())
    seconds = (modes + interim) * shape.seconds(costs, run.parts.concurrency, len(evaluator))
    return _Work(seconds=seconds, cached=shape.tokens(len(evaluator)))
