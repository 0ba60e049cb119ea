"""The one object that hears what a run does, and tells the terminal, a notebook, trackers, callbacks and the report."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from time import monotonic
from typing import Any

from drillyard.core.episode import Episode
from drillyard.core.errors import InputError, RunError, describe
from drillyard.report.diagnosis import step_warnings
from drillyard.report.history import History, Row
from drillyard.report.html import write_report
from drillyard.report.live import Status, panel, sample_lines
from drillyard.report.notebook import NotebookView
from drillyard.report.terminal import Pace, Terminal
from drillyard.report.trackers import Trackers
from drillyard.report.wording import ON_POLICY, moment, result_text, stage_line, step_line
from drillyard.runs.files import to_json
from drillyard.runs.folder import RunFolder
from drillyard.runs.records import Record

Callback = Callable[[dict[str, Any]], object]

# Between sample episodes: long enough to read one in a view that is redrawn, and not to flood a log.
_REDRAWN_SECONDS, _LOGGED_SECONDS = 10.0, 180.0
# Between writings of the report in mid-stage, which never take more than this share of the run's time.
_REPORT_SECONDS, _REPORT_SHARE = 20.0, 0.02


class Observer:
    """Making one checks its arguments and touches nothing. Use it in a `with`, and call `began` first."""

    def __init__(self, folder: RunFolder, trackers: str | Sequence[str], callbacks: Sequence[Callback]) -> None:
        if not isinstance(callbacks, list | tuple) or not all(map(callable, callbacks)):
            raise InputError("callbacks must be a list of functions, each of which takes one dict.")
        self.terminal = Terminal()
        self._folder = folder
        self._callbacks = callbacks
        self._trackers = Trackers(trackers, folder, self.terminal)
        self._status = Status()
        self._notebook = NotebookView(self._status) if self.terminal.console.is_jupyter else None
        self._next_sample = 0.0
        self._next_report = 0.0
        self._reported = False
        self._open = ExitStack()

    def __enter__(self) -> "Observer":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._open.close()
        if not self._reported and self._status.names:
            self._write_report(plots=error is None or isinstance(error, RunError), running=False)

    def began(self, names: Sequence[str], finished: Sequence[Row]) -> None:
        """The folder's logs are as the run will go on from them. `names` are all its stages."""
        self._status.names = names
        self._status.history = history = History.read(self._folder)
        history.stages = list(finished)
        if len(finished) < len(names):
            self._open.enter_context(self._trackers.started(history.recipe))
            self._open.enter_context(self._notebook or self.terminal.live(lambda: panel(self._status, self.terminal)))

    def training(self, stage: str, steps: int, done: int) -> None:
        status = self._status
        status.stage, status.training = stage, Pace(stage, steps, done=done)
        status.faults, status.sample, self._next_sample = status.history.faults(stage), None, 0.0
        self._show()

    def stepped(self, metrics: Row, records: Sequence[Record]) -> None:
        status, stage, logged = self._status, metrics["stage"], _as_logged(metrics)
        status.history.add_step(logged)
        status.faults = status.history.faults(stage)
        self._advance(status.training, step_line(metrics))
        for topic, text in (step_warnings(metrics) | dict(status.faults)).items():
            self.terminal.warn_once((stage, topic), text)
        if metrics["kind"] in ON_POLICY and records and monotonic() >= self._next_sample:
            self._sample(_as_logged(records[metrics["step"] % len(records)]))
        self._trackers.log("warmup" if metrics["kind"] == "warmup" else "train", logged, status.history.step_count())
        if monotonic() >= self._next_report:
            self._write_report(plots=False, running=True)
        self._announce("step", metrics | {"diagnoses": list(status.faults.values())})

    def evaluating(self, stage: str, step: int | None, episodes: int, at_once: int, mode: str = "") -> None:
        status, label = self._status, f"evaluating {moment(stage, step)}" + (f" ({mode})" if mode else "")
        status.stage, status.evaluating = stage, Pace(label, episodes, at_once=at_once)
        self._show()

    def played(self, _: Episode) -> None:
        """Called on the episodes' thread."""
        self._advance(self._status.evaluating)
        self._show(now=False)

    def evaluated_interim(self, row: Row) -> None:
        self._status.history.interim.append(row)
        self._evaluated(row, f"{moment(row['stage'], row['step'])}: {result_text(row)}")
        self._announce("evaluation", row)

    def finished(self, stage: Row) -> None:
        status = self._status
        status.history.stages.append(stage)
        status.training = None
        self._evaluated(stage, stage_line(stage))
        self._reported = stage["name"] == status.names[-1]
        self._write_report(plots=self._reported, running=not self._reported)
        self._next_report = 0.0  # The next stage's first step shows at once.
        self._announce("stage", stage)

    def _advance(self, pace: Pace | None, line: str = "") -> None:
        if pace:
            pace.advance()
            if not self._notebook:
                self.terminal.line(pace, line)

    def _sample(self, record: Record) -> None:
        redrawn = self._notebook or self.terminal.console.is_interactive
        self._status.sample = record
        self._next_sample = monotonic() + (_REDRAWN_SECONDS if redrawn else _LOGGED_SECONDS)
        if not redrawn:
            self.terminal.note("\n".join(sample_lines(record)))

    def _evaluated(self, row: Row, line: str) -> None:
        self._status.evaluating = None
        if not self._notebook:
            self.terminal.note(line)
        if row["reward"]:
            self._trackers.log("eval", row, self._status.history.step_count())

    def _announce(self, event: str, row: Row) -> None:
        self._show(now=event != "step")
        for callback in self._callbacks:
            try:
                callback({"event": event} | _as_logged(row))
            except Exception as error:  # As a RunError, so that the run saves a checkpoint as it stops.
                name = getattr(callback, "__name__", type(callback).__name__)
                raise RunError(f"The callback {name} raised {describe(error)}") from error

    def _show(self, *, now: bool = True) -> None:
        if self._notebook:
            self._notebook.update(now=now)

    def _write_report(self, *, plots: bool, running: bool) -> None:
        started = monotonic()
        try:
            write_report(self._folder, plots=plots, running=running)
        except Exception as error:  # Hours of training are worth more than a page that can be written again.
            self.terminal.note(f"Warning: the report was not written. {describe(error)}", style="yellow")
        self._next_report = monotonic() + max(_REPORT_SECONDS, (monotonic() - started) / _REPORT_SHARE)


def _as_logged(row: Row) -> Row:
    """A copy as it would be read back from the folder: plain values, and None for a number that is not finite."""
    return json.loads(to_json(row))
