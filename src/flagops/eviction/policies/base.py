"""What a policy is, and the tables that the built-in ones enter themselves in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from flagops.checks import expected
from flagops.eviction.tokens import Tokens

RADIUS = 3  # of the max-pooling, which keeps a token's neighbours with it
ALGORITHMS: dict[str, Policy] = {}
PRESETS: dict[str, dict[str, Any]] = {}  # each one's fields of an `Eviction`
_trusted: set[Callable[..., Any]] = set()
_Class = TypeVar("_Class", bound="type[Policy]")


class Traits(NamedTuple):
    """What a policy needs of the cache that it serves."""

    # How many of a prompt's last queries score. `window_size` replaces it, unless it is None (all
    # of them) or 0.
    window: int | None = 8
    totals: bool = False  # each token's attention is summed over the sequence's life
    prompt_radius: int = 0  # of the pooling, when a prompt's queries join the totals
    per_head: bool = False  # each KV head keeps its own tokens


class Policy(ABC):
    """Subclass it, and pass an instance as `Eviction(algorithm=...)`."""

    traits = Traits()
    # Its settings are its constructor's arguments, and these fields of the `Eviction`.
    eviction_fields: tuple[str, ...] = ()
    budget_exceeds_window = False  # whether a smaller budget is refused
    why_rope_is_needed = ""  # for errors, if it cannot do without one fixed rotation
    why_model_is_needed = ""  # likewise, if keys and queries alone will not do
    calibrates = False  # whether it reads `tokens.calibration`

    def check(self, eviction: Any) -> None:  # noqa: B027 (it is optional)
        """Refuses settings that it cannot follow."""

    @abstractmethod
    def scores(self, tokens: Tokens) -> torch.Tensor:
        """[layers, tokens], or with `per_head` [layers, kv_heads, tokens]. High scores survive.

        It is called only when some tokens must go.
        """

    def observe(self, tokens: Tokens) -> None:  # noqa: B027 (it is optional)
        """Is shown every query once, before `scores`, to update the tokens' state or summary.

        The queries are those of the newest tokens: a prompt's chunk, or some decode steps.
        """

    def layer_budgets(self, mean: float, layers: int, prompt: int, window: int) -> Sequence[int]:
        """Shares out a budget of `mean` tokens a layer, after a prompt of `prompt` tokens."""
        return [max(int(mean), 1)] * layers


def overrides(policy: Policy, method: str) -> bool:
    return getattr(type(policy), method) is not getattr(Policy, method)


def built_in(
    name: str, presets: Mapping[str, dict[str, Any]] | None = None
) -> Callable[[_Class], _Class]:
    """Makes a class the algorithm `name`. By default it gets one preset, spelt with hyphens."""

    def enter(policy: _Class) -> _Class:
        ALGORITHMS[name] = policy()
        for preset, changes in (presets or {name.replace("_", "-"): {}}).items():
            PRESETS[preset] = {"algorithm": name} | changes
        _trusted.add(policy.scores)
        return policy

    return enter


def is_trusted(policy: Policy) -> bool:
    """Whether its `scores` is one of ours. Checking the result would wait for a GPU."""
    return getattr(policy.scores, "__func__", None) in _trusted


def check_rope_known(policy: Policy, name: str) -> None:
    """For a caller who gave no rope, which does not say that the keys have no rotation."""
    if reason := policy.why_rope_is_needed:
        otherwise = "for keys that are not rotated, Rope(torch.zeros(1))"
        raise expected(name, f"the model's Rope, since {reason}; {otherwise}", None)
