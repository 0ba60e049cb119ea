"""Notes and progress, on standard error. Text from users, models and environments is shown as text."""

import re
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from time import monotonic

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_QUIET_SECONDS = 20.0
_USUAL_CONCURRENCY = 64


def printable(text: str, encoding: str = "utf-8") -> str:
    """Spell out what a terminal would obey, and what its encoding lacks."""
    shown = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
    return shown.encode(encoding, "backslashreplace").decode(encoding)


class Pace:
    """How far some work is, and how long the rest will take. `at_once` of its items are under way together."""

    def __init__(self, label: str, total: int, *, done: int = 0, at_once: int = 1) -> None:
        self.label, self.total = label, total
        self._first = self.done = done
        self._at_once = at_once
        self._started = self._moved = self.spoke = monotonic()

    def advance(self) -> None:
        self._moved = monotonic()
        self.done += 1

    def text(self) -> str:
        """Items that start together end in a burst, so they say nothing of the rate until a whole wave has ended."""
        now, ended = monotonic(), self.done - self._first
        if ended < self._at_once and self.done < self.total:
            return f"{self.done}/{self.total}  {clock(now - self._started)} so far"
        each = (self._moved - self._started) / max(ended, 1)
        left = each * (self.total - self.done) - min(now - self._moved, each)
        return f"{self.done}/{self.total}  {clock(max(left, 0))} left"


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Terminal:
    def __init__(self, *, stderr: bool = True) -> None:
        self.console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
        self._warned: set[Hashable] = set()

    def note(self, text: str, style: str = "") -> None:
        self.console.print(self.text(text, style), soft_wrap=True)

    def warn_once(self, topic: Hashable, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self.note(f"Warning: {text}", style="yellow")

    @contextmanager
    def progress(self, label: str, total: int) -> Iterator[Callable[[object], None]]:
        """Yield a function to call with each episode as it ends."""
        pace = Pace(label, total, at_once=_USUAL_CONCURRENCY)

        def advance(_: object) -> None:
            pace.advance()
            self.line(pace)

        with self.live(lambda: self.bar(pace)):
            yield advance

    def live(self, render: Callable[[], RenderableType]) -> AbstractContextManager[object]:
        """Keep redrawing `render()` below the notes, if this is a terminal that can."""
        if not self.console.is_interactive:
            return nullcontext()
        shared = sys.stdout.isatty()  # Then what is printed must go above the view. Otherwise it is left alone.
        return Live(get_renderable=render, console=self.console, transient=True, redirect_stdout=shared)

    def line(self, pace: Pace, status: str = "") -> None:
        """Progress where nothing can be redrawn: a line for each status, and otherwise one now and then."""
        if not self.console.is_interactive and (status or monotonic() - pace.spoke > _QUIET_SECONDS):
            pace.spoke = monotonic()
            self.note(f"{pace.label} {pace.text()}  {status}".rstrip())

    def bar(self, pace: Pace) -> RenderableType:
        row = Table.grid(padding=(0, 1))
        row.add_row(self.text(pace.label, "bold"), ProgressBar(pace.total, pace.done, width=20), pace.text())
        return row

    def text(self, text: str, style: str = "") -> Text:
        return Text(printable(text, self.console.encoding), style=style)
