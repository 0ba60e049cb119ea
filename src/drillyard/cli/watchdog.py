"""Makes Ctrl-C work while an environment's C code, such as a regular expression, holds the interpreter lock.

No Python runs then, but the signal's number is still written to the wake-up descriptor. A small process reads it, asks
this one for a sign of life, and with none kills it. That process runs this file, with the standard library alone.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress

PATIENCE_SECONDS = 3.0


def watch() -> None:
    if sys.platform != "win32":
        (signals, wakeups), (ours, theirs) = socket.socketpair(), socket.socketpair()
        command = [sys.executable, "-I", "-S", __file__]
        with signals, theirs:
            subprocess.Popen(command, stdin=signals.fileno(), stdout=theirs.fileno(), start_new_session=True)
        wakeups.setblocking(False)
        signal.set_wakeup_fd(wakeups.detach(), warn_on_full_buffer=False)
        threading.Thread(target=_echo, args=(ours,), name="drillyard-watchdog", daemon=True).start()


def _echo(link: socket.socket) -> None:
    with suppress(OSError):
        while link.recv(1):
            link.send(b"!")


if __name__ == "__main__" and sys.platform != "win32":
    parent, link = os.getppid(), socket.socket(fileno=1)
    link.settimeout(PATIENCE_SECONDS)
    while number := os.read(0, 1):
        try:
            if number[0] in (signal.SIGINT, signal.SIGTERM):
                link.send(b"?")
                link.recv(1)
        except TimeoutError:
            if os.getppid() == parent:
                print("Stopped by force: a call was stuck in C code. The last checkpoint is whole.", file=sys.stderr)
                os.kill(parent, signal.SIGKILL)
            break
        except OSError:
            break
