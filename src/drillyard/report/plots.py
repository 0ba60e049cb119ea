"""Plots of a run, as PNG."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any


def reward_plot(metrics: Sequence[Mapping[str, Any]]) -> bytes | None:
    """Mean reward and solve rate at each GRPO step, with a line where a phase begins. None before the first step."""
    rows = [row for row in metrics if row["kind"] == "grpo"]
    if not rows:
        return None
    from matplotlib.figure import Figure  # Slow to import. Not pyplot, which has global state.

    figure = Figure(figsize=(8, 3.2), dpi=120, layout="constrained")
    axes = figure.subplots()
    for key in ("reward", "solved"):
        values = [float("nan") if row[key] is None else row[key] for row in rows]
        axes.plot(range(1, len(rows) + 1), values, marker=".", label=key)
    for number, row in enumerate(rows):
        if number and row["step"] == 1:
            axes.axvline(number + 0.5, color="grey", linestyle=":")
    axes.set_xlabel("GRPO step")
    axes.locator_params(axis="x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    image = BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
