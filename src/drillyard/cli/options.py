"""Arguments that several commands share, and the rule for `--json`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, TextIO

import typer

EnvName = Annotated[
    str, typer.Argument(metavar="ENV", help="A built-in's name, file.py:Name, module:Name, a URL, a recipe or a run.")
]
EnvArgs = Annotated[list[str] | None, typer.Option("-e", metavar="KEY=VALUE", help="An argument of the environment.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep standard output for the result, whatever an environment or its child processes print."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def json_output() -> TextIO:
    """The real standard output. Whatever else the process prints, from C or at exit too, goes to standard error."""
    sys.stdout.flush()
    output = os.fdopen(os.dup(1), "w", encoding="ascii")
    os.dup2(2, 1)
    return output
