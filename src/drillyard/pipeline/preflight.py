"""Everything about a recipe that can be checked in a moment, before a model is loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from drillyard.core.episode import ToolSchema
from drillyard.core.errors import InputError, suggest
from drillyard.evaluation.audit.findings import Finding, Status
from drillyard.evaluation.audit.suites import first_opening, has_one_task, quick_audit
from drillyard.evaluation.audit.tasks import splits, starts
from drillyard.interop.openai import is_endpoint
from drillyard.interop.sources import Source
from drillyard.pipeline.helpers import add_helpers
from drillyard.pipeline.recipe import DpoPhase, Recipe
from drillyard.report.terminal import Terminal
from drillyard.rollout.policy import Policy
from drillyard.rollout.scripted import SCRIPTED, ScriptedPolicy
from drillyard.runs.answers import Answers
from drillyard.runs.folder import RunFolder
from drillyard.training.demonstrations import Demonstration, read_demonstrations
from drillyard.training.pairs import Pair, read_pairs, split_pairs
from drillyard.training.settings import SELF

# For playing, over all of a recipe's phases. Playing the same actions again takes about as long.
_SURVEY_SECONDS = 3.0


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """`source` gives the held-out tasks and warm-up's. Warm-up has a `teacher` or `demonstrations`.

    A teacher that is text names a model, which is yet to be loaded. `pairs` are those of each DPO stage with data.
    """

    source: Source | None = None
    phase_sources: Mapping[str, Source] = field(default_factory=dict)
    pairs: Mapping[str, Sequence[Pair]] = field(default_factory=dict)
    held_out_pairs: Sequence[Pair] = ()
    has_tools: bool = False
    one_task: bool = False
    teacher: Policy | str | None = None
    demonstrations: Sequence[Demonstration] = ()
    answers: Answers = field(default_factory=Answers)


def check_inputs(recipe: Recipe, run: RunFolder | None = None) -> Inputs:
    """Refuse what cannot be trained on. Warnings are printed only once nothing has been refused."""
    if not recipe.plays:
        return _preference_inputs(recipe)
    source = recipe.source()
    phases = {phase.name: recipe.phase_source(phase, source) for phase in recipe.training_phases()}
    wholes = list(dict.fromkeys([source, *phases.values()]))
    sources = [member for whole in wholes for member in whole.members().values()]
    answers = add_helpers(recipe, wholes)
    warnings: dict[str, Finding] = {}
    for trained in sources if recipe.eval.episodes else ():
        _heed(splits(trained, trained if recipe.envs else source).waived(recipe.waive), warnings)
    warmup = recipe.warmup
    teaches = warmup.steps and not warmup.data
    teacher = _teacher(warmup.teacher, source, recipe.grpo.max_turn_tokens) if teaches else None
    seconds = _SURVEY_SECONDS / len(sources) / (2 if source.built_in else 1) if recipe.check else None
    tools = [_try(sources[0], seconds, recipe.waive, warnings)]
    one_task = has_one_task(warnings.values()) and not recipe.envs
    tools += [_try(each, seconds, recipe.waive, warnings) for each in sources[1:]]
    demonstrations: Sequence[Demonstration] = ()
    if warmup.steps and warmup.data:
        demonstrations = read_demonstrations(Path(warmup.data), tools[0], source.probe.system)
    terminal = Terminal()
    for check, finding in warnings.items():
        terminal.warn_once(check, f"The check `{check}` fails. " * (finding.status == Status.FAIL) + finding.text())
    return Inputs(
        source=source,
        phase_sources=phases,
        has_tools=any(tools),
        teacher=teacher,
        demonstrations=demonstrations,
        one_task=one_task,
        pairs=_pairs(recipe, tools[0]),
        answers=answers,
    )


def _pairs(recipe: Recipe, tools: Sequence[ToolSchema]) -> dict[str, list[Pair]]:
    phases = (phase for phase in recipe.training_phases() if isinstance(phase, DpoPhase) and phase.data is not None)
    return {phase.name: read_pairs("dpo.data", phase.data, tools) for phase in phases}


def _preference_inputs(recipe: Recipe) -> Inputs:
    pairs, warmup, given = _pairs(recipe, ()), recipe.warmup, getattr(recipe.training_phases()[0], "eval_data", None)
    held_out = [] if given is None else read_pairs("dpo.eval_data", given, ())
    for name in pairs if recipe.eval.episodes else ():
        pairs[name], held_out = split_pairs(pairs[name], held_out, recipe.seed)
    shown = read_demonstrations(Path(warmup.data), (), "") if warmup.steps and warmup.data else []
    return Inputs(pairs=pairs, held_out_pairs=held_out, demonstrations=shown)


def _try(
    source: Source, seconds: float | None, waive: Sequence[str], warnings: dict[str, Finding]
) -> Sequence[ToolSchema]:
    """Audit `source` for `seconds`, or with None only reset it. Return the tools of the first task that starts."""
    episodes, findings = (first_opening(source), ()) if seconds is None else quick_audit(source, seconds)
    _heed(starts(source, episodes), warnings)
    for finding in findings:
        way_out = f' If that is as it should be, set waive = ["{finding.check}"] or check = false in the recipe.'
        _heed(finding.waived(waive), warnings, way_out)
    return next(episode.tools for episode in episodes if episode.opening)


def _heed(finding: Finding, warnings: dict[str, Finding], way_out: str = "") -> None:
    if finding.fatal:
        raise InputError(finding.text() + way_out)
    if finding.status == Status.FAIL or (finding.status == Status.WARNING and finding.check not in warnings):
        warnings[finding.check] = finding


def _teacher(name: str, source: Source, max_turn_tokens: int) -> Policy | str:
    if is_endpoint(name):
        from drillyard.interop.openai.client import Completions
        from drillyard.interop.openai.policy import EndpointPolicy

        return EndpointPolicy(server=Completions(name), max_turn_tokens=max_turn_tokens)
    if name not in SCRIPTED:
        if name == SELF or "/" in name or Path(name).is_dir():
            return name
        raise InputError(
            f"warmup.teacher: no player {name!r}. {suggest(name, [*SCRIPTED, SELF])} "
            "A model is a folder or owner/name, and an endpoint is http(s)://host/v1."
        )
    teacher = ScriptedPolicy(name)
    for member in source.members(trained=True).values():
        teacher.check(member.probe)
    return teacher
