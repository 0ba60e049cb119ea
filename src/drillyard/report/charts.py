"""What the charts show, apart from how they are drawn: the page draws them as SVG, and `plots` as PNG.

The horizontal axis runs from 0 to 1. Each stage has a band of it, with its own step numbers.
"""

import colorsys
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from operator import methodcaller
from statistics import fmean

from drillyard.report.history import History, Row, bins
from drillyard.report.terminal import printable
from drillyard.report.wording import ON_POLICY, excluded_text, moment, rate_text, reward_text

MOST_POINTS = 120  # For a stage. Beyond that, neighbouring steps are averaged.

_COLOURS = ("#2563eb", "#d97706", "#0d9488", "#c026d3", "#dc2626", "#65a30d", "#7c3aed", "#78716c")
_WARMUP_WEIGHT = 0.35  # Beside GRPO, however many steps it has.

Read = Callable[[Row], float | None]


@dataclass(frozen=True, kw_only=True)
class Band:
    name: str
    start: float
    end: float
    steps: int

    def x(self, step: float) -> float:
        return self.start + (self.end - self.start) * step / self.steps

    def ticks(self) -> list[int]:
        """Round numbers, or in a narrow band only its last step."""
        every = max(1, int(_round_up(self.steps / (6 * (self.end - self.start)))))
        return list(range(every, self.steps + 1, every)) or [self.steps] * (self.end - self.start > 0.08)


@dataclass(frozen=True, kw_only=True)
class Line:
    """A run of (x, y) for each stage."""

    label: str
    colour: str
    runs: list[list[tuple[float, float]]]


@dataclass(frozen=True, kw_only=True)
class Mark:
    """A held-out result with its interval."""

    x: float
    mean: float
    low: float
    high: float
    text: str


@dataclass(frozen=True, kw_only=True)
class Chart:
    """`ticks` are the vertical axis's values with their labels. The first and last are its ends."""

    name: str
    title: str
    note: str
    bands: list[Band]
    lines: list[Line]
    marks: list[Mark]
    ticks: dict[float, str]

    def readings(self) -> list[tuple[float, str]]:
        """From left to right, each x that has a value, and what to say of it."""
        values: dict[float, list[str]] = {}
        for line in self.lines:
            for x, y in chain.from_iterable(line.runs):
                values.setdefault(x, []).append(f"{line.label} {y:{'.0%' if '100%' in self.ticks.values() else '.3g'}}")
        found = [(mark.x, f"held out, {mark.text}") for mark in self.marks]
        for x, said in values.items():
            band = next(band for band in self.bands if x <= band.end + 1e-9)
            step = (x - band.start) / (band.end - band.start) * band.steps
            found.append((x, f"{band.name}, step {round(step, 1):g}: {', '.join(said)}"))
        return [(round(x, 4), printable(text)) for x, text in sorted(found)]

    def depth(self, value: float) -> float:
        """From 0 at the top of the axis to 1 at its foot."""
        return min(1.0, max(0.0, (max(self.ticks) - value) / (max(self.ticks) - min(self.ticks))))


def charts(history: History) -> list[Chart]:
    """Those that have something to show, the most telling first."""
    chart = partial(_chart, history)
    names = dict.fromkeys(name for rows in history.steps.values() for row in rows for name in row.get("parts", ()))
    parts: dict[str, Read] = {name: partial(_part, name) for name in list(names)[: len(_COLOURS)]}
    envs = [table["name"] for table in history.recipe.get("envs", ())][: len(_COLOURS)]
    by_env: dict[str, Read] = {name: partial(_env_reward, name) for name in envs}
    flat = _reads({"flat": "flat_groups", "all solved": "flat_all_solved", "all failed": "flat_all_failed"})
    health = _reads({"well-formed": "well_formed", "out of tokens": "out_of_tokens", "out of turns": "out_of_turns"})
    health["excluded"] = lambda row: row["errors"] / row["episodes"] if row["kind"] in ON_POLICY else None
    loss: dict[str, Read] = {"loss": lambda row: row["loss"] if row["kind"] not in ON_POLICY else None}
    loss |= _reads({"held out": "held_out_loss"})
    gap = _reads({"gap": "logprob_gap"})
    found = [
        chart("reward", "Reward", "This, not the loss, shows learning.", _reads({"training": "reward"})),
        chart("solved", "Solved", "It should rise with the reward.", _reads({"training": "solved"}), share=True),
        chart("kl", "KL to the teacher", "In nats for each token. It should fall.", _reads({"KL": "teacher_kl"})),
        chart("envs", "Reward by environment", "In training.", by_env),
        chart("parts", "Reward parts", "What the reward is paid for.", parts),
        chart("flat", "Flat groups", "A group whose rewards are all equal teaches nothing.", flat, share=True),
        chart(
            "episodes",
            "Turns and endings",
            "Well-formed turns, and episodes that ended badly.",
            health,
            share=True,
        ),
        chart("entropy", "Entropy", "Mean surprise of a sampled token, in nats.", _reads({"entropy": "entropy"})),
        chart("loss", "Loss", "Of warm-up, in nats for each token, and of DPO.", loss),
        chart("accuracy", "Preference accuracy", "On training pairs.", _reads({"pairs": "accuracy"}), share=True),
        chart("gap", "Sampler against trainer", "Log-prob gap. Up to 0.03 is rounding.", gap, top=0.04),
    ]
    return [each for each in found if each]


