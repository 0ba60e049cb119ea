"""`train --dry-run`: all that a run does before its first step, but for writing to its folder."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from drillyard.core.errors import InputError
from drillyard.pipeline.parts import resolve
from drillyard.pipeline.resuming import check_folder
from drillyard.pipeline.setup import checked_setup, keep_start, loaded_agent, with_teacher
from drillyard.runs.folder import RunFolder


def dry_run(source: str | Mapping[str, Any], overrides: Mapping[str, Any], out: Path | None) -> tuple[str, str]:
    """The recipe as the run would store it, and the estimate of its time and memory."""
    setup = checked_setup(source, overrides, out)
    if setup.cluster.size > 1:
        raise InputError("--dry-run measures one process. Run it without a launcher.")
    setup = with_teacher(setup)
    # Imported only now, so that bad input is refused before torch loads.
    from drillyard.pipeline.stage_loop import StageLoop

    begun = check_folder(setup.folder, setup.recipe)
    with TemporaryDirectory(prefix="drillyard-") as name:
        scratch = RunFolder(Path(name))
        stored = setup.folder if begun else scratch if keep_start(setup, scratch) else None
        with loaded_agent(setup, stored) as (agent, recipe):
            text = StageLoop(agent, resolve(recipe, stored), setup.inputs, None, recipe.checkpoint.every).estimate()
    return recipe.to_toml(), text + f"\nThat is from the start. The run in {setup.folder.path} would resume." * begun
