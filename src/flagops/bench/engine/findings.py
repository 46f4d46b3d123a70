"""What the engines measured, and what follows from it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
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
    replayed: float | None = None  # the share of its timed decode steps, if it records them
    runs: dict[str, list[Latency]] = field(default_factory=dict)  # by workload, one for each round
    equal: float = 1.0  # the share of its replies that are stock's
    divergence: float = 0.0
    profile: dict[str, Any] = field(default_factory=dict)

    @property
    def manner(self) -> str:
        share = "" if self.replayed is None else f", {self.replayed:.0%} of decode steps replayed"
        return f"{self.dtype}, {self.mode}{share}"

    def median(self, label: str) -> float:
        return statistics.median(run.whole for run in self.runs[label])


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
    settings: list[Setting]  # stock is the first, and may follow in another dtype
    machine: dict[str, str] = field(default_factory=dict)
    compared: int = 0  # replies
    notes: list[str] = field(default_factory=list)  # on how it was run

    @property
    def labels(self) -> list[str]:
        return [workload.label for workload in self.workloads]

    @property
    def stocks(self) -> list[Setting]:
        return [setting for setting in self.settings if setting.enabling is None]

    @property
    def ours(self) -> list[Setting]:
        return [setting for setting in self.settings if setting.enabling is not None]

    def best_stock(self, label: str) -> Setting:
        return min((x for x in self.stocks if label in x.runs), key=lambda x: x.median(label))

    def over_stock(self, setting: Setting, labels: Sequence[str]) -> Gain:
        """On each workload, over stock in its faster dtype there."""
        runs = {label: self.best_stock(label).runs[label] for label in labels}
        return gain(setting, replace(self.settings[0], runs=runs), labels)

    def overall(self, setting: Setting) -> Gain:
        return self.over_stock(setting, self.labels)

    def verdict(self) -> list[str]:
        """What to do, and then what qualifies that."""
        best, *rest = sorted(self.ours, key=lambda setting: -self.overall(setting).ratio)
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
            own = self.over_stock(best, [label])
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
        dtypes = " or ".join(dict.fromkeys(self.best_stock(x).dtype for x in self.labels))
        choice = ", its best here" if len(self.stocks) > 1 else ""
        lines.append(f"It ran in {best.dtype}, and stock in {dtypes}{choice}.")
        return lines + self.notes

    def report(self) -> Report:
        """In the form of an op's results, so that `compare` reads it too."""
        results = []
        for setting in self.ours:
            for label, batch, sampling in self.workloads:
                shape = {"model": self.model, "batch": batch, "tokens": self.tokens} | sampling
                result = Result("engine", f"{setting.name}, {label}", shape, setting.dtype, True)
                for name, side in ((OURS, setting), (STOCK, self.best_stock(label))):
                    result.timings[name] = timing.summary([run.whole for run in side.runs[label]])
                results.append(result)
        settings = [asdict(setting) for setting in self.settings]
        for each in settings:
            each["runs"] = {
                x: [[round(t, 5) for t in run] for run in runs] for x, runs in each["runs"].items()
            }
        engine: dict[str, Any] = {
            "model": self.model,
            "verdict": self.verdict(),
            "settings": settings,
        }
        engine["stock_dtypes"] = {label: self.best_stock(label).dtype for label in self.labels}
        return Report(self.machine, results, complete=True, engine=engine)
