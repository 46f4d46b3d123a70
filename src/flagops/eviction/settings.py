"""The settings of an eviction, and their rules."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from numbers import Real
from typing import Any

from flagops.checks import expected, one_of, quoted, whole
from flagops.errors import ArgumentError, UnsupportedError
from flagops.eviction.policies.base import ALGORITHMS, PRESETS, Policy, overrides

_MOST_TOKENS = 2**31 - 1  # positions are int32
_REGIONS = ("start_tokens", "intermediate_tokens", "recent_tokens")


class _Default(int):
    """A budget that the caller did not give, and so may yield to a ratio."""


_BUDGET = _Default(672)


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


def _budget(value: Any, least: int) -> int:
    if isinstance(value, float) and 0 < value < 1:
        raise expected("Eviction: budget", "a whole number", f"{value}; for a share, use ratio")
    if isinstance(value, bool):
        raise expected("Eviction: budget", "a whole number", value)
    return _multiple("budget", value, 1, least)


def _ratio(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise expected("Eviction: ratio", "the share to keep, above 0 and up to 1", quoted(value))
    return float(value)


def _each(name: str, value: Any, check: Callable[[Any], Any]) -> Any:
    """One checked value, or a tuple with one for each layer."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple | range):
        return check(value)
    if not value:
        raise expected(f"Eviction: {name}", "one value, or one for each layer", "none")
    return tuple(map(check, value))


def _optional(default: Any, is_read: Callable[[Eviction], object] = lambda _: False) -> Any:
    """A field that counts only where `is_read` holds, or under a policy that declares it."""
    return field(default=default, metadata={"is_read": is_read})


def _has_middle(x: Eviction) -> bool:
    if x.per_head:  # it has no regions, but its budget may be their sum
        return x.budget == sum(getattr(x, name) for name in _REGIONS)
    return not (x.budget or x.ratio)


def _has_ends(x: Eviction) -> bool:
    return not x.per_head or _has_middle(x)


