"""Every choice that a recipe leaves to the run, by saying `auto` or nothing.

`train` makes them in the order of this file, before the first step. It prints them and stores them in the run's recipe,
where a resume reads them. Only `[compute]` stays open, since a run may go on on another machine.
"""

from collections.abc import Callable, Collection, Mapping
from math import ceil
from pathlib import Path
from typing import Any

from drillyard.core.errors import InputError
from drillyard.core.settings import Settings
from drillyard.envs.layouts import entries
from drillyard.pipeline.recipe import Recipe
from drillyard.training.settings import (
    AUTO,
    SEARCH,
    WARMUP_SCHEDULE,
    DistillSettings,
    GrpoSettings,
    OptimizerSettings,
    WarmupSettings,
)

# Values by key. A key is dotted as in `--set`, except that a phase goes by its name: `phases.easy.credit`.
Choices = Mapping[str, Any]

NO_WARMUP: Choices = {"warmup.steps": 0}
# Learning rates with LoRA and with all weights: of distillation or a warm-up with no schedule, and of the others.
_WARMUP_RATES, _RATES = (2e-4, 2e-5), (5e-5, 2e-6)
_AUTO_KEYS = ("tool_format", "teacher", "grammar", "credit", "learning_rate")


def open_keys(recipe: Recipe) -> list[str]:
    """Those that the recipe leaves to the run."""
    keys = [
        _dotted(label, key)
        for label, table in _tables(recipe).items()
        for key, value in table
        if key in _AUTO_KEYS and value in (None, AUTO, "auto-compact")
    ]
    keys += [f"warmup.{key}" for key in WARMUP_SCHEDULE if key not in {*recipe.warmup.model_fields_set, "stop_early"}]
    for label in ("warmup",) if recipe.phases else ("warmup", "grpo"):
        if not getattr(recipe, label).model_fields_set & {"steps", "stop_early"}:
            keys.append(f"{label}.stop_early")
    return list(dict.fromkeys(keys))


def stored_choices(recipe: Recipe, stored: Recipe, chosen: Collection[str] | None) -> Choices:
    """What a run has `stored` for the keys that are open in `recipe`, and that were `chosen` by the run, if known."""
    choices = {}
    for dotted in open_keys(recipe):
        as_stored, value = _stored(stored, dotted)
        if value is not None and (chosen is None or as_stored in chosen):
            choices[dotted] = value
    return choices


def uncounted(recipe: Recipe, stored: Recipe | None = None) -> Choices:
    """Until `with_epochs` has counted a stage's data, it has the steps that a run has `stored` for it, or else one."""
    choices: dict[str, Any] = {}
    for label in _epochs(recipe):
        steps = _stored(stored, f"{label}.steps")[1] if stored else None
        choices |= {f"{label}.steps": steps or 1, f"{label}.epochs": None}
    return choices


def with_schedule(recipe: Recipe) -> Recipe:
    """The warm-up's length, and whether stages end early. Whether there is a teacher is not yet known."""
    warmup, left = recipe.warmup, open_keys(recipe)
    if "warmup.steps" not in left:
        return recipe
    if warmup.data:
        rows = sum(1 for _ in entries("warmup.data", Path(warmup.data), "train"))
        return with_choices(recipe, {"warmup.steps": max(1, ceil(rows / warmup.episodes_per_step))})
    if not recipe.plays:
        return recipe
    schedule = {f"warmup.{key}": value for key, value in WARMUP_SCHEDULE.items()} | {"grpo.stop_early": True}
    if not recipe.lora.rank:
        del schedule["warmup.learning_rate"]
    return with_choices(recipe, {key: value for key, value in schedule.items() if key in left})


def with_epochs(recipe: Recipe, asked: Recipe, size: Callable[[str], int]) -> Recipe:
    """The steps that the epochs of `asked` come to. `size` gives the number of a stage's rows or tasks, by its name."""
    choices, epochs = {}, _epochs(asked)
    for name, stage in recipe.stages().items():
        label = f"phases.{name}" if any(phase is stage for phase in recipe.phases) else name
        if label in epochs:
            (per_step,) = (value for key, value in stage if key.endswith("_per_step"))
            choices[f"{label}.steps"] = max(1, ceil(round(epochs[label] * size(name) / per_step, 6)))
    return with_choices(recipe, choices)


