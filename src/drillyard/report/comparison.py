"""A comparison of runs, in words and as a page."""

from collections.abc import Mapping, Sequence
from typing import Any

from drillyard.report.charts import overlaid
from drillyard.report.history import History
from drillyard.report.html import render
from drillyard.report.wording import decoding_text, figures_text, gain_text, judgement


def result_lines(found: Mapping[str, Any]) -> list[str]:
    """The answer first, then each run's own figures."""
    first, lines = found["runs"][0], []
    for run, gain in zip(found["runs"][1:], found["differences"], strict=True):
        said = f"{gain_text(gain)} ({gain['tasks']} shared tasks)"
        if not gain["tasks"]:
            why = "no held-out task is shared" if run["reward"] and first["reward"] else "one has no held-out figure"
            said = f"cannot be compared, as {why}"
        elif run["decoding"] != first["decoding"]:
            said += f". They were not played alike: {decoding_text(run)}, against {decoding_text(first)}"
        lines.append(f"{run['run']} against {first['run']}: {said}")
    for run in found["runs"]:
        played = decoding_text(run) and f" ({decoding_text(run)})"
        lines.append(
            f"{run['run']}: "
            + (f"{figures_text(run)}, after {run['stage']}{played}" if run["stage"] else "not evaluated")
        )
    return lines


def page(found: Mapping[str, Any], histories: Sequence[History], settings: Mapping[str, Sequence[Any]]) -> str:
    """`settings` are those that differ, as they may be shown. Only runs that share tasks with the first get bars."""
    runs, gains = found["runs"], found["differences"]
    named = {f"{number}. {run['run']}": each for number, (run, each) in enumerate(zip(runs, histories, strict=True), 1)}
    comparable = [run for run, gain in zip(runs[1:], gains, strict=True) if gain["tasks"]]
    return render(
        "comparison.jinja",
        found=found,
        answers=[(gain["run"], judgement(gain) if gain["tasks"] else "cannot be compared") for gain in gains],
        bars=[runs[0], *comparable] if comparable else [],
        lines=result_lines(found),
        charts=overlaid(named),
        settings=settings,
    )
