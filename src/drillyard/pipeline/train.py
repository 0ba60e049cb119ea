"""`train`: baseline, warm-up and GRPO phases, each evaluated on the same held-out tasks, then the report."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drillyard.core.errors import InputError, RunError, describe
from drillyard.core.textfile import read_text, user_path
from drillyard.engine.cluster import Cluster, join_cluster
from drillyard.pipeline.defaults import described, with_schedule, with_teacher
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.parts import resolve
from drillyard.pipeline.preflight import Inputs, check_inputs
from drillyard.pipeline.provenance import begun_with
from drillyard.pipeline.recipe import Recipe
from drillyard.report.notebook import run_html
from drillyard.report.observer import Callback, Observer
from drillyard.runs.files import new_folder, replace_file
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
    recipe = load_recipe({} if source is None else source, overrides, folder)
    if loaded is not None:
        from drillyard.pipeline.loaded import settings_of  # It loads torch.

        recipe = load_recipe({} if source is None else source, {**overrides, **settings_of(loaded, recipe)}, folder)
    recipe = with_schedule(recipe)
    if not (recipe.warmup.steps or recipe.training_phases() or recipe.eval.episodes):
        raise InputError("The recipe has nothing to do: warmup.steps, grpo.steps and eval.episodes are all 0.")
    cluster = join_cluster(recipe.compute.device)
    cluster.on_main(lambda: _check_folders(folder, recipe))
    observer = Observer(folder, recipe.report_to, callbacks) if cluster.rank == 0 else None
    inputs = check_inputs(recipe, folder)
    with ExitStack() as held:
        cluster.on_main(lambda: held.enter_context(folder.locked()))
        try:
            recipe, inputs = with_teacher(recipe, inputs, folder, cluster)
            _run(recipe, inputs, folder, observer, cluster, loaded)
        except OSError as error:
            raise RunError(f"{describe(error)}. The last checkpoint in {folder.path} is whole.") from error
    return Run(folder=folder.path, summary=cluster.on_main(folder.summary))


def _run(
    recipe: Recipe, inputs: Inputs, folder: RunFolder, observer: Observer | None, cluster: Cluster, loaded: Any
) -> None:
    # Imported only now, so that bad input is refused before torch loads.
    from drillyard.engine.agent import Agent
    from drillyard.pipeline.loaded import continue_adapter
    from drillyard.pipeline.recorder import RunRecorder
    from drillyard.pipeline.training_run import TrainingRun

    created = cluster.on_main(lambda: _check_folder(folder, recipe) or _keep_start(folder, recipe, loaded))
    parts = resolve(recipe, folder if created else None)
    agent = Agent.load(parts.agent, cluster)
    try:
        if created:
            continue_adapter(agent.model, folder.start)
        cluster.on_main(lambda: _check_folder(folder, recipe))  # Loading may have fetched a new revision.
        recorder = RunRecorder(folder, recipe.checkpoint, observer, one_task=inputs.one_task) if observer else None
        run = TrainingRun(agent, parts, inputs, recorder, recipe.checkpoint.every)
        if observer:
            for note in (*agent.notes(tools=inputs.has_tools), described(parts)):
                observer.terminal.note(note)
            if not created:
                _create(folder, recipe)
            elif recipe.extends(begun_with(folder)):
                replace_file(folder.recipe_file, recipe.with_digests().to_toml())
            if inputs.found is not None:
                folder.write_demonstrations(inputs.found)
        inputs.answers.keep_in(folder.answers_file)
        with observer or nullcontext():
            run.finish()
    finally:
        agent.sampler.release()


def _create(folder: RunFolder, recipe: Recipe) -> None:
    folder.create(
        recipe.with_digests().to_toml(), read_text(Path(recipe.chat_template)) if recipe.chat_template else None
    )


def _keep_start(folder: RunFolder, recipe: Recipe, loaded: Any) -> bool:
    """Begin with a merged copy of a model that may not last: an object, a run or an adapter. Say whether it is one."""
    from drillyard.pipeline.start import start_writer

    if Path(recipe.model).resolve() == folder.path.resolve():
        raise InputError(f"A run cannot start from its own folder, {folder.path}. Give another --out.")
    if (write := start_writer(recipe, loaded)) is None:
        return False
    _create(folder, recipe)
    with new_folder(folder.start) as start:
        write(start)
    return True


def _check_folders(folder: RunFolder, recipe: Recipe) -> None:
    _check_folder(folder, recipe)
    copy = RunFolder(user_path(recipe.checkpoint.copy_to or folder.path))
    if copy.path.resolve() == folder.path.resolve():
        return  # There is no copy, or it is the copy that is being resumed.
    if copy.exists() and not folder.checkpoints.all():  # The run would start over, and so would its copy.
        copy.check_resumable()
    if copy.exists() and copy.is_ahead_of(folder):  # The recipe may still have to choose what the copy has chosen.
        recipe = recipe.model_copy(update={key: getattr(begun_with(copy), key) for key in ("warmup", "grpo")})
    if _check_folder(copy, recipe) and copy.is_ahead_of(folder):
        raise InputError(
            f"checkpoint.copy_to, {copy.path}, holds this run already, and is ahead of {folder.path}. "
            f"Resume it there, with --out {copy.path}."
        )


def _check_folder(folder: RunFolder, recipe: Recipe) -> bool:
    """Whether the folder holds this recipe's run already. A run that never got anywhere may be replaced."""
    if not folder.exists():
        folder.check_free()
        return False
    if not (folder.stages() or folder.checkpoints.all()):
        return False
    earlier = begun_with(folder)
    planned = bool(earlier.eval.episodes) + bool(earlier.warmup.steps) + len(earlier.training_phases())
    if changes := recipe.changes_from(earlier, finished=len(folder.stages()) == planned):
        raise InputError(
            f"{folder.path} holds a run of another recipe ({'; '.join(changes[:5])}). "
            "Restore those to resume it, or give another --out."
        )
    return True
