"""Keeps other libraries' progress bars and warnings out of a command's output. Their errors still show.

Each library's own variable, such as TRANSFORMERS_VERBOSITY, and Python's PYTHONWARNINGS, bring them back.
"""

import logging
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from drillyard.report.terminal import Terminal

_PACKAGE = Path(__file__).parents[1]
# These libraries print through handlers of their own. They read the variables when they are first imported.
_VARIABLES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TQDM_DISABLE": "1",  # Some of transformers' bars obey no other.
}


def quiet_libraries() -> None:
    """For the command line only: a program that imports Drillyard decides these things itself."""
    for name, value in _VARIABLES.items():
        os.environ.setdefault(name, value)
    if sys.warnoptions:
        return
    terminal, as_python_does = Terminal(), warnings.showwarning

    def show(message: Warning | str, category: type[Warning], filename: str, *rest: Any, **named: Any) -> None:
        if is_ours(filename) and not _is_library(_warning_source()):
            terminal.warn_once(str(message), str(message))
        elif not (is_ours(filename) or _is_library(filename)):  # The user's own code.
            as_python_does(message, category, filename, *rest, **named)

    warnings.showwarning = show
    if logging.lastResort is not None:  # What prints a record when nobody has set logging up.
        logging.lastResort.addFilter(lambda record: record.levelno >= logging.ERROR or not _is_library(record.pathname))


def is_ours(file: str) -> bool:
    return Path(file).is_relative_to(_PACKAGE)


def _is_library(file: str) -> bool:
    return not is_ours(file) and not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _warning_source() -> str:
    """The file that called `warn`. A library's warning often gives its caller's file in place of its own."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("warnings", "_py_warnings"):
        frame = frame.f_back
    return frame.f_code.co_filename
