"""Everything about a recipe that can be checked in a moment, before a model is loaded."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from drillyard.core.episode import ToolSchema
from drillyard.core.errors import InputError, suggest
from drillyard.evaluation.audit.findings import Finding, Status
from drillyard.evaluation.audit.suites import first_opening, quick_audit
from drillyard.evaluation.audit.tasks import starts
from drillyard.interop.openai import is_endpoint
from drillyard.interop.sources import Source
from drillyard.pipeline.held_out_data import (
    pair_messages,
    split_conversations,
    untrained,
    without_prompts,
    without_turns,
)
from drillyard.pipeline.hold_out import HoldOut
from drillyard.pipeline.judge_models import add_judges_and_user
from drillyard.pipeline.provenance import Provenance, checked_provenance, fingerprints_in, has_begun, trained_by
from drillyard.pipeline.recipe import Recipe
from drillyard.pipeline.rescoring import check_stored_episodes
from drillyard.pipeline.tables import DistillPhase, DpoPhase
from drillyard.report.terminal import Terminal
from drillyard.rollout.policy import Policy
from drillyard.rollout.scripted import SCRIPTED, ScriptedPolicy
from drillyard.runs.answers import Answers
from drillyard.runs.folder import RunFolder
from drillyard.training.demonstrations import Demonstration, read_demonstrations
from drillyard.training.pairs import Pair, read_pairs, split_pairs
from drillyard.training.settings import AUTO, SEARCH, SELF, GrpoSettings, WarmupSettings

# For playing, over all of a recipe's phases. Playing the same actions again takes about as long.
_SURVEY_SECONDS = 3.0


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """`source` gives the held-out tasks and warm-up's. Warm-up has a `teacher` or `demonstrations`.

    A teacher that is text names a model, which is yet to be loaded. `pairs` are those of each DPO stage with data.
    With no `source`, some pairs or else some demonstrations are held out. `one_task` says that nothing is.
    """

    source: Source | None = None
    phase_sources: Mapping[str, Source] = field(default_factory=dict)
    hold_out: HoldOut | None = None
    pairs: Mapping[str, Sequence[Pair]] = field(default_factory=dict)
    held_out_pairs: Sequence[Pair] = ()
    has_tools: bool = False
    one_task: bool = False
    teacher: Policy | str | None = None
    demonstrations: Sequence[Demonstration] = ()
    held_out_demonstrations: Sequence[Demonstration] = ()
    answers: Answers = field(default_factory=Answers)
    provenance: Provenance = field(default_factory=Provenance)
    found: Sequence[Mapping[str, Any]] | None = None

    def size(self, stage: str) -> int:
        """The rows or tasks that a stage draws from."""
        if rows := self.demonstrations if stage == "warmup" else self.pairs.get(stage):
            return len(rows)
        source = self.phase_sources.get(stage, self.source)
        return len(source.tasks("train")) if source else 0

    def with_found(self, rows: Sequence[Mapping[str, Any]]) -> "Inputs":
        """With search's demonstrations, which are `rows` in the layout of `warmup.data`."""
        shown = [
            Demonstration(
                origin=f"task {row['task']}",
                messages=row["messages"],
                tools=row["tools"],
                template_kwargs=row.get("chat_template_kwargs"),
            )
            for row in rows
        ]
        seen = fingerprints_in(item.messages for item in shown)
        self.provenance.trained = sorted({*self.provenance.trained, *seen})
        return replace(self, demonstrations=shown, found=rows)


