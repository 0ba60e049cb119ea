"""The `drillyard` command. Commands import their work only when they run, so that `--help` is quick."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from drillyard.cli import check, compare, doctor, evaluate, export, host, report, serve, train
from drillyard.cli.play import command as play
from drillyard.cli.watchdog import watch
from drillyard.core.errors import InputError, RunError
from drillyard.report.quiet import quiet_libraries
from drillyard.report.terminal import Terminal

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("train")(train.command)
app.command("eval")(evaluate.command)
app.command("check")(check.command)
app.command("play")(play.command)
app.command("serve")(serve.command)
app.command("report")(report.command)
app.command("export")(export.command)
app.command("host")(host.command)
app.command("compare")(compare.command)
app.command("doctor")(doctor.command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("drillyard"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train language models to act in multi-turn, tool-calling environments."""


def main() -> None:
    watch()
    quiet_libraries()
    try:
        app(prog_name="drillyard")
    except (InputError, RunError) as error:
        Terminal().note(f"Error: {error}", style="red")
        sys.exit(2 if isinstance(error, InputError) else 1)