@dataclass(frozen=True)
class Eviction:
    """Which tokens a cache keeps. Each field means what it says and no more, so the algorithm is
    refined only if `refined_algorithm` is given. `Eviction.preset()` is Adaptive R-KV.
    """

    algorithm: str | Policy = "snapkv"
    _: KW_ONLY
    granularity: str = "per_group"
    group_size: int = 32
    start_tokens: int = _optional(32, _has_ends)
    intermediate_tokens: int = _optional(512, _has_middle)
    recent_tokens: int = _optional(128, _has_ends)
    window_size: int | None = None  # None: 8, for an algorithm that has a window
    normalize_scores: bool = _optional(False, lambda x: policy_of(x).traits.totals)
    refined_algorithm: str | None = None
    # 0: the places that `attention_mass` leaves.
    refined_tokens: int = _optional(0, lambda x: x.refined_algorithm)
    attention_mass: float = _optional(0.9, lambda x: x.refined_algorithm and not x.refined_tokens)
    kvcrush_anchor: str = _optional("alternate", lambda x: x.refined_algorithm == "kvcrush")
    seed: int = _optional(
        0, lambda x: x.refined_algorithm == "kvcrush" and x.kvcrush_anchor == "random"
    )
    rerotate: bool = False
    during_prefill: bool = _optional(False, lambda x: not x.keep_prompt)
    keep_prompt: bool = False  # the budget is then the reply's
    during_decode: bool = True
    # One of these may replace the sum of the three regions. A list has a value for each layer.
    budget: int | Sequence[int] | None = None
    ratio: float | Sequence[float] | None = None  # the share of the prompt that is kept
    mix_lambda: float = _optional(0.1)
    similarity_threshold: float = _optional(0.5)
    buffer: int = _optional(128, lambda x: x.per_head and x.during_decode)

    @classmethod
    def preset(
        cls, name: str = "adaptive-rkv", budget: int | Sequence[int] = _BUDGET, **changes: Any
    ) -> Eviction:
        """A named policy, with a `budget` or a `ratio=`, and any arguments of its class.

        What the start and recent tokens leave of the budget is intermediate.
        """
        one_of("Eviction: preset", name, list(PRESETS))
        settings = PRESETS[name] | changes
        kind = type(policy := _policy(settings["algorithm"]))
        own = changes.keys() & inspect.signature(kind).parameters.keys()
        if own and "algorithm" not in changes:
            settings["algorithm"] = kind(**{key: settings.pop(key) for key in own})
        per_head = policy.traits.per_head
        if "intermediate_tokens" in changes and not per_head:
            raise ArgumentError(
                "Eviction.preset: intermediate_tokens follows from budget; set that"
            )
        if settings.get("ratio") is not None and budget is _BUDGET:
            return cls(**settings)
        free = cls(**settings, budget=budget)
        if per_head or not isinstance(free.budget, int):
            return free
        middle = free.budget - free.start_tokens - free.recent_tokens
        return free if middle < 0 or middle % free.group_size else in_whole_groups(free)

    @property
    def max_tokens(self) -> int:
        """The budget: the most tokens that an eviction leaves. A ratio sets no limit."""
        if self.budget is not None:
            return self.budget if isinstance(self.budget, int) else max(self.budget)
        regions = self.start_tokens + self.intermediate_tokens + self.recent_tokens
        return regions if self.ratio is None else _MOST_TOKENS

    @property
    def window(self) -> int | None:
        """How many of a prompt's last queries matter; None means all."""
        return self.window_size or policy_of(self).traits.window

    @property
    def per_head(self) -> bool:
        return policy_of(self).traits.per_head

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
        self._check_budget()
        policy_of(self).check(self)
        if traits.per_head:
            self._check_per_head()
        elif not self.max_tokens:
            raise expected(f"Eviction: {' + '.join(_REGIONS)}", "a budget of at least 1", 0)
        elif self.refined_algorithm:
            # DiverseKV measures against the primary groups, so it needs one.
            most = self.intermediate_tokens - size * (self.refined_algorithm == "diversekv")
            is_sum = (self.budget, self.ratio) == (None, None)
            self._count("refined_tokens", size, 0, max(most, 0) if is_sum else None)
            if (self.refined_algorithm, self.kvcrush_anchor, size) == ("kvcrush", "mean", 1):
                wanted = "alternate, zeros, ones or random per token"
                raise expected("Eviction: kvcrush_anchor", wanted, "'mean'")

    def _check_kinds(self) -> None:
        one_of("Eviction: granularity", self.granularity, ("per_group", "per_token"))
        if self.refined_algorithm is not None:
            refiners = ("diversekv", "kvcrush")
            one_of("Eviction: refined_algorithm", self.refined_algorithm, refiners, ", None")
        anchors = ("alternate", "zeros", "ones", "mean", "random")
        one_of("Eviction: kvcrush_anchor", self.kvcrush_anchor, anchors)
        switches = ("during_prefill", "during_decode", "keep_prompt")
        for name in ("normalize_scores", "rerotate", *switches):
            if not isinstance(value := getattr(self, name), bool):
                raise expected(f"Eviction: {name}", "True or False", repr(value))
        for name, least in (("attention_mass", 0), ("mix_lambda", 0), ("similarity_threshold", -1)):
            value = getattr(self, name)
            if not isinstance(value, Real) or not least <= float(value) <= 1:
                raise expected(f"Eviction: {name}", f"a number from {least} to 1", repr(value))
            object.__setattr__(self, name, float(value))

    def _check_budget(self) -> None:
        policy, least = policy_of(self), 1
        if policy.budget_exceeds_window:
            least += self.window or 0
        elif not policy.traits.per_head:  # ends that were asked for must fit; the defaults shrink
            ends = ((getattr(self, x), getattr(Eviction, x)) for x in _REGIONS[::2])
            least = max(sum(count for count, default in ends if count != default), 1)
        if self.ratio is not None:
            if self.budget is not None:
                raise expected("Eviction: ratio", "None beside a budget", quoted(self.ratio))
            object.__setattr__(self, "ratio", _each("ratio", self.ratio, _ratio))
        elif self.budget is not None or policy.traits.per_head:
            given = self.max_tokens if self.budget is None else self.budget
            object.__setattr__(self, "budget", _each("budget", given, lambda x: _budget(x, least)))
        if self.keep_prompt and not self.during_decode:
            wanted = "True with keep_prompt, or nothing could be evicted"
            raise expected("Eviction: during_decode", wanted, False)
        if self.rerotate and by_layer(self) and not policy.traits.per_head:
            wanted = "False with a budget for each layer, since all layers share their positions"
            raise expected("Eviction: rerotate", wanted, True)

    def _check_per_head(self) -> None:
        name = self.algorithm if isinstance(self.algorithm, str) else type(self.algorithm).__name__
        reason = f"with {name}, whose heads keep different tokens"
        if self.refined_algorithm:
            got = repr(self.refined_algorithm)
            raise expected("Eviction: refined_algorithm", f"None {reason}", got)
        if self.rerotate:
            raise expected("Eviction: rerotate", f"False {reason}", True)

    def _count(self, name: str, size: int, least: int = 0, most: int | None = None) -> None:
        object.__setattr__(self, name, _multiple(name, getattr(self, name), size, least, most))


