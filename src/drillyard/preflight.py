"""Everything about a recipe that can be checked in a moment, before a model is loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from drillyard.background import wait_for
from drillyard.envs.base import defines
from drillyard.envs.session import Session
from drillyard.episode import Task, ToolSchema
from drillyard.errors import InputError, describe, suggest
from drillyard.policies.base import Policy
from drillyard.policies.scripted import SCRIPTED, ScriptedPolicy
from drillyard.recipe import Recipe
from drillyard.sources import Source, leaked_task
from drillyard.training.demonstrations import Demonstration, read_demonstrations

_RESETS_TRIED = 5


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """`source` gives the held-out tasks and warm-up's. Warm-up has a `teacher` or `demonstrations`."""

    source: Source
    phase_sources: Mapping[str, Source]
    teacher: Policy | None = None
    demonstrations: Sequence[Demonstration] = ()


def check_inputs(recipe: Recipe) -> Inputs:
    source = recipe.source()
    phases = {phase.name: recipe.source(phase.env_args) if phase.env_args else source for phase in recipe.grpo_phases()}
    tools = wait_for(_try_reset(source))
    if recipe.eval.episodes:
        for trained in dict.fromkeys([source, *phases.values()]):
            _refuse_leak(trained.tasks("train"), source.tasks("eval"))
    warmup = recipe.warmup
    if not warmup.steps:
        return Inputs(source=source, phase_sources=phases)
    if warmup.data:
        demonstrations = read_demonstrations(Path(warmup.data), tools, source.probe.system)
        return Inputs(source=source, phase_sources=phases, demonstrations=demonstrations)
    if warmup.teacher not in SCRIPTED:
        raise InputError(f"warmup.teacher: no player {warmup.teacher!r}. {suggest(warmup.teacher, SCRIPTED)}")
    teacher = ScriptedPolicy(warmup.teacher)
    teacher.check(source.probe)
    return Inputs(source=source, phase_sources=phases, teacher=teacher)


def _refuse_leak(train: Sequence[Task], held_out: Sequence[Task]) -> None:
    if leak := leaked_task(train, held_out):
        alias = "" if leak[0].id == leak[1].id else f", as {leak[1].id!r}"
        raise InputError(
            f"Held-out task {leak[0].id!r} also appears in training{alias}, so evaluation would prove nothing. "
            "Remove it from one split."
        )


async def _try_reset(source: Source) -> tuple[ToolSchema, ...]:
    """The tools of the first task that starts. One bad task is an excluded episode; all bad is a bad environment."""
    for task in source.tasks("train")[:_RESETS_TRIED]:
        session = Session(source.make_env, task)
        try:
            await session.start()
        except Exception as error:
            failure = f"Environment {source.name} cannot start task {task.id!r}. {describe(error)}"
            continue
        finally:
            await session.close()
        if not session.tools and not defines(session.env, "reply"):
            raise InputError(
                f"Environment {source.name} gives the model nothing to do. Add a @tool, or a `reply` method."
            )
        return session.schemas()
    raise InputError(failure)