def overlaid(runs: Mapping[str, History]) -> list[Chart]:
    """The training curves of several runs. Stages of the same name share a band."""
    kinds = {stage: rows[0]["kind"] for run in runs.values() for stage, rows in run.steps.items()}
    history = History()
    for stage in sorted(kinds, key=lambda stage: kinds[stage] != "warmup"):
        steps = zip_longest(*(run.steps.get(stage, ()) for run in runs.values()), fillvalue={})
        for step, rows in enumerate(steps, 1):
            history.add_step(
                {"stage": stage, "kind": kinds[stage], "step": step, "of": dict(zip(runs, rows, strict=True))}
            )
    found = [
        _chart(
            history,
            key,
            key.capitalize(),
            "In training.",
            {run: partial(_of, run, key) for run in runs},
            key == "solved",
        )
        for key in ("reward", "solved", "loss")
    ]
    return [chart for chart in found if chart]


def _of(run: str, key: str, row: Row) -> float | None:
    """GRPO's loss is left out, as it says nothing of learning."""
    return None if key == "loss" and row["kind"] == "grpo" else row["of"][run].get(key)


def _colour(number: int) -> str:
    """Past the palette, hues that are a golden angle apart."""
    if number < len(_COLOURS):
        return _COLOURS[number]
    return "#" + bytes(round(255 * part) for part in colorsys.hls_to_rgb(number * 0.382 % 1, 0.5, 0.55)).hex()


def _chart(
    history: History, name: str, title: str, note: str, reads: Mapping[str, Read], share: bool = False, top: float = 0
) -> Chart | None:
    """The axis reaches at least from 0 to `top`, so that a wobble does not look like a trend."""
    results = [row for row in history.evaluations() if row[name]] if name in ("reward", "solved") else []
    stages = {
        stage: rows
        for stage, rows in history.steps.items()
        if results or any(read(row) is not None for read in reads.values() for row in rows)
    }
    if not stages:
        return None
    bands = _bands(stages)
    lines = [
        Line(label=label, colour=_colour(number), runs=runs)
        for number, (label, read) in enumerate(reads.items())
        if (runs := [run for band in bands.values() if (run := list(_points(stages[band.name], band, read)))])
    ]
    marks = [_mark(row, name, bands) for row in results]
    values = [y for line in lines for run in line.runs for _, y in run] + [y for m in marks for y in (m.low, m.high)]
    ticks = {y: f"{y:.0%}" for y in (0, 0.25, 0.5, 0.75, 1)} if share else _ticks(min(0, *values), max(top, *values))
    return Chart(name=name, title=title, note=note, bands=list(bands.values()), lines=lines, marks=marks, ticks=ticks)


def _bands(stages: Mapping[str, Sequence[Row]]) -> dict[str, Band]:
    grpo = sum(len(rows) for rows in stages.values() if rows[0]["kind"] in ON_POLICY)
    weights = {
        stage: len(rows) if rows[0]["kind"] in ON_POLICY else _WARMUP_WEIGHT * max(grpo, 1)
        for stage, rows in stages.items()
    }
    bands, start = {}, 0.0
    for stage, weight in weights.items():
        end = start + weight / sum(weights.values())
        bands[stage], start = Band(name=stage, start=start, end=end, steps=stages[stage][-1]["step"]), end
    return bands


def _points(rows: Sequence[Row], band: Band, read: Read) -> Iterator[tuple[float, float]]:
    known = [(row["step"], value) for row in rows if (value := read(row)) is not None]
    for group in bins(known, MOST_POINTS):
        yield band.x(fmean(step for step, _ in group)), fmean(value for _, value in group)


def _mark(row: Row, key: str, bands: Mapping[str, Band]) -> Mark:
    band, found = bands.get(row["stage"]), row[key]
    low, high = (found["mean"] if found[end] is None else found[end] for end in ("low", "high"))
    text = f"{moment(row['stage'], row['step'])}: {(reward_text if key == 'reward' else rate_text)(found)}"
    text = ", ".join(filter(None, [text, excluded_text(row)]))
    return Mark(x=band.x(row["step"] or band.steps) if band else 0.0, mean=found["mean"], low=low, high=high, text=text)


def _ticks(low: float, high: float) -> dict[float, str]:
    every = _round_up((high - low) / 6 if high - low > 1e-12 else 0.25)
    first = math.floor(low / every)
    return {n * every: f"{n * every:.3g}" for n in range(first, max(math.ceil(high / every), first + 1) + 1)}


def _round_up(value: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= value)


def _reads(keys: Mapping[str, str]) -> dict[str, Read]:
    return {label: methodcaller("get", key) for label, key in keys.items()}


def _env_reward(name: str, row: Row) -> float | None:
    return row.get("by_env", {}).get(name, {}).get("reward")


def _part(name: str, row: Row) -> float | None:
    return row.get("parts", {}).get(name)
