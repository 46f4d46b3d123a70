"""What the engines measured, and what follows from it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from flagops.bench import stats, timing
from flagops.bench.results import OURS, Report, Result

STOCK = "stock"
LEAST_ROUNDS = 3
# Two processes of one engine can differ by this much for as long as they live.
_LEAST_GAIN = 1.05
_LEVEL = 0.99


class Workload(NamedTuple):
    label: str
    batch: int
    sampling: dict[str, Any]


class Latency(NamedTuple):
    """In seconds."""

    whole: float
    first_token: float
    later_token: float


@dataclass
class Setting:
    name: str
    use: str  # how to serve with it
    enabling: dict[str, Any] | None  # the arguments of `enable()`
    arguments: list[str]  # vLLM's
    dtype: str = ""
    mode: str = ""
    runs: dict[str, list[Latency]] = field(default_factory=dict)  # by workload, one for each round
    equal: float = 1.0  # the share of its replies that are stock's
    divergence: float = 0.0
    profile: dict[str, Any] = field(default_factory=dict)


class Gain(NamedTuple):
    """A ratio of speeds, with the range that the rounds allow."""

    ratio: float
    low: float
    high: float

    @property
    def is_noise(self) -> bool:
        return self.low <= 1 <= self.high or 1 / _LEAST_GAIN < self.ratio < _LEAST_GAIN

    def __str__(self) -> str:
        return f"{self.ratio:.2f}x ({self.low:.2f} to {self.high:.2f})"


def gain(setting: Setting, other: Setting, labels: Sequence[str]) -> Gain:
    """Each round gives a geometric mean over these workloads, so drift between rounds cancels."""
    ratios = [
        [math.log(b.whole / a.whole) for a, b in zip(setting.runs[x], other.runs[x], strict=True)]
        for x in labels
    ]
    rounds = [statistics.fmean(each) for each in zip(*ratios, strict=True)]
    mean, margin = statistics.fmean(rounds), stats.margin(rounds, _LEVEL)
    return Gain(*map(math.exp, (mean, mean - margin, mean + margin)))


def divergence(stock: Sequence[Mapping[int, float]], other: Sequence[Mapping[int, float]]) -> float:
    """The mean KL in nats. Tokens that a side leaves out count as one, which understates it."""
    total = 0.0
    for ours, theirs in zip(stock, other, strict=True):
        p, q = (
            [math.exp(side[token]) for token in ours if token in theirs] for side in (ours, theirs)
        )
        for a, b in zip([*p, 1 - sum(p)], [*q, 1 - sum(q)], strict=True):
            total += a * math.log(a / max(b, 1e-7)) if a > 1e-7 else 0
    return max(total / len(stock), 0)


@dataclass
class Comparison:
    model: str
    tokens: int
    rounds: int
    workloads: list[Workload]
    settings: list[Setting]  # stock is the first
    machine: dict[str, str] = field(default_factory=dict)
    compared: int = 0  # replies

    @property
    def labels(self) -> list[str]:
        return [workload.label for workload in self.workloads]

    def overall(self, setting: Setting) -> Gain:
        return gain(setting, self.settings[0], self.labels)

    def verdict(self) -> list[str]:
        """What to do, and then what qualifies that."""
        stock, *others = self.settings
        best, *rest = sorted(others, key=lambda setting: -self.overall(setting).ratio)
        overall = self.overall(best)
        noise = "within" if overall.is_noise else "beyond"
        speed = f"ran at {overall} of stock's speed, which is {noise} the noise."
        if overall.is_noise:
            lines = [f"No setting is clearly faster: {best.name} {speed}"]
        elif overall.ratio < 1:
            lines = [f"Keep stock vLLM: {best.name} {speed}"]
        else:
            lines = [f"Use {best.use}: it {speed}"]
            if rest and gain(best, rest[0], self.labels).is_noise:
                lines.append(f"Its lead over {rest[0].name} is within the noise.")
        for label in self.labels:
            own = gain(best, stock, [label])
            agrees = not overall.is_noise and (own.ratio > 1) == (overall.ratio > 1)
            if not (own.is_noise or agrees):
                lines.append(f"It is {'faster' if own.ratio > 1 else 'slower'} on {label}: {own}.")
        if best.equal < 1:
            changed = round((1 - best.equal) * self.compared)
            lines.append(
                f"It changes {changed} of {self.compared} replies, at a KL divergence of "
                f"{best.divergence:.2g} nats a token."
            )
        if fallbacks := best.profile.get("fallbacks"):
            lines.append(f"Some calls went to vLLM's own code: {', '.join(fallbacks)}.")
        return lines

    def report(self) -> Report:
        """In the form of an op's results, so that `compare` reads it too."""
        stock, results = self.settings[0], []
        for setting in self.settings[1:]:
            for label, batch, sampling in self.workloads:
                shape = {"model": self.model, "batch": batch, "tokens": self.tokens} | sampling
                result = Result("engine", f"{setting.name}, {label}", shape, setting.dtype, True)
                for name, side in ((OURS, setting), (STOCK, stock)):
                    result.timings[name] = timing.summary([run.whole for run in side.runs[label]])
                results.append(result)
        settings = [asdict(setting) for setting in self.settings]
        for each in settings:
            each["runs"] = {
                x: [[round(t, 5) for t in run] for run in runs] for x, runs in each["runs"].items()
            }
        engine = {"model": self.model, "verdict": self.verdict(), "settings": settings}
        return Report(self.machine, results, complete=True, engine=engine)
