"""Telling the user what a long wait is for, so that it is not taken for a hang."""

import asyncio
import logging
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

QUIET_SECONDS = 30.0

_last_said: dict[str, float] = {}


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Say "Waiting for `what`" if the block lasts over `QUIET_SECONDS`. It works in a coroutine and outside one."""
    timer: asyncio.TimerHandle | threading.Timer
    try:
        timer = asyncio.get_running_loop().call_later(QUIET_SECONDS, _say, what)
    except RuntimeError:  # No event loop runs on this thread.
        timer = threading.Timer(QUIET_SECONDS, _say, [what])
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _say(what: str) -> None:
    """Once for all the episodes that wait for the same thing."""
    if monotonic() - _last_said.get(what, -math.inf) > QUIET_SECONDS:
        _last_said[what] = monotonic()
        logging.getLogger("drillyard").warning("Waiting for %s.", what)