def _policy(algorithm: Any) -> Policy:
    if isinstance(algorithm, Policy):
        return algorithm
    one_of("Eviction: algorithm", algorithm, list(ALGORITHMS), ", or an instance of Policy")
    return ALGORITHMS[algorithm]


def policy_of(eviction: Eviction) -> Policy:
    return _policy(eviction.algorithm)


def changed_fields(eviction: Eviction, read: bool) -> dict[str, Any]:
    """Those that are not at their defaults: either all that are `read`, or all that are idle."""
    declared, changed = policy_of(eviction).eviction_fields, {}
    for each in sorted(fields(eviction), key=lambda x: x.name):
        is_read = each.name in declared or not each.metadata or each.metadata["is_read"](eviction)
        if bool(is_read) == read and (value := getattr(eviction, each.name)) != each.default:
            changed[each.name] = value
    return changed


def by_layer(eviction: Eviction) -> bool:
    """Whether the layers' budgets may differ."""
    is_listed = isinstance(eviction.ratio or eviction.budget, tuple)
    return is_listed or overrides(policy_of(eviction), "layer_budgets")


def in_whole_groups(eviction: Eviction) -> Eviction:
    """The settings whose three regions add up to the budget, which must allow that."""
    size, ends = eviction.group_size, eviction.start_tokens + eviction.recent_tokens
    budget = _multiple("budget", eviction.max_tokens, size, max(ends, size))
    return replace(eviction, budget=None, intermediate_tokens=budget - ends)


def kept_prompt(prompt: int, group_size: int, start_tokens: int) -> int:
    """In whole groups. The regions follow, so any start tokens hold the prompt's partial group."""
    return (prompt if start_tokens else prompt + group_size - 1) // group_size * group_size


def protected(eviction: Eviction, prompt: int) -> int:
    """How many tokens stay besides the budget, after a prompt that left `prompt` in the cache."""
    kept = kept_prompt(prompt, eviction.group_size, eviction.start_tokens)
    return kept if eviction.keep_prompt else 0


def leaving(eviction: Eviction, keep: int) -> Eviction:
    """The settings whose budget leaves `keep` tokens, the last group being as full as it is."""
    size, ends = eviction.group_size, eviction.start_tokens + eviction.recent_tokens
    return replace(eviction, intermediate_tokens=-(-keep // size) * size - ends)


def check_eviction(call: str, eviction: Any) -> Eviction:
    """For a caller that has no model."""
    if not isinstance(eviction, Eviction):
        raise expected(f"{call}: eviction", "a flagops.eviction.Eviction", repr(eviction))
    if reason := policy_of(eviction).why_model_is_needed:
        raise UnsupportedError(f"{call}: {reason}")
    return eviction
