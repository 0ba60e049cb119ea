"""A warm interpreter that forks one confined child for each job.

A job and its results travel in two files that the server passes on without reading. So nothing of one job is in the
memory that the next child inherits.
"""

import gc
import importlib
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from . import jobs
from .confine import Confinement, limit

MAX_FILES = 16

# Loaded ahead for speed, because some need shared libraries that a child cannot read, and because without Landlock a
# child can import nothing else.
_PRELOADED = (
    "__future__ _strptime array base64 bisect calendar cmath collections.abc copy csv dataclasses datetime decimal "
    "difflib enum fractions functools graphlib hashlib heapq itertools math numbers operator pprint queue random re "
    "statistics string struct textwrap traceback typing unicodedata urllib.parse zlib "
    "encodings.ascii encodings.latin_1 encodings.utf_16 encodings.unicode_escape"
)


def serve(mode: str) -> None:
    """`mode` is "landlock" (where the kernel has it), "seccomp" or "off". Ends when the caller closes the socket."""
    control = socket.socket(fileno=os.dup(0))
    folder = Path(tempfile.mkdtemp(prefix="drillyard-sandbox-"))
    try:
        confinement = None if mode == "off" else Confinement(folder, landlock=mode == "landlock")
        _prepare(folder)
        _send(control, {"files": confinement is None or confinement.ruleset is not None})
        while True:
            seconds, files, _, _ = socket.recv_fds(control, 64, 2)
            if not seconds:
                break
            _send(control, _supervise(control, confinement, folder, float(seconds), files))
    except OSError as error:
        with suppress(OSError):
            _send(control, {"error": str(error)})
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _prepare(folder: Path) -> None:
    for name in _PRELOADED.split():
        with suppress(ImportError):
            importlib.import_module(name)
    os.chdir(folder)
    os.environ.clear()
    tempfile.tempdir = str(folder)
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nothing, stream)
    os.close(nothing)
    gc.freeze()


def _supervise(
    control: socket.socket, confinement: Confinement | None, folder: Path, seconds: float, files: list[int]
) -> dict[str, Any]:
    complaints, complain = os.pipe()
    child = os.fork()
    if child == 0:
        control.close()
        os.close(complaints)
        _child(confinement, seconds, files, complain)
    for handle in (complain, *files):
        os.close(handle)
    complaint = os.read(complaints, 500).decode(errors="replace")
    os.close(complaints)
    # Only unconfined code can wait, so this deadline is a backstop, set far beyond any delay from load.
    deadline = time.monotonic() + 30 + 20 * seconds

    def watch(*_: object) -> None:
        if time.monotonic() > deadline or _crowded(folder):
            _kill(child)

    signal.signal(signal.SIGALRM, watch)
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    _, status, usage = os.wait4(child, 0)
    signal.setitimer(signal.ITIMER_REAL, 0)
    if confinement is None:
        _kill(child)
    used, code = usage.ru_utime + usage.ru_stime, os.waitstatus_to_exitcode(status)
    if _crowded(folder) or code == -signal.SIGXFSZ:
        stopped = "wrote too much"
    elif used >= seconds or code == -signal.SIGPROF or time.monotonic() > deadline:
        stopped = "ran out of time"
    else:
        stopped = ""
    for entry in folder.iterdir():
        shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
    return {"error": complaint} if complaint else {"seconds": used, "stopped": stopped}


def _child(confinement: Confinement | None, seconds: float, files: list[int], complain: int) -> NoReturn:
    """The pipe for complaints is closed before the job is read, so a job cannot pass itself off as our failure."""
    try:
        try:
            os.setpgid(0, 0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            request, results = os.fdopen(files[0], "rb"), os.fdopen(files[1], "wb")
            limit(seconds)
            if confinement is not None:
                confinement.enter()
        except (OSError, ValueError) as error:
            os.write(complain, str(error).encode())
            raise
        os.close(complain)
        with request:
            name, arguments = json.loads(request.read())
        sys.argv = ["solution"]
        for line in getattr(jobs, name)(**arguments):
            results.write(line.encode() + b"\n")
            results.flush()
    finally:
        os._exit(0)


def _crowded(folder: Path) -> bool:
    return sum(1 for _ in folder.iterdir()) > MAX_FILES


def _kill(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def _send(control: socket.socket, message: dict[str, Any]) -> None:
    control.sendall(json.dumps(message).encode() + b"\n")
