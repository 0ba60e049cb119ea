"""The one object that hears what a run does, and passes it on."""

from collections.abc import Callable, Sequence
from typing import Any

from drillyard.episode import Episode
from drillyard.report.diagnosis import step_warnings
from drillyard.report.html import write_report
from drillyard.report.terminal import Terminal
from drillyard.report.wording import result_text, stage_line, step_line
from drillyard.runs.folder import RunFolder
from drillyard.runs.records import Record

Callback = Callable[[dict[str, Any]], object]


class Observer:
    def __init__(self, folder: RunFolder, trackers: str | Sequence[str], callbacks: Sequence[Callback]) -> None:
        self.terminal = Terminal()
        self._folder = folder

    def __enter__(self) -> "Observer":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            write_report(self._folder)

    def began(self, names: Sequence[str], finished: Sequence[dict[str, Any]]) -> None: ...

    def training(self, stage: str, steps: int, done: int) -> None: ...

    def stepped(self, metrics: dict[str, Any], records: Sequence[Record]) -> None:
        for topic, warning in step_warnings(metrics).items():
            self.terminal.warn_once((metrics["stage"], topic), warning)
        self.terminal.note(step_line(metrics))

    def evaluating(self, stage: str, step: int | None, episodes: int, at_once: int) -> None: ...

    def played(self, episode: Episode) -> None: ...

    def looked_in(self, row: dict[str, Any]) -> None:
        self.terminal.note(f"{row['stage']}, step {row['step']}: {result_text(row)}")

    def finished(self, stage: dict[str, Any]) -> None:
        self.terminal.note(stage_line(stage))
        write_report(self._folder)
