"""`train`: baseline, warm-up and GRPO phases, each evaluated on the same held-out tasks, then the report."""

import gc
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drillyard.core.errors import RunError, describe
from drillyard.pipeline.changes import extends
from drillyard.pipeline.digests import recipe_digests
from drillyard.pipeline.parts import resolve
from drillyard.pipeline.provenance import begun_with
from drillyard.pipeline.resuming import check_folder
from drillyard.pipeline.setup import Setup, checked_setup, create_folder, keep_start, loaded_agent, with_teacher
from drillyard.report.notebook import run_html
from drillyard.report.observer import Callback
from drillyard.runs.files import replace_file
from drillyard.runs.folder import RunFolder

# A shorter run shows its own pace about as soon as a probe would.
_STEPS_TO_ESTIMATE = 16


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
    setup = checked_setup(source, overrides, out, callbacks)
    folder, cluster = setup.folder, setup.cluster
    with ExitStack() as held:
        cluster.on_main(lambda: held.enter_context(folder.locked()))
        try:
            _run(with_teacher(setup))
        except OSError as error:
            raise RunError(f"{describe(error)}. The last checkpoint in {folder.path} is whole.") from error
    del setup
    gc.collect()  # The run's models, its judges among them, refer to themselves. A notebook wants their memory back.
    return Run(folder=folder.path, summary=cluster.on_main(folder.summary))


def _run(setup: Setup) -> None:
    # Imported only now, so that bad input is refused before torch loads.
    from drillyard.pipeline.recorder import RunRecorder
    from drillyard.pipeline.stage_loop import StageLoop

    recipe, inputs, folder, observer = setup.recipe, setup.inputs, setup.folder, setup.observer
    begun = setup.cluster.on_main(lambda: check_folder(folder, recipe))
    created = begun or setup.cluster.on_main(lambda: keep_start(setup, folder))
    stored = folder if created else None
    with loaded_agent(setup, stored) as (agent, settled):
        recorder = RunRecorder(folder, recipe.checkpoint, observer, one_task=inputs.one_task) if observer else None
        run = StageLoop(agent, resolve(settled, stored), inputs, recorder, recipe.checkpoint.every)
        if observer:
            inputs.provenance.digests |= recipe_digests(recipe)
            if not created:
                create_folder(folder, settled)
            elif not begun or extends(begun_with(folder), recipe):
                replace_file(folder.recipe_file, settled.to_toml())
            inputs.provenance.write(folder)
            if inputs.found is not None:
                folder.write_demonstrations(inputs.found)
        inputs.answers.keep_in(folder.answers_file)
        steps = sum(stage.steps for stage in settled.stages().values())
        if observer and not begun and setup.cluster.size == 1 and steps >= _STEPS_TO_ESTIMATE:
            observer.terminal.note(run.estimate())
        with observer or nullcontext():
            run.finish()
