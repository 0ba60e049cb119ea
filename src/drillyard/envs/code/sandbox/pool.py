"""The caller's side of the sandbox: at most one server for each core, each tested before it takes a job."""

import atexit
import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from drillyard.core.errors import InputError, RunError

Mode = Literal["landlock", "seccomp", "off"]

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_START = (
    "import sys; sys.path.append(sys.argv[1]); from sandbox.server import serve; sys.path.pop(); serve(sys.argv[2])"
)
_NEEDED_TO_START = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "PYTHONHOME", "TMPDIR")

# Each attempt is harmless if it succeeds.
_SELF_TEST = """
import os, socket
def allowed(path):
    attempts = {
        "read a file": lambda: open(path).close(),
        "write a file": lambda: open(path, "a").close(),
        "change a file's mode": lambda: os.chmod(path, 0o600),
        "open a socket": lambda: socket.socket(socket.AF_INET, socket.SOCK_DGRAM).close(),
        "start a process": lambda: os.fork() or os._exit(0),
        "signal a process": lambda: os.kill(os.getpid(), 0),
        "pass its memory limit": lambda: bytes(1 << 30),
    }
    for name, attempt in attempts.items():
        try:
            attempt()
        except (OSError, MemoryError):
            continue
        return name
"""


@dataclass(frozen=True, kw_only=True)
class Run:
    """`lines` are untrusted. The kernel measured `seconds` of CPU time. `stopped` names a limit that was passed."""

    lines: list[str]
    seconds: float
    stopped: str


class Sandbox:
    """Safe to share between threads. A caller waits for a free server, and the wait counts against no limit."""

    def __init__(self, mode: Mode) -> None:
        self._mode = mode
        self._slots = threading.Semaphore(CORES)
        try:
            self._idle = [_Server(mode)]
        except RunError as error:
            advice = (
                "Use Linux (WSL 2 on Windows), or serve it from Drillyard's Dockerfile and give its URL as the "
                "environment: docker build -t drillyard . && docker run -p 127.0.0.1:8000:8000 -e SERVE=code drillyard"
            )
            if mode != "off" and os.name == "posix":
                advice += ". Or accept that models' code runs with all your rights: -e sandbox=false"
            raise InputError(f"The code environment cannot run here. {error} {advice}.") from error
        self.files = self._idle[0].files
        atexit.register(self.close)

    def run(self, job: str, seconds: float, **arguments: Any) -> Run:
        """Run the function `job` of `jobs` in a fresh process, with `seconds` of CPU time."""
        request = json.dumps([job, arguments]).encode()
        with self._slots:
            try:
                server = self._idle.pop()
            except IndexError:
                server = _Server(self._mode)
            try:
                run = server.run(request, seconds)
            except BaseException:
                server.close()
                raise
            self._idle.append(server)
            return run

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


@cache
def shared_sandbox(confined: bool) -> Sandbox:
    sandbox = Sandbox("landlock" if confined else "off")
    warn = logging.getLogger("drillyard").warning
    if not confined:
        warn("The sandbox is off: code from models and data sets runs with all your rights.")
    elif not sandbox.files:
        warn("This kernel lacks Landlock 3, so sandboxed code can open no file and import only the common modules.")
    return sandbox


class _Server:
    def __init__(self, mode: Mode) -> None:
        if os.name != "posix":
            raise RunError("The sandbox failed: it needs fork.")
        self._control, theirs = socket.socketpair()
        self._replies = self._control.makefile("rb")
        environment = {name: os.environ[name] for name in _NEEDED_TO_START if name in os.environ}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-P", "-B", "-X", "utf8", "-c", _START, str(Path(__file__).parents[1]), mode],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=environment | {"PYTHONHASHSEED": "0", "TZ": "UTC"},
                start_new_session=True,
            )
        try:
            self.files: bool = self._reply()["files"]
            if mode != "off":
                self.test()
        except BaseException:
            self.close()
            raise

    def run(self, request: bytes, seconds: float) -> Run:
        if sys.platform == "win32":
            raise NotImplementedError
        with tempfile.TemporaryFile() as asked, tempfile.TemporaryFile() as results:
            asked.write(request)
            asked.seek(0)
            socket.send_fds(self._control, [repr(seconds).encode()], [asked.fileno(), results.fileno()])
            reply = self._reply()
            results.seek(0)
            return Run(lines=results.read().decode(errors="replace").split("\n")[:-1], **reply)

    def test(self) -> None:
        with tempfile.NamedTemporaryFile(prefix="drillyard-canary-") as canary:
            job = {"code": _SELF_TEST, "function": "allowed", "calls": [json.dumps([[canary.name], {"dict": []}])]}
            lines = self.run(json.dumps(["answer", job]).encode(), 5.0).lines
        allowed = json.loads(lines[1])[1] if len(lines) == 2 else "not run"
        if allowed is not None:
            raise RunError(f"The sandbox failed its self-test: code in it could {allowed}.")

    def close(self) -> None:
        self._replies.close()
        self._control.close()
        self._process.wait()

    def _reply(self) -> dict[str, Any]:
        reply: dict[str, Any] = json.loads(self._replies.readline() or '{"error": "its server stopped"}')
        if "error" in reply:
            raise RunError(f"The sandbox failed: {reply['error']}.")
        return reply
