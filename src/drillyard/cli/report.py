from json import JSONDecodeError
from pathlib import Path
from tomllib import TOMLDecodeError
from typing import Annotated

import typer

from drillyard.core.errors import InputError, describe
from drillyard.report.terminal import Terminal
from drillyard.report.wording import results_heading, stage_lines, verdicts


def command(run: Annotated[Path, typer.Argument(help="A run folder, finished or not.")]) -> None:
    """Write RUN/report.html from what the run has logged so far."""
    from drillyard.report.history import History
    from drillyard.report.html import write_report
    from drillyard.runs.folder import RunFolder

    folder, terminal = RunFolder(run), Terminal(stderr=False)
    try:
        write_report(folder)
    except (JSONDecodeError, TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"A file in {run} is damaged. {describe(error)}") from error
    except OSError as error:
        raise InputError(f"Cannot make the report of {run}: {error}") from error
    history = History.read(folder)
    if history.stages:
        terminal.note(
            "\n  ".join([results_heading(history.stages), *(line for s in history.stages for line in stage_lines(s))])
        )
    for line in (*verdicts(history.stages), *history.fault_lines(), f"Report: {folder.report_file}"):
        terminal.note(line)
