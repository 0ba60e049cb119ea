"""report.html: one file that works offline, made from the run folder alone."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from drillyard.core.textfile import read_text
from drillyard.report import wording
from drillyard.report.charts import charts
from drillyard.report.diagnosis import can_diagnose
from drillyard.report.history import History
from drillyard.report.plots import write_plot
from drillyard.report.selection import Heads, Selection
from drillyard.report.terminal import clock, printable
from drillyard.runs.files import replace_file, to_json
from drillyard.runs.folder import RunFolder
from drillyard.runs.records import Record, read_heads
from drillyard.runs.results import difference, result

PLOTS = "report_plots"

_MOST_DIFFICULTIES = 20


def write_report(folder: RunFolder, *, plots: bool = True) -> None:
    history = History.read(folder)
    heads = held_out_heads(folder, history)
    selection = Selection()
    selection.add_held_out({stage: folder.episodes_file(stage, "eval") for stage in heads}, heads)
    for stage, rows in history.steps.items():
        kind = "teacher" if rows[0]["kind"] == "warmup" else "training"
        selection.add_training(stage, kind, folder.episodes_file(stage, "train"), 1 / len(history.steps))
    script, drawn = _asset("report.js"), charts(history)
    page = render(
        "report.jinja",
        name=folder.path.resolve().name,
        history=history,
        overall=overall_gain(heads),
        diagnosed=any(map(can_diagnose, history.steps.values())),
        charts=drawn,
        difficulties=_by_difficulty(heads),
        task_count=len({head["task"] for found in heads.values() for head in found.values()}),
        recipe=read_text(folder.recipe_file),
        # With no "<" in it, nothing in the data can end its element.
        data=Markup(to_json(selection.data(folder.images)).replace("<", "\\u003c")),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )
    replace_file(folder.report_file, page)
    for chart in drawn if plots else ():
        write_plot(chart, folder.path / PLOTS)


def held_out_heads(folder: RunFolder, history: History) -> dict[str, Heads]:
    names = [stage["name"] for stage in history.stages if stage["reward"]]
    return {name: dict(read_heads(folder.episodes_file(name, "eval"))) for name in names}


def overall_gain(heads: Mapping[str, Heads]) -> dict[str, Any] | None:
    """The last evaluated stage minus the first, paired by task."""
    stages = [list(found.values()) for found in heads.values()]
    return difference(stages[0], stages[-1]) if len(stages) > 1 else None


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("drillyard.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value,
    )
    templates.globals |= {"wording": wording, "clock": clock, "asset": _asset}
    templates.filters["percent"] = lambda share: f"{100 * share:.2f}%"
    return templates


def _asset(name: str) -> Markup:
    return Markup((files("drillyard.report") / "templates" / name).read_text(encoding="utf-8"))


def _by_difficulty(heads: Mapping[str, Heads]) -> dict[str, dict[str, Any]]:
    """For the commonest difficulties: the number of tasks, each stage's result, and the gain from first to last."""
    levels: dict[str, dict[str, list[Record]]] = defaultdict(lambda: {stage: [] for stage in heads})
    for stage, found in heads.items():
        for head in found.values():
            if head["reward"] is not None:
                levels[head["difficulty"]][stage].append(head)
    if not any(levels):
        return {}
    rows = {level: _difficulty_row(list(stages.values())) for level, stages in levels.items()}
    kept = sorted(rows, key=lambda level: -rows[level]["tasks"])[:_MOST_DIFFICULTIES]
    usual = {"easy": 0, "medium": 1, "hard": 2}
    return {level: rows[level] for level in sorted(kept, key=lambda level: (usual.get(level, 3), str(level)))}


def _difficulty_row(stages: Sequence[Sequence[Record]]) -> dict[str, Any]:
    return {
        "tasks": len({head["task"] for heads in stages for head in heads}),
        "results": [result(heads) if heads else None for heads in stages],
        "gain": difference(stages[0], stages[-1]),
    }
