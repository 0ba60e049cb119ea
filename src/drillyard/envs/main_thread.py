"""Noticing, as it runs, that an environment's code needs the main thread.

Python lets no other thread set a signal handler, and delivers every alarm to it. A grader that limits its own time in
that way, and catches exceptions, would otherwise score every episode as a failure.
"""

import signal
import sys
import threading
import types
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from drillyard.core.errors import RunError

_SIGNAL_CALLS = ("signal", "alarm", "setitimer")
_SIGNAL_MODULES = (signal.__name__, f"_{signal.__name__}")

# In place of the result of a call that has to be made again, on the main thread.
BROKEN_OFF = object()


class AlarmError(RunError):
    """The environment's failure, and never something to show the model."""


class _BreakOff(BaseException):
    """Not an `Exception`, so that it passes through most handlers."""


@dataclass(kw_only=True)
class MainThread:
    """Shared by all episodes of an environment. Once `needed`, new episodes run all their sync code there.

    Only a user's code is `watched`, since that slows each of its function calls.
    """

    needed: bool = False
    watched: bool = False

    def attempt(self, call: Callable[[], Any]) -> Any:
        """Make `call` on this thread, and break it off just before it sets a handler or an alarm."""
        if not self.watched:
            return call()
        if (result := _watching(call, _sets_a_signal)) is BROKEN_OFF:
            self.needed = True
        return result


def without_alarms(call: Callable[[], Any]) -> Any:
    """For code that cannot move to the main thread: async code, and an agent. An alarm there is an error."""
    if threading.current_thread() is threading.main_thread():
        return call()
    if (result := _watching(call, _sets_an_alarm)) is BROKEN_OFF:
        raise AlarmError(
            "it sets an alarm, which Python allows only on the main thread. Call that code from a method that is not "
            "async, or turn its time limit off"
        )
    return result


async def awaited_without_alarms(awaitable: Awaitable[Any]) -> Any:
    return await _each_step_without_alarms(awaitable)


@types.coroutine
def _each_step_without_alarms(awaitable: Awaitable[Any]) -> Generator[Any, Any, Any]:
    """Only its own steps are watched, and not what else runs on the loop between them."""
    steps = awaitable.__await__()
    resume: Callable[[], Any] = partial(steps.send, None)
    while True:
        try:
            waiting_for = without_alarms(resume)
        except StopIteration as end:
            return end.value
        try:
            resume = partial(steps.send, (yield waiting_for))
        except BaseException as error:  # Such as a cancellation, which is the awaitable's to handle.
            resume = partial(steps.throw, error)


def _sets_a_signal(frame: types.FrameType, called: Any) -> bool:
    return called.__name__ in _SIGNAL_CALLS and called.__module__ in _SIGNAL_MODULES


def _sets_an_alarm(frame: types.FrameType, called: Any) -> bool:
    """Libraries try to handle Ctrl-C, and do without where they cannot. That changes no result."""
    if not _sets_a_signal(frame, called):
        return False
    return called.__name__ != "signal" or frame.f_locals.get("signalnum") == getattr(signal, "SIGALRM", None)


def _watching(call: Callable[[], Any], stops: Callable[[types.FrameType, Any], bool]) -> Any:
    broken_off = False

    def watch(frame: types.FrameType, event: str, called: Any) -> None:
        nonlocal broken_off
        if event == "c_call" and stops(frame, called):
            broken_off = True
            raise _BreakOff

    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        with suppress(_BreakOff):
            result = call()
    except Exception:
        if not broken_off:
            raise
    finally:
        sys.setprofile(before)
    return BROKEN_OFF if broken_off else result