def check_inputs(recipe: Recipe, run: RunFolder | None = None) -> Inputs:
    """Refuse what cannot be trained on, or resumed in `run`. Warnings are printed only if nothing is refused."""
    provenance, notes = checked_provenance(recipe, run), list(_idle_stages(recipe))
    for phase in recipe.training_phases():
        if isinstance(phase, DistillPhase):
            _check_distill_teacher(str(phase.teacher), run)
    # A run that has begun keeps its held-out tasks, even if the run that it started from is gone.
    earlier = set[str]() if has_begun(run) else trained_by(recipe.model)
    inputs = (_played_inputs if recipe.plays else _data_inputs)(recipe, provenance, earlier, notes)
    if run and has_begun(run) and inputs.source and recipe.check and "repeatable" not in recipe.waive:
        check_stored_episodes(run, inputs.source, inputs.phase_sources)
    pairs = (pair_messages(pair) for own in inputs.pairs.values() for pair in own)
    data = fingerprints_in(chain((item.messages for item in inputs.demonstrations), pairs))
    provenance.trained = sorted({*provenance.trained, *earlier, *data})
    for note in dict.fromkeys(notes):
        Terminal().note(f"Warning: {note}", style="yellow")
    return replace(inputs, provenance=provenance)


def _played_inputs(recipe: Recipe, provenance: Provenance, earlier: Collection[str], notes: list[str]) -> Inputs:
    source = recipe.source()
    phases = {phase.name: recipe.phase_source(phase, source) for phase in recipe.training_phases()}
    wholes = list(dict.fromkeys([source, *phases.values()]))
    sources = [member for whole in wholes for member in whole.members().values()]
    answers, warnings, warmup = add_judges_and_user(recipe, wholes), dict[str, Finding](), recipe.warmup
    teaches = warmup.steps and not warmup.data
    teacher = _teacher(warmup.teacher, source, recipe.grpo.max_turn_tokens) if teaches else None
    trained = dict.fromkeys([*[source] * bool(teaches), *phases.values()])
    members = [item for whole in trained for item in whole.members(trained=True).items()]
    for _, member in members:
        member.tasks("train")  # There must be some.
    seconds = _SURVEY_SECONDS / len(sources) / (2 if source.built_in else 1) if recipe.check else None
    tools = [_try(each, seconds, recipe.waive, warnings) for each in sources]
    notes += [f"The check `{key}` fails. " * (f.status == Status.FAIL) + f.text() for key, f in warnings.items()]
    shown, pairs = _demonstrations(recipe, tools[0], source.probe.system), _pairs(recipe, tools[0])
    hold_out = HoldOut(recipe, source, notes) if recipe.eval.episodes else None
    if hold_out:
        provenance.held_out |= hold_out.unseen_by(earlier)
        provenance.restore_held_out(source)
        if [] in provenance.held_out.values():
            hold_out.give_up("An earlier run was trained on every held-out task")
        for name, member in members:
            hold_out.keep_out_of(name, member)
        shown = hold_out.keep_out_of_data("warmup.data", shown, lambda item: item.messages)
        pairs = {name: hold_out.keep_out_of_data("dpo.data", own, pair_messages) for name, own in pairs.items()}
    return Inputs(
        source=source,
        phase_sources=phases,
        hold_out=hold_out,
        has_tools=any(tools),
        teacher=teacher,
        demonstrations=shown,
        one_task=hold_out is not None and not hold_out.holds,
        pairs=pairs,
        answers=answers,
    )


