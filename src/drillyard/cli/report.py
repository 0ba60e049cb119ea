from pathlib import Path
from typing import Annotated

import typer

from drillyard.report.terminal import Terminal
from drillyard.report.wording import verdicts


def command(run: Annotated[Path, typer.Argument(help="A run folder, finished or not.")]) -> None:
    """Write RUN/report.html from what the run has logged so far."""
    from drillyard.report.html import write_report
    from drillyard.runs.folder import RunFolder

    folder, terminal = RunFolder(run), Terminal(stderr=False)
    write_report(folder)
    for line in (*verdicts(folder.stages()), f"Report: {folder.report_file}"):
        terminal.note(line)
