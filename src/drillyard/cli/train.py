import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from drillyard.report.terminal import Terminal
from drillyard.report.wording import results_heading, stage_lines, verdicts


def command(
    recipe: Annotated[str, typer.Argument(help="A built-in recipe's name, or a TOML file.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. Default: runs/RECIPE.")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key, such as grpo.steps=20.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the resolved settings, and the time and memory to expect.")
    ] = False,
) -> None:
    """Train a model and say whether it got better. The same command resumes."""
    from drillyard.core.overrides import parse_assignments
    from drillyard.pipeline.train import run_recipe
    from drillyard.report.history import History
    from drillyard.runs.folder import RunFolder
    from drillyard.training.interrupts import Terminated

    if dry_run:
        from drillyard.pipeline import dry_run as dry

        Terminal(stderr=False).note("\n".join(dry.dry_run(recipe, parse_assignments(assignments or []), out)))
        return
    try:
        run = run_recipe(recipe, parse_assignments(assignments or []), out)
    except Terminated:
        raise typer.Exit(128 + signal.SIGTERM) from None
    if int(os.environ.get("RANK", 0)):  # Of several processes, only the first speaks.
        return
    folder, terminal = RunFolder(run.folder), Terminal(stderr=False)
    history = History.read(folder)
    terminal.note(f"\n{results_heading(history.stages)}")
    for line in (*(line for stage in history.stages for line in stage_lines(stage)), *verdicts(history.stages)):
        terminal.note(f"  {line}")
    for line in history.fault_lines():
        terminal.note(line, style="yellow")
    terminal.note(f"Report: {folder.report_file}")