def _data_inputs(recipe: Recipe, provenance: Provenance, earlier: Collection[str], notes: list[str]) -> Inputs:
    pairs, shown = _pairs(recipe, ()), _demonstrations(recipe, (), "")
    if not recipe.eval.episodes:
        return Inputs(pairs=pairs, demonstrations=shown)
    held_pairs, held_shown = list[Pair](), list[Demonstration]()
    if pairs:
        given = getattr(recipe.training_phases()[0], "eval_data", None)
        held_pairs = [] if given is None else read_pairs("dpo.eval_data", given, ())
        _, held_pairs = split_pairs(next(iter(pairs.values())), held_pairs, recipe.seed)
        pairs = {name: without_prompts(own, held_pairs, notes) for name, own in pairs.items()}
    else:
        shown, held_shown = split_conversations(shown, recipe.seed)
    held_out = [*map(pair_messages, held_pairs), *(item.messages for item in held_shown)]
    shown = without_turns(shown, held_out, notes)
    if len(unseen := untrained(held_out, earlier)) < len(held_out):
        provenance.held_out[""] = list(map(str, unseen))
        ending = "which are left out of evaluation" if unseen else "so nothing is held out"
        notes.append(
            f"{recipe.model} was trained on {len(held_out) - len(unseen)} of {len(held_out)} held-out rows, {ending}."
        )
    kept = [int(number) for number in provenance.held_out.get("", ())] or range(len(held_out))
    return Inputs(
        pairs=pairs,
        demonstrations=shown,
        held_out_pairs=[held_pairs[number] for number in kept if held_pairs],
        held_out_demonstrations=[held_shown[number] for number in kept if held_shown],
        one_task=provenance.held_out.get("") == [],
    )


def _demonstrations(recipe: Recipe, tools: Sequence[ToolSchema], system: str) -> list[Demonstration]:
    warmup = recipe.warmup
    return read_demonstrations(Path(warmup.data), tools, system) if warmup.data and recipe.warms_up else []


def _pairs(recipe: Recipe, tools: Sequence[ToolSchema]) -> dict[str, list[Pair]]:
    phases = (phase for phase in recipe.training_phases() if isinstance(phase, DpoPhase) and phase.data is not None)
    return {phase.name: read_pairs("dpo.data", phase.data, tools) for phase in phases}


def _idle_stages(recipe: Recipe) -> Iterator[str]:
    """A table that was filled in, for a stage that will not run."""
    warmup, phases = recipe.warmup, recipe.training_phases()
    if not recipe.warms_up and "steps" not in warmup.model_fields_set and warmup != WarmupSettings():
        yield "[warmup] has no effect, because there is nothing to play. Give an env or warmup.data."
    for kind, table in {"distill": recipe.distill, "dpo": recipe.dpo}.items():
        if not any(p.kind == kind for p in phases) and "steps" not in table.model_fields_set and table != type(table)():
            yield f"[{kind}] has no effect, because {kind}.steps is 0 unless it is given."
    if not recipe.plays and recipe.grpo.steps not in (0, GrpoSettings().steps):
        yield "grpo.steps has no effect, because there is nothing to play. Give an env."
    if recipe.plays and any(getattr(phase, "eval_data", None) is not None for phase in phases):
        yield "dpo.eval_data has no effect, because the run is evaluated on its environment."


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


def _check_distill_teacher(name: str, run: RunFolder | None) -> None:
    instead = "Give a model, a run folder or a vLLM server's URL. To imitate its episodes, give it as warmup.teacher."
    if name in (*SCRIPTED, SELF, SEARCH, AUTO):
        raise InputError(f"distill.teacher: {name!r} is not a model or a run. {instead}")
    if run and Path(name).resolve() == run.path.resolve():
        raise InputError(f"distill.teacher cannot be the run's own folder, {run.path}. Give another --out.")


def _teacher(name: str, source: Source, max_turn_tokens: int) -> Policy | str | None:
    if name in (AUTO, SEARCH):  # They are settled later, in `defaults`.
        return None
    if is_endpoint(name):
        from drillyard.interop.openai.client import Completions
        from drillyard.interop.openai.policy import EndpointPolicy

        return EndpointPolicy(server=Completions(name), max_turn_tokens=max_turn_tokens)
    if name not in SCRIPTED:
        if name == SELF or "/" in name or Path(name).is_dir():
            return name
        raise InputError(
            f"warmup.teacher: no player {name!r}. {suggest(name, [*SCRIPTED, SELF, SEARCH, AUTO])} "
            "A model is a folder or owner/name, and an endpoint is http(s)://host/v1."
        )
    teacher = ScriptedPolicy(name)
    for member in source.members(trained=True).values():
        teacher.check(member.probe)
    return teacher
