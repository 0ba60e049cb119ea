"""95% intervals of a mean over tasks. Each value belongs to one task: its episodes are averaged first.

A sample often misses a rare outcome, such as the one failure in fifty, and its variance then says nothing of it. So
each bound is computed as if one more task had been seen at that end of the range. For values of 0 and 1 this is
exactly Clopper and Pearson's interval.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from math import fsum
from statistics import NormalDist, fmean
from typing import TypedDict

_TAIL = 0.025


class Interval(TypedDict):
    """The bounds are None when one task is all there is."""

    mean: float
    low: float | None
    high: float | None


def range_of(values: Iterable[float]) -> tuple[float, float]:
    """No environment declares its rewards' range. It is taken to be 0 to 1, widened to hold every value."""
    ends = [0.0, 1.0, *values]
    return min(ends), max(ends)


def mean_interval(
    values: Sequence[float], clusters: Sequence[Hashable] = (), within: tuple[float, float] | None = None
) -> Interval:
    """Values with the same entry in `clusters` are not independent. `within` is the range that values can take."""
    mean, (bottom, top) = fmean(values), within or range_of(values)
    if len(values) < 2:
        return Interval(mean=mean, low=None, high=None)
    span, groups = top - bottom, defaultdict(list)
    for value, cluster in zip(values, clusters if len(set(clusters)) > 1 else range(len(values)), strict=True):
        groups[cluster].append((value - bottom) / span)
    low = bottom + span * _lower_bound(list(groups.values()))
    high = top - span * _lower_bound([[1 - value for value in group] for group in groups.values()])
    return Interval(mean=mean, low=min(low, mean), high=max(high, mean))


def difference_interval(first: Sequence[float], second: Sequence[float], clusters: Sequence[Hashable] = ()) -> Interval:
    """Second minus first, where the two hold the same tasks in the same order."""
    bottom, top = range_of([*first, *second])
    differences = [after - before for before, after in zip(first, second, strict=True)]
    return mean_interval(differences, clusters, (bottom - top, top - bottom))


def _lower_bound(groups: Sequence[Sequence[float]]) -> float:
    """Of the mean of clusters of values in [0, 1]: a quantile of the beta distribution with its mean and variance."""
    from scipy.special import betaincinv, stdtrit  # Slow to load, and `serve` runs without it.

    count, total = sum(map(len, groups)), fsum(map(fsum, groups))
    if total < 1e-9:
        return 0.0
    extra = _design_effect(groups)  # The weight, in tasks, of the added observation of 0.
    mean = total / (count + extra)
    squares = fsum((fsum(group) - len(group) * mean) ** 2 for group in groups) + (extra * mean) ** 2
    variance = squares / (count + extra) / (count + 2 * extra)
    if len(groups) < count:  # A variance that comes from few clusters is itself uncertain.
        variance *= (float(stdtrit(len(groups) - 1, _TAIL)) / NormalDist().inv_cdf(_TAIL)) ** 2
    size = max(mean * (1 - mean) / variance - 1, 1.0)
    return float(betaincinv(size * mean, size * (1 - mean), _TAIL))


def _design_effect(groups: Sequence[Sequence[float]]) -> float:
    """How many tasks are worth one independent task, if one more cluster of the usual size had scored 0 throughout."""
    usual = round(fsum(len(group) ** 2 for group in groups) / sum(map(len, groups)))
    groups = [*groups, [0.0] * usual]
    mean = fmean(value for group in groups for value in group)
    between = fsum((fsum(group) - len(group) * mean) ** 2 for group in groups)
    return max(1.0, between / fsum((value - mean) ** 2 for group in groups for value in group))
