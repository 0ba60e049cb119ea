"""The charts as PNG files."""

import warnings
from pathlib import Path

from drillyard.report.charts import Chart
from drillyard.report.terminal import printable
from drillyard.runs.files import new_file

_INK, _FAINT = "#111827", "#e5e7eb"


def write_plot(chart: Chart, folder: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import. Not pyplot, which has global state.

    figure = Figure(figsize=(7, 3.5), dpi=130)
    axes = figure.add_axes((0.09, 0.14, 0.88, 0.66), xlabel="step", xlim=(-0.02, 1.02))
    figure.text(0.09, 0.93, chart.title, weight="bold", size=12)
    for band in chart.bands:
        axes.axvline(band.start, color="grey", linestyle=":", linewidth=0.8)
        axes.text(band.start + 0.01, 1.02, band.name, color="grey", size=8, transform=axes.get_xaxis_transform())
    legend = {}
    for number, line in enumerate(chart.lines):
        dashes = (0, (2, 2 * number)) if number else "-"  # So that curves which coincide all show.
        for run in line.runs:
            (legend[line.label],) = axes.plot(*zip(*run, strict=True), color=line.colour, linestyle=dashes, marker=".")
    for mark in chart.marks:
        axes.plot([mark.x] * 2, [mark.low, mark.high], color=_INK, linewidth=1)
        (legend["held out, 95%"],) = axes.plot(mark.x, mark.mean, "o", color=_INK, markersize=5, clip_on=False)
    steps = {band.x(step): str(step) for band in chart.bands for step in band.ticks()}
    axes.set_xticks(list(steps), list(steps.values()))
    axes.set_yticks(list(chart.ticks), list(chart.ticks.values()))
    axes.grid(axis="y", color=_FAINT)
    axes.spines[["top", "right", "left"]].set_visible(False)
    labels = [printable(label)[:24].replace("$", r"\$") for label in legend]  # A dollar would start a formula.
    figure.legend(legend.values(), labels, loc="upper right", ncols=4, frameon=False, fontsize=7)
    with new_file(folder / f"{chart.name}.png") as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A part's name may be in a script that the font lacks.
        figure.savefig(partial, format="png")
