"""A run as it goes, in a terminal: a panel that is redrawn, or plain lines where nothing can be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from rich.console import Group, RenderableType
from rich.table import Table

from drillyard.report.history import History, Row, bins
from drillyard.report.terminal import Pace, Terminal
from drillyard.report.wording import ending, figures_text, messages, moment
from drillyard.runs.records import Record

_TREND_WIDTH = 24
_SAMPLE_LINES, _SAMPLE_WIDTH = 7, 200
_SHARES = {"solved": "solved", "flat_groups": "flat groups", "well_formed": "well-formed"}


@dataclass(kw_only=True)
class Status:
    """What is going on now. The run's thread changes it while another may be drawing it."""

    history: History = field(default_factory=History)
    names: Sequence[str] = ()
    stage: str = ""
    training: Pace | None = None
    evaluating: Pace | None = None
    faults: Mapping[str, str] = field(default_factory=dict)
    sample: Record | None = None

    def paces(self) -> list[Pace]:
        return [pace for pace in (self.training, self.evaluating) if pace]

    def place(self) -> str:
        return f"Stage {self.names.index(self.stage) + 1} of {len(self.names)}" if self.stage else ""


def panel(status: Status, terminal: Terminal) -> RenderableType:
    if not status.stage:
        return Group()
    steps, text = list(status.history.steps.get(status.stage, ())), terminal.text
    bars = "_.-=*#" if terminal.console.options.ascii_only else "▁▂▃▄▅▆▇█"
    table = Table.grid(padding=(0, 2))
    for name, value, trend in _trends(steps, bars):
        table.add_row(text(name, "dim"), text(value, "bold"), text(trend, "cyan"))
    parts: list[RenderableType] = [text(f"\n{status.place()}", "dim"), *map(terminal.bar, status.paces()), table]
    lines = [text(_held_out(row)) for row in status.history.evaluations()[-1:]]
    lines += [text(f"! {fault.partition('. ')[0]}", "yellow") for fault in status.faults.values()]
    lines += [text(line, "dim") for line in (sample_lines(status.sample) if status.sample else ())]
    for line in lines:
        line.no_wrap, line.overflow = True, "crop"
    return Group(*parts, *lines)


def sample_lines(record: Record) -> list[str]:
    """An episode in a few short lines. A long one loses its middle."""
    lines = [f"  {speaker}: {' '.join(said.split())}" for speaker, said in messages(record) if speaker != "system"]
    if len(lines) > _SAMPLE_LINES:
        lines[2 : 3 - _SAMPLE_LINES] = ["  ..."]
    score = record["error"] if record["reward"] is None else f"reward {record['reward']:.3f}"
    lines.insert(0, f"Sample from step {record['step']}, task {record['task']}: {ending(record)}, {score}")
    return [line if len(line) <= _SAMPLE_WIDTH else f"{line[:_SAMPLE_WIDTH]}..." for line in lines]


def _trends(steps: Sequence[Row], bars: str) -> list[tuple[str, str, str]]:
    """(name, latest value, the whole stage as a row of bars) for each figure that the stage has."""
    if not steps:
        return []
    first = "loss" if steps[-1]["kind"] != "grpo" else "reward"
    rows = []
    for key, name in ({first: first} | _SHARES).items():
        if values := [row[key] for row in steps if row.get(key) is not None]:
            low, high = (0.0, 1.0) if key in _SHARES else (min(values), max(values))
            levels = [(fmean(near) - low) / ((high - low) or 1) for near in bins(values, _TREND_WIDTH)]
            trend = "".join(bars[round(min(level, 1) * (len(bars) - 1))] for level in levels)
            rows.append((name, format(values[-1], ".0%" if key in _SHARES else ".3f"), trend))
    return [*rows, ("errors", str(sum(row["errors"] for row in steps)), "")]


def _held_out(row: Row) -> str:
    when = moment(row["stage"], row["step"])
    return f"Held out ({when}): {figures_text(row)}"
