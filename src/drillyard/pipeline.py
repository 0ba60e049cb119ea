"""`train`: baseline, warm-up and GRPO phases, each evaluated on the same held-out tasks, then the report."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drillyard.errors import InputError, RunError
from drillyard.preflight import check_inputs
from drillyard.recipe import Recipe, load_recipe
from drillyard.report.terminal import Terminal
from drillyard.runs.folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class Run:
    """A finished run: where it is, and the content of its summary.json."""

    folder: Path
    summary: dict[str, Any]


def train(
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    **overrides: Any,
) -> Run:
    """Train as a recipe says: a built-in's name, a TOML file or a dict. Keywords override its keys, table by table.

    `train("ops", grpo={"steps": 5})`, or `train(model="...", env=MyEnv)`. The same call resumes the run in `out`,
    which is `runs/<name>` by default. Bad input raises `ValueError`; a run that cannot go on raises `RuntimeError`.
    """
    return run_recipe(recipe, overrides, out)


def run_recipe(
    source: str | os.PathLike[str] | Mapping[str, Any] | None,
    overrides: Mapping[str, Any],
    out: str | os.PathLike[str] | None,
) -> Run:
    recipe = load_recipe({} if source is None else source, overrides)
    name = Path(source).stem if isinstance(source, str | os.PathLike) else "run"
    folder = RunFolder(Path("runs", name) if out is None else Path(out).expanduser())
    if not (recipe.warmup.steps or recipe.grpo_phases() or recipe.eval.episodes):
        raise InputError("The recipe has nothing to do: warmup.steps, grpo.steps and eval.episodes are all 0.")
    _check_folder(folder, recipe)
    inputs = check_inputs(recipe)
    terminal = Terminal()
    with folder.locked():
        # Imported only now, so that bad input is refused before torch loads.
        from drillyard.agent import Agent
        from drillyard.training_run import TrainingRun

        agent = Agent.load(recipe, trainable=True)
        for note in agent.notes():
            terminal.note(note)
        run = TrainingRun(agent, inputs, folder, terminal)
        try:
            if not _check_folder(folder, recipe):
                folder.create(recipe.to_toml())
            run.finish()
        except OSError as error:
            raise RunError(f"Cannot write to {folder.path}: {error}. Its last checkpoint is whole.") from error
        finally:
            agent.sampler.release()
    return Run(folder=folder.path, summary=folder.summary())


def _check_folder(folder: RunFolder, recipe: Recipe) -> bool:
    """Whether the folder holds this recipe's run already. A run that never got anywhere may be replaced."""
    if not folder.exists():
        folder.check_free()
        return False
    if not (folder.stages() or folder.checkpoints.all()):
        return False
    if changes := recipe.changes_from(load_recipe(folder.recipe_file)):
        raise InputError(
            f"{folder.path} holds a run of another recipe ({'; '.join(changes[:5])}). "
            "Restore those settings to resume it, or give another --out."
        )
    return True
