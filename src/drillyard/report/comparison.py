"""A comparison of runs, in words and as a page."""

from collections.abc import Mapping, Sequence
from typing import Any

from drillyard.report.charts import overlaid
from drillyard.report.history import History
from drillyard.report.html import render
from drillyard.report.wording import gain_text, reward_text, solved_text


def result_lines(found: Mapping[str, Any]) -> list[str]:
    lines = [
        f"{run['run']}: reward {reward_text(run['reward'])}, solved {solved_text(run['solved'])}, after {run['stage']}"
        if run["stage"]
        else f"{run['run']}: not evaluated"
        for run in found["runs"]
    ]
    for gain in found["differences"]:
        said = f"{gain_text(gain)} ({gain['tasks']} shared tasks)" if gain["tasks"] else "no held-out task is shared"
        lines.append(f"{gain['run']} against {found['runs'][0]['run']}: {said}")
    return lines


def page(found: Mapping[str, Any], histories: Sequence[History]) -> str:
    named = {
        f"{number}. {run['run']}": each
        for number, (run, each) in enumerate(zip(found["runs"], histories, strict=True), 1)
    }
    return render("comparison.jinja", found=found, lines=result_lines(found), charts=overlaid(named))
