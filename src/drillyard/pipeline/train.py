"""`train`: baseline, warm-up and GRPO phases, each evaluated on the same held-out tasks, then the report."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drillyard.core.errors import InputError, RunError
from drillyard.core.textfile import read_text
from drillyard.engine.cluster import Cluster, join_cluster
from drillyard.pipeline.parts import resolve
from drillyard.pipeline.preflight import Inputs, check_inputs
from drillyard.pipeline.recipe import Recipe, load_recipe, stored_recipe
from drillyard.report.notebook import run_html
from drillyard.report.observer import Callback, Observer
from drillyard.runs.files import new_folder
from drillyard.runs.folder import RunFolder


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

    `train("ops", grpo={"steps": 5})`, or `train(model="...", env=MyEnv)`. The same call resumes the run in `out`,
    which is `runs/<name>` by default. Bad input raises `ValueError`; a run that cannot go on raises `RuntimeError`.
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
    folder = RunFolder(Path("runs", name) if out is None else Path(out).expanduser())
    recipe = load_recipe({} if source is None else source, overrides, folder)
    if not (recipe.warmup.steps or recipe.grpo_phases() or recipe.eval.episodes):
        raise InputError("The recipe has nothing to do: warmup.steps, grpo.steps and eval.episodes are all 0.")
    cluster = join_cluster(recipe.compute.device)
    cluster.on_main(lambda: _check_folders(folder, recipe))
    observer = Observer(folder, recipe.report_to, callbacks) if cluster.rank == 0 else None
    inputs = check_inputs(recipe)
    with ExitStack() as held:
        cluster.on_main(lambda: held.enter_context(folder.locked()))
        try:
            _run(recipe, inputs, folder, observer, cluster)
        except OSError as error:
            raise RunError(f"Cannot write to {folder.path}: {error}. Its last checkpoint is whole.") from error
    return Run(folder=folder.path, summary=cluster.on_main(folder.summary))


def _run(recipe: Recipe, inputs: Inputs, folder: RunFolder, observer: Observer | None, cluster: Cluster) -> None:
    # Imported only now, so that bad input is refused before torch loads.
    from drillyard.engine.agent import Agent
    from drillyard.pipeline.recorder import RunRecorder
    from drillyard.pipeline.training_run import TrainingRun

    created = cluster.on_main(lambda: _check_folder(folder, recipe) or _start_from_earlier(folder, recipe))
    parts = resolve(recipe, folder if created else None)
    agent = Agent.load(parts.agent, cluster)
    try:
        recorder = RunRecorder(folder, recipe.checkpoint, observer) if observer else None
        run = TrainingRun(agent, parts, inputs, recorder, recipe.checkpoint.every)
        if observer:
            for note in agent.notes(tools=inputs.has_tools):
                observer.terminal.note(note)
            if not created:
                _create(folder, recipe)
        with observer or nullcontext():
            run.finish()
    finally:
        agent.sampler.release()


def _create(folder: RunFolder, recipe: Recipe) -> None:
    folder.create(recipe.to_toml(), read_text(Path(recipe.chat_template)) if recipe.chat_template else None)


def _start_from_earlier(folder: RunFolder, recipe: Recipe) -> bool:
    """If the model is a run, begin with a merged copy, so that this run does not depend on what becomes of that one."""
    from drillyard.pipeline.trained import trained_agent

    if not (earlier := RunFolder(Path(recipe.model))).exists():
        return False
    if earlier.path.resolve() == folder.path.resolve():
        raise InputError(f"A run cannot start from its own folder, {folder.path}. Give another --out.")
    if recipe.compute.load_in_4bit:
        raise InputError(
            f"Rounding {earlier.path}'s model to 4 bits would undo much of its training. "
            "Set compute.load_in_4bit to false."
        )
    first = trained_agent(earlier)
    _create(folder, recipe)
    with new_folder(folder.start) as start:
        first.save(start, merge=True, dtype="float32")
    return True


def _check_folders(folder: RunFolder, recipe: Recipe) -> None:
    _check_folder(folder, recipe)
    copy = RunFolder(Path(recipe.checkpoint.copy_to or folder.path).expanduser())
    if copy.path.resolve() == folder.path.resolve():
        return  # There is no copy, or it is the copy that is being resumed.
    if _check_folder(copy, recipe) and copy.checkpoints.all() and not folder.checkpoints.all():
        raise InputError(
            f"checkpoint.copy_to, {copy.path}, holds this run already. Resume it there, with --out {copy.path}."
        )


def _check_folder(folder: RunFolder, recipe: Recipe) -> bool:
    """Whether the folder holds this recipe's run already. A run that never got anywhere may be replaced."""
    if not folder.exists():
        folder.check_free()
        return False
    if not (folder.stages() or folder.checkpoints.all()):
        return False
    if changes := recipe.changes_from(stored_recipe(folder)):
        raise InputError(
            f"{folder.path} holds a run of another recipe ({'; '.join(changes[:5])}). "
            "Restore those settings to resume it, or give another --out."
        )
    return True
