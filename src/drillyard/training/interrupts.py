"""Ctrl-C and SIGTERM, held back while the weights and the logs are out of step with each other."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds as Ctrl-C does."""


class Interrupts:
    """Within `with`, either signal raises `KeyboardInterrupt`. Only the main thread gets signals."""

    def __init__(self) -> None:
        self._holding = False
        self._held: type[KeyboardInterrupt] | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        """A signal waits for the end of the block. A second one does not."""
        self._holding, self._held = True, None
        try:
            yield
        finally:
            self._holding = False
        if self._held is not None:
            raise self._held

    def _handle(self, number: int, _: object) -> None:
        interrupt = Terminated if number == signal.SIGTERM else KeyboardInterrupt
        if not self._holding or self._held is not None:
            raise interrupt
        self._held = interrupt
