"""What a notebook shows: a view that updates in place, and results that display themselves. None has a script."""

from time import monotonic
from typing import Any

from drillyard.report.charts import Chart, charts
from drillyard.report.history import History
from drillyard.report.html import render
from drillyard.report.live import Status, sample_lines
from drillyard.runs.folder import RunFolder

_REDRAW_SECONDS = 1.0


class NotebookView:
    """One output of the cell, for as long as the `with` lasts."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self._output: Any = None
        self._drawn = 0.0

    def __enter__(self) -> "NotebookView":
        from IPython.display import DisplayHandle

        self._output = DisplayHandle()
        self._output.display(self._content(), raw=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._status.stage, self._status.training, self._status.evaluating = "", None, None
        self.update(now=True)
        self._output = None

    def update(self, *, now: bool) -> None:
        if self._output and (now or monotonic() - self._drawn > _REDRAW_SECONDS):
            self._output.update(self._content(), raw=True)
            self._drawn = monotonic()

    def _content(self) -> dict[str, str]:
        status = self._status
        sample = sample_lines(status.sample) if status.sample else []
        page = render("live.jinja", status=status, charts=_main_charts(status.history), sample=sample)
        return {"text/html": page, "text/plain": f"{status.history.step_count()} steps"}


class Evaluation(dict[str, Any]):
    """What `evaluate` returns: a dict, which a notebook shows as a table."""

    def _repr_html_(self) -> str:
        return render("evaluation.jinja", found=self)


def run_html(folder: RunFolder) -> str:
    return render("run.jinja", history=History.read(folder), report=str(folder.report_file))


def _main_charts(history: History) -> list[Chart]:
    drawn = charts(history)
    warming = all(rows[0]["kind"] == "warmup" for rows in history.steps.values())
    return [chart for chart in drawn if chart.name in ("reward", "loss" if warming else "solved")]
