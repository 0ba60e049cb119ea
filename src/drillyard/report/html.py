"""report.html: one file that works offline, made from the run folder alone."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import Any

import tomli_w
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from drillyard.report import wording
from drillyard.report.charts import charts
from drillyard.report.diagnosis import can_diagnose
from drillyard.report.history import History
from drillyard.report.plots import write_plot
from drillyard.report.selection import Heads, Selection
from drillyard.report.terminal import clock, printable
from drillyard.runs.files import replace_file, to_json
from drillyard.runs.folder import RunFolder
from drillyard.runs.public import hider
from drillyard.runs.records import Record, read_heads
from drillyard.runs.results import difference, result

_MOST_VALUES = 100  # Rows in a table of figures by value.
_USUAL_ORDER = {"easy": 0, "medium": 1, "hard": 2}


def write_report(folder: RunFolder, *, plots: bool = True, running: bool = False) -> None:
    """A page that is written while the run is `running` says so."""
    history = History.read(folder)
    files = {stage["name"]: folder.file_of(stage) for stage in history.stages if stage.get("episodes")}
    heads = {name: dict(read_heads(file)) for name, file in files.items()}
    selection = Selection(folder.recipe())
    selection.add_held_out(files, heads)
    for stage, rows in history.steps.items():
        kind = "teacher" if rows[0]["kind"] == "warmup" else "training"
        selection.add_training(stage, kind, folder.episodes_file(stage, "train"), 1 / len(history.steps))
    script, drawn, hide = _asset("report.js"), charts(history), hider(folder.recipe())
    page = render(
        "report.jinja",
        name=folder.path.resolve().name,
        history=history,
        running=running,
        evaluated=list(heads),
        diagnosed=any(map(can_diagnose, history.steps.values())),
        charts=drawn,
        demonstration=[piece | {"text": hide(piece["text"])} for piece in folder.rendered()],
        breakdowns=_breakdowns(heads),
        task_count=len({head["task"] for found in heads.values() for head in found.values()}),
        recipe=tomli_w.dumps(history.recipe),
        # With no "<" in it, nothing in the data can end its element.
        data=Markup(to_json(selection.data(folder.images)).replace("<", "\\u003c")),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )
    replace_file(folder.report_file, page)
    for chart in drawn if plots else ():
        write_plot(chart, folder.plots)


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


def _breakdowns(heads: Mapping[str, Heads]) -> dict[str, dict[str, Any]]:
    """A table for the key in `eval.by`, and one for the difficulty, by their titles."""
    tables: dict[str, dict[str, dict[str, list[Record]]]] = defaultdict(dict)
    for stage, found in heads.items():
        for head in found.values():
            for key, value in (head.get("by", {}) | {"difficulty": head["difficulty"]}).items():
                tables[key].setdefault(str(value), {name: [] for name in heads})[stage].append(head)
    return {key: _table(values) for key, values in tables.items() if any(values)}


def _table(values: Mapping[str, Mapping[str, Sequence[Record]]]) -> dict[str, Any]:
    """For the commonest values: the number of tasks, each stage's result, and the gain from first to last."""
    tasks = {value: len({head["task"] for own in stages.values() for head in own}) for value, stages in values.items()}
    kept = sorted(values, key=lambda value: -tasks[value])[:_MOST_VALUES]
    rows = {}
    for value in sorted(kept, key=lambda value: (_USUAL_ORDER.get(value, 3), value)):
        stages = list(values[value].values())
        results = [result(own) if own else None for own in stages]
        rows[value] = {"tasks": tasks[value], "results": results, "gain": difference(stages[0], stages[-1])}
    return {"rows": rows, "left_out": len(values) - len(kept)}
