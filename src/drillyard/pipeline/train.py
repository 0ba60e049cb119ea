"""`train`: baseline, warm-up and GRPO phases, each evaluated on the same held-out tasks, then the report."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from drillyard.core.errors import InputError, RunError, describe
from drillyard.core.textfile import read_text, user_path
from drillyard.engine.cluster import Cluster, join_cluster
from drillyard.envs.base import defines
from drillyard.pipeline import defaults
from drillyard.pipeline.changes import extends
from drillyard.pipeline.digests import recipe_digests
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.parts import resolve
from drillyard.pipeline.preflight import Inputs, check_inputs
from drillyard.pipeline.provenance import begun_with
from drillyard.pipeline.recipe import Recipe
from drillyard.pipeline.resuming import check_folder, check_folders, choices_of
from drillyard.pipeline.searching import searched
from drillyard.report.notebook import run_html
from drillyard.report.observer import Callback, Observer
from drillyard.report.terminal import Terminal
from drillyard.rollout.scripted import ScriptedPolicy
from drillyard.runs.files import new_folder, replace_file
from drillyard.runs.folder import RunFolder
from drillyard.training.settings import SEARCH


@dataclass(frozen=True, kw_only=True)
class Run:
    """A finished run: where it is, and the content of its summary.json."""

    folder: Path
    summary: dict[str, Any]

    def _repr_html_(self) -> str:
        return run_html(RunFolder(self.folder))


def train(
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] = (),
    **overrides: Any,
) -> Run:
    """Train as a recipe says: a built-in's name, a TOML file or a dict. Keywords override its keys, table by table.

    `train("ops", grpo={"steps": 5})`, or `train(model="...", env=MyEnv)`. `model` may also be one that is
    loaded, which is copied and not changed; its LoRA and 4-bit settings are the defaults. The same call resumes the run
    in `out`, which is `runs/<name>` by default.
    Bad input raises `ValueError`; a run that cannot go on raises `RuntimeError`.
    Each of `callbacks` is called with a dict after every step, evaluation in mid-stage and stage: see its "event".
    """
    return run_recipe(recipe, overrides, out, callbacks)


def run_recipe(
    source: str | os.PathLike[str] | Mapping[str, Any] | None,
    overrides: Mapping[str, Any],
    out: str | os.PathLike[str] | None,
    callbacks: Sequence[Callback] = (),
) -> Run:
    name = Path(source).stem if isinstance(source, str | os.PathLike) else "run"
    folder = RunFolder(Path("runs", name) if out is None else user_path(out))
    given = overrides.get("model", source.get("model") if isinstance(source, Mapping) else None)
    loaded = given if hasattr(given, "save_pretrained") and hasattr(given, "config") else None
    if loaded is not None:
        if not loaded.config.name_or_path:
            raise InputError("The model was not loaded from a name or folder, so it has no tokenizer. Save both first.")
        overrides = {**overrides, "model": loaded.config.name_or_path}
    source, notes = {} if source is None else source, list[str]()
    asked = load_recipe(source, overrides, folder, notes.append)
    if loaded is not None:
        from drillyard.pipeline.model_object import settings_of  # It loads torch.

        asked = load_recipe(source, {**overrides, **settings_of(loaded, asked)}, folder)
    cluster = join_cluster(asked.compute.device)
    recipe = defaults.with_schedule(defaults.with_choices(asked, cluster.on_main(lambda: choices_of(folder, asked))))
    if not (recipe.stages() or recipe.eval.episodes):
        raise InputError("The recipe has nothing to do: warmup.steps, grpo.steps and eval.episodes are all 0.")
    cluster.on_main(lambda: check_folders(folder, asked))
    observer = Observer(folder, recipe.report_to, callbacks) if cluster.rank == 0 else None
    inputs = check_inputs(recipe, folder)
    recipe = defaults.with_epochs(recipe, asked, inputs.size)
    inputs.provenance.add_chosen(defaults.open_keys(asked))
    for note in notes if observer else ():
        Terminal().warn_once(note, note)
    with ExitStack() as held:
        cluster.on_main(lambda: held.enter_context(folder.locked()))
        try:
            recipe, inputs = _with_teacher(recipe, inputs, folder, cluster)
            _run(recipe, inputs, folder, observer, cluster, loaded)
        except OSError as error:
            raise RunError(f"{describe(error)}. The last checkpoint in {folder.path} is whole.") from error
    return Run(folder=folder.path, summary=cluster.on_main(folder.summary))


def _with_teacher(recipe: Recipe, inputs: Inputs, folder: RunFolder, cluster: Cluster) -> tuple[Recipe, Inputs]:
    if inputs.source is None or inputs.teacher or recipe.warmup.data or not recipe.warmup.steps:
        return recipe, inputs
    members = inputs.source.members(trained=True).values()
    recipe = defaults.with_teacher(recipe, has_oracle=all(defines(member.probe, "oracle") for member in members))
    if recipe.warmup.teacher != SEARCH:
        return recipe, replace(inputs, teacher=ScriptedPolicy(recipe.warmup.teacher))
    rows = cluster.on_main(lambda: searched(recipe, inputs, folder, Terminal()))
    return recipe if rows else defaults.with_choices(recipe, defaults.NO_WARMUP), inputs.with_found(rows)


def _run(
    recipe: Recipe, inputs: Inputs, folder: RunFolder, observer: Observer | None, cluster: Cluster, loaded: Any
) -> None:
    # Imported only now, so that bad input is refused before torch loads.
    from drillyard.engine.agent import Agent
    from drillyard.pipeline.model_object import continue_adapter
    from drillyard.pipeline.recorder import RunRecorder
    from drillyard.pipeline.stage_loop import StageLoop

    begun = cluster.on_main(lambda: check_folder(folder, recipe))
    created = begun or cluster.on_main(lambda: _keep_start(folder, recipe, loaded))
    stored = folder if created else None
    agent = Agent.load(resolve(recipe, stored).agent, cluster)
    try:
        if created:
            continue_adapter(agent.model, folder.start)
        cluster.on_main(lambda: check_folder(folder, recipe))  # Loading may have fetched a new revision.
        settled = defaults.settled(
            recipe, has_tools=inputs.has_tools, why_no_grammar=agent.no_grammar, tool_format=agent.chat.tool_format
        )
        recorder = RunRecorder(folder, recipe.checkpoint, observer, one_task=inputs.one_task) if observer else None
        run = StageLoop(agent, resolve(settled, stored), inputs, recorder, recipe.checkpoint.every)
        if observer:
            for note in (*agent.notes(tools=inputs.has_tools), defaults.described(settled, has_tools=inputs.has_tools)):
                observer.terminal.note(note)
            inputs.provenance.digests |= recipe_digests(recipe)
            if not created:
                _create(folder, settled)
            elif not begun or extends(begun_with(folder), recipe):
                replace_file(folder.recipe_file, settled.to_toml())
            inputs.provenance.write(folder)
            if inputs.found is not None:
                folder.write_demonstrations(inputs.found)
        inputs.answers.keep_in(folder.answers_file)
        with observer or nullcontext():
            run.finish()
    finally:
        agent.sampler.release()


def _create(folder: RunFolder, recipe: Recipe) -> None:
    folder.create(recipe.to_toml(), read_text(Path(recipe.chat_template)) if recipe.chat_template else None)


def _keep_start(folder: RunFolder, recipe: Recipe, loaded: Any) -> bool:
    """Begin with a merged copy of a model that may not last: an object, a run or an adapter. Say whether it is one."""
    from drillyard.pipeline.starting_model import start_writer

    if Path(recipe.model).resolve() == folder.path.resolve():
        raise InputError(f"A run cannot start from its own folder, {folder.path}. Give another --out.")
    if (write := start_writer(recipe, loaded)) is None:
        return False
    _create(folder, recipe)
    with new_folder(folder.start) as start:
        write(start)
    return True
