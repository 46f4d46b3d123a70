"""Intervals and paired tests. scipy takes most of a second to import, so it waits for a call."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_LEVEL = 0.95


class Estimate(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None

    def exp(self) -> Estimate:
        return Estimate._make(x if x is None else math.exp(min(x, 700)) for x in self)


def wilson(scores: Sequence[float]) -> Estimate:
    """Wilson's interval. It errs on the wide side for scores that lie between 0 and 1.

    scipy's takes only a whole number of successes, which the sum of such scores is not.
    """
    count, mean = len(scores), statistics.fmean(scores)
    extra = statistics.NormalDist().inv_cdf((1 + _LEVEL) / 2) ** 2
    middle = (count * mean + extra / 2) / (count + extra)
    half = math.sqrt(extra * (count * mean * (1 - mean) + extra / 4)) / (count + extra)
    return Estimate(mean, max(middle - half, 0), min(middle + half, 1))


def margin(values: Sequence[float], level: float = _LEVEL) -> float:
    """Half the width of Student's interval of the mean, of at least two values."""
    from scipy.stats import t

    count = len(values)
    return float(t.ppf((1 + level) / 2, count - 1)) * statistics.stdev(values) / count**0.5


def student(values: Sequence[float]) -> Estimate:
    """Student's interval of the mean. One value has none."""
    mean = statistics.fmean(values)
    if len(values) < 2:
        return Estimate(mean)
    half = margin(values)
    return Estimate(mean, mean - half, mean + half)


def sign_by_mean(differences: Sequence[float]) -> int:
    """1 or -1 if the paired t-test tells the mean from zero, or else 0."""
    _, low, high = student(differences)
    return 0 if low is None or high is None else (low > 0) - (high < 0)


def sign_by_count(differences: Sequence[float]) -> int:
    """The same for the exact sign test, which needs six differences at the least."""
    from scipy.stats import binomtest

    up, down = sum(x > 0 for x in differences), sum(x < 0 for x in differences)
    if up == down or binomtest(up, up + down).pvalue > 1 - _LEVEL:
        return 0
    return 1 if up > down else -1
