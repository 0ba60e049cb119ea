"""95% intervals. Each value belongs to one task: episodes of the same task are averaged first, as they are alike."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import TypedDict

from scipy.special import stdtrit

_Z = NormalDist().inv_cdf(0.975)


class Interval(TypedDict):
    """The bounds are None when one task is all there is."""

    mean: float
    low: float | None
    high: float | None


def mean_interval(values: Sequence[float]) -> Interval:
    """Student's t. For a paired difference, pass the differences."""
    mean = fmean(values)
    if len(values) < 2:
        return Interval(mean=mean, low=None, high=None)
    margin = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return Interval(mean=mean, low=mean - margin, high=mean + margin)


def rate_interval(rates: Sequence[float]) -> Interval:
    """Wilson's, which has width even when every task is solved or none is."""
    count, mean = len(rates), fmean(rates)
    centre = (count * mean + _Z**2 / 2) / (count + _Z**2)
    margin = _Z * math.sqrt(count * mean * (1 - mean) + _Z**2 / 4) / (count + _Z**2)
    return Interval(mean=mean, low=min(mean, max(0.0, centre - margin)), high=max(mean, min(1.0, centre + margin)))


def rate_difference_interval(differences: Sequence[float]) -> Interval:
    """Agresti and Min's for paired rates: half a task is added to each of the four ways a pair can fall."""
    count, mean = len(differences) + 2, fmean(differences)
    centre = math.fsum(differences) / count
    margin = _Z * math.sqrt(((math.fsum(d * d for d in differences) + 1) / count - centre**2) / count)
    return Interval(mean=mean, low=min(mean, max(-1.0, centre - margin)), high=max(mean, min(1.0, centre + margin)))