def with_teacher(recipe: Recipe, *, has_oracle: bool) -> Recipe:
    """If search then finds nothing, the run has `NO_WARMUP`."""
    warmup = recipe.warmup
    if warmup.teacher != AUTO or warmup.data or not warmup.steps:
        return recipe
    return with_choices(recipe, {"warmup.teacher": "oracle" if has_oracle else SEARCH})


def with_grammar(recipe: Recipe, *, available: bool = True) -> Recipe:
    """A model that has had no warm-up seldom writes a valid call unaided, and a teacher's calls should all be valid."""
    wanted = available and recipe.plays and not recipe.warms_up
    choices = {f"{label}.grammar": wanted for label, table in _grpo_tables(recipe).items() if table.grammar == AUTO}
    if recipe.warms_up and recipe.warmup.grammar == AUTO:
        choices["warmup.grammar"] = recipe.grpo.grammar is not False
    return with_choices(recipe, choices)


def settled(recipe: Recipe, *, has_tools: bool, why_no_grammar: str | None, tool_format: str) -> Recipe:
    """The last choices, once the model is loaded. `tool_format` is the one that its chat template was found to take."""
    recipe = with_grammar(recipe, available=why_no_grammar is None)
    choices: dict[str, Any] = {"tool_format": tool_format}
    for label, table in _grpo_tables(recipe).items():
        if table.grammar and has_tools and why_no_grammar:
            raise InputError(f"grpo.grammar cannot be true: {why_no_grammar}.")
        choices[f"{label}.credit"] = "turn" if table.grammar and has_tools else "episode"
    for label, stage in _tables(recipe).items():
        if isinstance(stage, OptimizerSettings) and stage.steps:
            with_lora, all_weights = _WARMUP_RATES if isinstance(stage, WarmupSettings | DistillSettings) else _RATES
            choices[f"{label}.learning_rate"] = with_lora if recipe.lora.rank else all_weights
    return with_choices(recipe, {key: choices[key] for key in open_keys(recipe) if key in choices})


def described(recipe: Recipe, *, has_tools: bool) -> str:
    """The stages of a settled recipe, with all that was chosen for them."""
    lines = []
    for name, stage in recipe.stages().items():
        length = f"{'up to ' * getattr(stage, 'stop_early', False)}{stage.steps} step{'s' * (stage.steps != 1)}"
        if isinstance(stage, WarmupSettings):
            length += f" from {'warmup.data' if stage.data else stage.teacher}"
        if isinstance(stage, DistillSettings):
            length += f" from {stage.teacher}"
        words = [name, length, f"learning rate {stage.learning_rate:.3g}"]
        if isinstance(stage, GrpoSettings):
            words += ["with the grammar" if stage.grammar else "no grammar"] * has_tools + [f"credit by {stage.credit}"]
        lines.append(", ".join(words))
    return f"Stages: {'; '.join(lines) or 'only the baseline'}."


def with_choices(recipe: Recipe, choices: Choices) -> Recipe:
    def own(label: str) -> dict[str, Any]:
        return {key.rpartition(".")[2]: value for key, value in choices.items() if key.rpartition(".")[0] == label}

    tables = {label: table.model_copy(update=own(label)) for label, table in _tables(recipe).items() if label}
    phases = tuple(tables.pop(f"phases.{phase.name}") for phase in recipe.phases)
    return recipe.model_copy(update=own("") | tables | {"phases": phases})


def _tables(recipe: Recipe) -> dict[str, Settings]:
    phases = {f"phases.{phase.name}": phase for phase in recipe.phases}
    return {"": recipe, **{key: getattr(recipe, key) for key in ("warmup", "distill", "dpo", "grpo")}, **phases}


def _grpo_tables(recipe: Recipe) -> dict[str, GrpoSettings]:
    return {label: table for label, table in _tables(recipe).items() if isinstance(table, GrpoSettings)}


def _epochs(recipe: Recipe) -> dict[str, float]:
    return {label: t.epochs for label, t in _tables(recipe).items() if isinstance(t, OptimizerSettings) and t.epochs}


def _stored(stored: Recipe, dotted: str) -> tuple[str, Any]:
    """The key as it is called in `stored`, and its value there. A stage may have become the first phase since."""
    tables, (label, _, key) = _tables(stored), dotted.rpartition(".")
    label = label if label in tables else label.removeprefix("phases.")
    return _dotted(label, key), getattr(tables.get(label), key, None)


def _dotted(label: str, key: str) -> str:
    return f"{label}.{key}" if label else key
