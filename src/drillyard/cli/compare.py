from pathlib import Path
from typing import Annotated

import typer

from drillyard.cli.options import Json
from drillyard.core.errors import InputError
from drillyard.report.terminal import Terminal


def command(
    runs: Annotated[list[Path], typer.Argument(help="Two or more run folders.")], as_json: Json = False
) -> None:
    """Set each run against the first, on the tasks that they share. Write compare.html in the last."""
    from drillyard.pipeline.compare import compare, public_settings
    from drillyard.report.comparison import page, result_lines
    from drillyard.report.history import History
    from drillyard.runs.files import replace_file, to_json
    from drillyard.runs.folder import RunFolder

    folders, terminal = list(map(RunFolder, runs)), Terminal(stderr=as_json)
    found, file = compare(folders), folders[-1].comparison_file
    if as_json:
        print(to_json(found, indent=2))
    else:
        settings = [f"{key}: {' | '.join(map(repr, values))}" for key, values in found["settings"].items()]
        terminal.note("\n".join([*result_lines(found), "", *(settings or ["The settings are the same."])]))
    try:
        replace_file(file, page(found, list(map(History.read, folders)), public_settings(folders, found["settings"])))
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}.") from error
    terminal.note(f"Page: {file}")
