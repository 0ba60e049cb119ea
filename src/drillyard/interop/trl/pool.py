"""Objects of a class that was written for TRL, which makes a few of them and resets each for episode after episode."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

_RESULTS = ("done", "solved", "reward")


class Pool(threading.local):
    """An object is reused only on the thread that made it, to which a connection of its own may be tied."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make
        self._idle: list[tuple[Any, dict[str, Any]]] = []

    def take(self) -> tuple[Any, Callable[[], None]]:
        """An object, and what gives it back. No result of an earlier episode is left on it."""
        if self._idle:
            inner, results = self._idle.pop()
            for name in _RESULTS:
                _attributes(inner).pop(name, None)
            _attributes(inner).update(results)
        else:
            inner = self._make()
            results = {name: value for name, value in _attributes(inner).items() if name in _RESULTS}
        return inner, partial(self._idle.append, (inner, results))


def _attributes(inner: Any) -> dict[str, Any]:
    return getattr(inner, "__dict__", {})
