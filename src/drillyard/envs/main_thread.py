"""Noticing, as it runs, that an environment's code needs the main thread.

Python lets no other thread set a signal handler, and delivers every alarm to it. A grader that limits its own time in
that way, and catches exceptions, would otherwise score every episode as a failure.
"""

import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_SIGNAL_CALLS = ("signal", "alarm", "setitimer")
_SIGNAL_MODULES = (signal.__name__, f"_{signal.__name__}")

# In place of the result of a call that has to be made again, on the main thread.
BROKEN_OFF = object()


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
        broken_off = False

        def watch(frame: object, event: str, called: Any) -> None:
            nonlocal broken_off
            if event == "c_call" and called.__name__ in _SIGNAL_CALLS and called.__module__ in _SIGNAL_MODULES:
                broken_off = self.needed = True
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
