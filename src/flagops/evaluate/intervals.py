"""95% intervals, and paired tests at the same level."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_LEVEL = 0.95


class Estimate(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None


def wilson(scores: Sequence[float]) -> Estimate:
    """Wilson's interval. It errs on the wide side for scores that lie between 0 and 1."""
    count, mean = len(scores), statistics.fmean(scores)
    extra = statistics.NormalDist().inv_cdf((1 + _LEVEL) / 2) ** 2
    middle = (count * mean + extra / 2) / (count + extra)
    margin = math.sqrt(extra * (count * mean * (1 - mean) + extra / 4)) / (count + extra)
    return Estimate(mean, max(middle - margin, 0), min(middle + margin, 1))


@functools.cache
def _student(freedom: int) -> float:
    """With t = sqrt(freedom) tan(a), the density of the angle a is cos(a) ** (freedom - 1)."""
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.pi**0.5
    step, angle, mass = 1e-4 / freedom**0.5, 0.0, 0.0
    while True:
        density = 2 * scale * math.cos(angle + step / 2) ** (freedom - 1)
        if mass + density * step >= _LEVEL:
            return freedom**0.5 * math.tan(angle + (_LEVEL - mass) / density)
        angle, mass = angle + step, mass + density * step


def student(values: Sequence[float]) -> Estimate:
    """Student's interval of the mean. One value has none."""
    mean = statistics.fmean(values)
    if len(values) < 2:
        return Estimate(mean)
    margin = _student(len(values) - 1) * statistics.stdev(values) / len(values) ** 0.5
    return Estimate(mean, mean - margin, mean + margin)


def sign_by_mean(differences: Sequence[float]) -> int:
    """1 or -1 if the paired t-test tells the mean from zero, or else 0."""
    _, low, high = student(differences)
    return 0 if low is None or high is None else (low > 0) - (high < 0)


def sign_by_count(differences: Sequence[float]) -> int:
    """The same for the exact sign test, which needs six differences at the least."""
    up, down = sum(x > 0 for x in differences), sum(x < 0 for x in differences)
    chance = sum(math.comb(up + down, k) for k in range(min(up, down) + 1)) / 2 ** (up + down)
    return (up > down) - (up < down) if 2 * chance <= 1 - _LEVEL else 0
