"""A model's queries run in other processes, where SQLite's memory has a limit and a costly function can be stopped."""

import atexit
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import LifoQueue

from drillyard.core.errors import RunError
from drillyard.envs.sql import database
from drillyard.envs.sql.database import WALL_FACTOR, QueryError, Result, TooSlow
from drillyard.envs.worker import off_the_clock

Process = subprocess.Popen[bytes]

# None stands for a process that is yet to be started.
_idle: LifoQueue[Process | None] = LifoQueue()
for _ in range(min(8, max(2, os.cpu_count() or 1))):
    _idle.put(None)


def run_isolated(source: Path | str, seconds: float, sql: str, keep: int) -> Result:
    """As `Database(source, seconds).run(sql, keep)`."""
    with off_the_clock():
        process = _idle.get()
    try:
        if process is None or process.poll() is not None:
            command = [sys.executable, "-I", "-S", database.__file__]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        answer = _ask(process, (source, seconds, sql, keep), seconds)
    finally:
        _idle.put(process)
    if isinstance(answer, dict):
        return Result(**answer)
    raise (TooSlow if answer[0] == "TooSlow" else QueryError)(answer[1])


def _ask(process: Process, request: object, seconds: float) -> dict | tuple[str, str]:
    assert process.stdin and process.stdout
    timer = threading.Timer(WALL_FACTOR * seconds + 5, process.kill)
    timer.daemon = True
    timer.start()
    try:
        pickle.dump(request, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)
    except (OSError, EOFError, pickle.UnpicklingError):
        _stop(process)
        if process.returncode > 0 and timer.is_alive():
            raise RunError(f"the process that runs queries ended with status {process.returncode}") from None
        return "TooSlow", f"the query took over {seconds:g} s"
    finally:
        timer.cancel()


def _stop(process: Process) -> None:
    with suppress(OSError), process:
        process.kill()
    process.wait()


@atexit.register
def _stop_all() -> None:
    for process in filter(None, _idle.queue):
        _stop(process)
