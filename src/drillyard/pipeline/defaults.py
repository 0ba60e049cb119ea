"""What a run chooses where its recipe says nothing: whether to warm up, from whom, and when to stop.

The choices are made before the first step. They are printed, and stored in the run's recipe, where a resume reads them.
"""

from dataclasses import replace
from typing import Any

from drillyard.engine.cluster import Cluster
from drillyard.envs.base import defines
from drillyard.pipeline.parts import Parts
from drillyard.pipeline.preflight import Inputs
from drillyard.pipeline.recipe import Phase, Recipe
from drillyard.pipeline.searching import searched
from drillyard.report.terminal import Terminal
from drillyard.rollout.scripted import ScriptedPolicy
from drillyard.runs.folder import RunFolder
from drillyard.training.settings import AUTO, SEARCH, WARMUP_SCHEDULE


def with_schedule(recipe: Recipe) -> Recipe:
    """The steps of a recipe that leaves its warm-up to us. Whether there is a teacher is not yet known."""
    warmup, grpo = recipe.warmup, recipe.grpo
    if "steps" in warmup.model_fields_set or warmup.data or not recipe.plays:
        return recipe
    given = warmup.model_fields_set | (set() if recipe.lora.rank else {"learning_rate"})
    recipe = _with(recipe, "warmup", {key: value for key, value in WARMUP_SCHEDULE.items() if key not in given})
    leaves_length = not (recipe.phases or grpo.model_fields_set & {"steps", "stop_early"})
    return _with(recipe, "grpo", {"stop_early": True}) if leaves_length else recipe


def with_teacher(recipe: Recipe, inputs: Inputs, run: RunFolder, cluster: Cluster) -> tuple[Recipe, Inputs]:
    """The oracle if there is one, and otherwise search. If that finds nothing, there is no warm-up."""
    warmup, source = recipe.warmup, inputs.source
    if source is None or not warmup.steps or warmup.data or warmup.teacher not in (AUTO, SEARCH):
        return recipe, inputs
    if warmup.teacher == AUTO and all(defines(each.probe, "oracle") for each in source.members(trained=True).values()):
        return _with(recipe, "warmup", {"teacher": "oracle"}), replace(inputs, teacher=ScriptedPolicy("oracle"))
    rows = cluster.on_main(lambda: searched(recipe, inputs, run, Terminal()))
    return _with(recipe, "warmup", {"teacher": SEARCH, "steps": warmup.steps if rows else 0}), inputs.with_found(rows)


def described(parts: Parts) -> str:
    """The stages, with all that was chosen for them."""

    def length(steps: int, stop_early: bool) -> str:
        return f"{'up to ' * stop_early}{steps} step{'s' * (steps != 1)}"

    warmup, stages = parts.warmup, []
    if warmup.steps:
        teacher = "warmup.data" if warmup.data else warmup.teacher
        stages.append(f"warmup, {length(warmup.steps, warmup.stop_early)} from {teacher}")
    for phase, decoding in parts.phases:
        if isinstance(phase, Phase):
            aids = " with the grammar" + " and exploration" * bool(phase.exploration) if decoding.grammar else ""
            stages.append(f"{phase.name}, {length(phase.steps, phase.stop_early)}{aids}")
        else:
            stages.append(f"{phase.name}, {length(phase.steps, False)}")
    return f"Stages: {'; '.join(stages) or 'only the baseline'}."


def _with(recipe: Recipe, table: str, values: dict[str, Any]) -> Recipe:
    return recipe.model_copy(update={table: getattr(recipe, table).model_copy(update=values)})
