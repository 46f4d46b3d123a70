"""The settings of an eviction, and their rules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any

from flagops.checks import expected, suggestion, whole
from flagops.errors import ArgumentError
from flagops.eviction._policies import BY_NAME, Policy
from flagops.eviction._tokens import Tuning

PRESETS: dict[str, dict[str, Any]] = {
    "adaptive-rkv": {"algorithm": "rkv", "refined_algorithm": "diversekv"},
    "rkv": {"algorithm": "rkv"},
    "h2o": {"algorithm": "h2o"},
    "snapkv": {"algorithm": "snapkv"},
    "rkv-paper": {"algorithm": "rkv_paper"},
    "recent": {"algorithm": "recent"},
    "random": {"algorithm": "random"},
}
_REGIONS = ("start_tokens", "intermediate_tokens", "recent_tokens")


def _one_of(name: str, value: Any, choices: Sequence[str], other: str = "") -> None:
    if value not in choices:
        wanted = f"one of {', '.join(choices)}{other}"
        hint = suggestion(str(value), choices)
        raise expected(f"Eviction: {name}", wanted, f"{value!r}" + f"; {hint}" * ("?" in hint))


def _multiple(name: str, value: Any, size: int, least: int = 0, most: int | None = None) -> int:
    value = whole(f"Eviction: {name}", value, None)
    nearest = {max(x, least) for x in (value // size * size, -(-value // size) * size)}
    nearest = nearest if most is None else {min(x, most) for x in nearest}
    if nearest != {value}:
        kind = "a whole number" if size == 1 else f"a multiple of group_size ({size})"
        span = f"of at least {least}" if most is None else f"from {least} to {most}"
        valid = " or ".join(map(str, sorted(nearest)))
        raise expected(f"Eviction: {name}", f"{kind} {span}", f"{value}; nearest valid: {valid}")
    return value


@dataclass(frozen=True)
class Eviction:
    """Which tokens a cache keeps. Each field means what it says and no more, so the algorithm is
    refined only if `refined_algorithm` is given. `Eviction.preset()` is Adaptive R-KV.
    """

    algorithm: str | Policy = "snapkv"
    _: KW_ONLY
    granularity: str = "per_group"
    group_size: int = 32
    start_tokens: int = 32
    intermediate_tokens: int = 512
    recent_tokens: int = 128
    window_size: int | None = None  # None: 8, for an algorithm that has a window
    normalize_scores: bool = False
    refined_algorithm: str | None = None
    refined_tokens: int = 0  # 0: the places that `attention_mass` leaves
    attention_mass: float = 0.9
    kvcrush_anchor: str = "alternate"
    seed: int = 0  # of the algorithm and the anchor "random"
    rerotate: bool = False
    during_prefill: bool = False
    keep_prompt: bool = False  # the budget is then the reply's
    # Of rkv_paper alone.
    budget: int | None = None  # None: the sum of the three regions
    mix_lambda: float = 0.1
    similarity_threshold: float = 0.5
    buffer: int = 128

    @classmethod
    def preset(cls, name: str = "adaptive-rkv", budget: int = 672, **changes: Any) -> Eviction:
        """A named policy. What the start and recent tokens leave of `budget` is intermediate."""
        _one_of("preset", name, list(PRESETS))
        settings = PRESETS[name] | changes
        if _policy(settings["algorithm"]).traits.per_head:
            return cls(**settings, budget=budget)
        if "intermediate_tokens" in changes:
            raise ArgumentError(
                "Eviction.preset: intermediate_tokens follows from budget; set that"
            )
        size = settings.get("group_size", cls.group_size)
        size = (
            1 if settings.get("granularity") == "per_token" else _multiple("group_size", size, 1, 1)
        )
        ends = sum(_multiple(x, settings.get(x, getattr(cls, x)), size) for x in _REGIONS[::2])
        budget = _multiple("budget", budget, size, max(ends, size))
        return cls(**settings, intermediate_tokens=budget - ends)

    @property
    def max_tokens(self) -> int:
        """The budget: the most tokens that an eviction leaves."""
        regions = self.start_tokens + self.intermediate_tokens + self.recent_tokens
        return regions if self.budget is None else self.budget

    def __post_init__(self) -> None:
        traits = policy_of(self).traits
        self._check_kinds()
        self._count("group_size", 1, 1)
        if self.granularity == "per_token" or traits.per_head:
            object.__setattr__(self, "group_size", 1)
        size = self.group_size
        self._count("start_tokens", size)
        self._count("intermediate_tokens", size)
        self._count("recent_tokens", size, size if size > 1 else 0)  # it holds the partial group
        self._count("buffer", 1, 1)
        self._count("seed", 1, 0, 2**63 - 1)
        if self.window_size is not None:
            if not traits.window:
                wanted = f"None, since {type(policy_of(self)).__name__.lower()} has no window"
                raise expected("Eviction: window_size", wanted, self.window_size)
            self._count("window_size", 1, 1)
        if traits.per_head:
            self._check_paper()
        elif self.budget is not None:
            wanted = "None except with rkv_paper; use Eviction.preset(name, budget)"
            raise expected("Eviction: budget", wanted, self.budget)
        elif not self.max_tokens:
            raise expected(f"Eviction: {' + '.join(_REGIONS)}", "a budget of at least 1", 0)
        elif self.refined_algorithm:
            # DiverseKV measures against the primary groups, so it needs one.
            most = self.intermediate_tokens - size * (self.refined_algorithm == "diversekv")
            self._count("refined_tokens", size, 0, max(most, 0))
            if (self.refined_algorithm, self.kvcrush_anchor, size) == ("kvcrush", "mean", 1):
                wanted = "alternate, zeros, ones or random per token"
                raise expected("Eviction: kvcrush_anchor", wanted, "'mean'")

    def _check_kinds(self) -> None:
        _one_of("granularity", self.granularity, ("per_group", "per_token"))
        if self.refined_algorithm is not None:
            _one_of("refined_algorithm", self.refined_algorithm, ("diversekv", "kvcrush"), ", None")
        anchors = ("alternate", "zeros", "ones", "mean", "random")
        _one_of("kvcrush_anchor", self.kvcrush_anchor, anchors)
        for name in ("normalize_scores", "rerotate", "during_prefill", "keep_prompt"):
            if not isinstance(value := getattr(self, name), bool):
                raise expected(f"Eviction: {name}", "True or False", repr(value))
        for name, least in (("attention_mass", 0), ("mix_lambda", 0), ("similarity_threshold", -1)):
            value = getattr(self, name)
            if not isinstance(value, Real) or not least <= float(value) <= 1:
                raise expected(f"Eviction: {name}", f"a number from {least} to 1", repr(value))
            object.__setattr__(self, name, float(value))

    def _check_paper(self) -> None:
        least = (tuning_of(self).window or 0) + 1
        object.__setattr__(self, "budget", _multiple("budget", self.max_tokens, 1, least))
        if self.refined_algorithm:
            wanted = "None with rkv_paper, which has a redundancy term of its own"
            raise expected("Eviction: refined_algorithm", wanted, repr(self.refined_algorithm))
        if self.rerotate:
            wanted = "False with rkv_paper, whose heads keep different tokens"
            raise expected("Eviction: rerotate", wanted, True)

    def _count(self, name: str, size: int, least: int = 0, most: int | None = None) -> None:
        object.__setattr__(self, name, _multiple(name, getattr(self, name), size, least, most))


def _policy(algorithm: Any) -> Policy:
    if isinstance(algorithm, Policy):
        return algorithm
    _one_of("algorithm", algorithm, list(BY_NAME), ", or an instance of Policy")
    return BY_NAME[algorithm]


def policy_of(eviction: Eviction) -> Policy:
    return _policy(eviction.algorithm)


def tuning_of(eviction: Eviction) -> Tuning:
    window = eviction.window_size or policy_of(eviction).traits.window
    paper = eviction.mix_lambda, eviction.similarity_threshold
    return Tuning(window, eviction.normalize_scores, *paper, eviction.seed)


def protected(eviction: Eviction, prompt: int) -> int:
    """How many tokens stay besides the budget, after a prompt that left `prompt` in the cache.

    The regions follow them, so the start tokens hold the prompt's partial group if there are any.
    """
    if not eviction.keep_prompt:
        return 0
    size = eviction.group_size
    return (prompt if eviction.start_tokens else prompt + size - 1) // size * size


def leaving(eviction: Eviction, keep: int) -> Eviction:
    """The settings whose budget leaves `keep` tokens, the last group being as full as it is."""
    size, ends = eviction.group_size, eviction.start_tokens + eviction.recent_tokens
    return replace(eviction, intermediate_tokens=-(-keep // size) * size - ends)


def check_eviction(call: str, eviction: Any) -> Eviction:
    if not isinstance(eviction, Eviction):
        raise expected(f"{call}: eviction", "a flagops.eviction.Eviction", repr(eviction))
    return eviction
