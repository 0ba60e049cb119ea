import os
import socket
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from drillyard.cli.main import app

ROOT = Path(__file__).parents[2]


def command(*arguments):
    return [sys.executable, "-m", "drillyard", *map(str, arguments)]


def environment(**variables):
    return os.environ | {"OMP_NUM_THREADS": "1"} | variables


def drillyard(*arguments, stdin="", **variables):
    """Run the command as a user would, from the checkout so that `tests.toys:Name` is found."""
    options = {"capture_output": True, "encoding": "utf-8", "errors": "replace", "timeout": 300}
    return subprocess.run(command(*arguments), input=stdin, cwd=ROOT, env=environment(**variables), **options)


def in_process(*arguments):
    """For a command that loads a model: a new process would spend ten seconds importing torch."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
