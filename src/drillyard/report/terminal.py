"""Notes and progress, on standard error. Text from users, models and environments is shown as text."""

import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_QUIET_SECONDS = 20.0


def printable(text: str, encoding: str = "utf-8") -> str:
    """Spell out what a terminal would obey, and what its encoding lacks."""
    shown = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
    return shown.encode(encoding, "backslashreplace").decode(encoding)


class Terminal:
    def __init__(self, *, stderr: bool = True) -> None:
        self.console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
        self._warned: set[Hashable] = set()

    def note(self, text: str, style: str = "") -> None:
        self.console.print(Text(printable(text, self.console.encoding), style=style), soft_wrap=True)

    def warn_once(self, topic: Hashable, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self.note(f"Warning: {text}", style="yellow")

    @contextmanager
    def progress(self, label: str, total: int, done: int = 0) -> Iterator[Callable[[str], None]]:
        """Yield a function to call, with a status, as each item ends. Where there is no terminal, lines are printed."""
        label, first, started = printable(label, self.console.encoding), done, monotonic()
        spoke = started
        columns = [TextColumn(label.replace("{", "{{").replace("}", "}}"), markup=False), BarColumn(20)]
        columns += [MofNCompleteColumn(), TextColumn("{task.description}", markup=False)]
        with Progress(*columns, console=self.console, transient=True, disable=not self.console.is_terminal) as bar:
            task = bar.add_task("", total=total, completed=done)

            def advance(status: str) -> None:
                nonlocal done, spoke
                done += 1
                left = timedelta(seconds=round((monotonic() - started) / (done - first) * (total - done)))
                bar.update(task, completed=done, description=f"{left} left  {status}")
                if not self.console.is_terminal and (status or monotonic() - spoke > _QUIET_SECONDS):
                    spoke = monotonic()
                    self.note(f"{label} {done}/{total}  {left} left  {status}".rstrip())

            yield advance
