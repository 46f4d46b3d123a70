"""The settings that `enable` and `PagedCache` take."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from flagops.checks import expected, suggestion
from flagops.errors import ArgumentError, UnsupportedError
from flagops.eviction import Eviction
from flagops.eviction.budgets import check_layers
from flagops.eviction.settings import policy_of
from flagops.hf import _idle, models

OVERFLOWS = ("error", "shift", "self-extend")
_SELF_EXTEND_WINDOW = 512


@dataclass(frozen=True)
class Options:
    num_blocks: int | None = None  # None: the pool grows as needed
    block_size: int | None = None  # None: see `page_size`
    dtype: torch.dtype | None = None
    chunk_size: int | None = None
    context: int | None = None
    overflow: str = "error"
    keep: int = 4
    group_size: int = 2
    eviction: Eviction | None = None

    @property
    def page_size(self) -> int:
        """By default a group is a page, so that evicting it moves no data."""
        group = self.eviction.group_size if self.eviction else 1
        return self.block_size or (group if group > 1 else 16)

    def updated(self, config: Any, changes: dict[str, Any]) -> Options:
        """These options with a user's `changes`, checked against the model's config."""
        names = [field.name for field in fields(self)]
        for name in changes.keys() - names:
            raise ArgumentError(f"unknown option {name!r}; {suggestion(name, names)}")
        if isinstance(wanted := changes.get("eviction"), bool):
            changes = changes | {"eviction": Eviction.preset() if wanted else None}
        options = replace(self, **changes)
        options.check(config)
        if (eviction := options.eviction) and changes.keys() & {"eviction", "context"}:
            for text in _idle.problems(eviction, config, options.context, options.chunk_size):
                warnings.warn(text, stacklevel=3)
        return options

    def check(self, config: Any) -> None:
        least = {"keep": 0, "group_size": 2}
        optional = {"num_blocks": 1, "block_size": 1, "chunk_size": 1, "context": 1}
        for name, minimum in (least | optional).items():
            value = getattr(self, name)
            if value is None and name in optional:
                continue
            if type(value) is not int or value < minimum:
                raise expected(name, f"a whole number of at least {minimum}", repr(value))
        if self.overflow not in OVERFLOWS:
            raise expected("overflow", f"one of {', '.join(OVERFLOWS)}", repr(self.overflow))
        if not isinstance(self.eviction, Eviction | None):
            wanted = "a flagops.eviction.Eviction, True or None"
            raise expected("eviction", wanted, repr(self.eviction))
        if self.eviction:
            check_layers("flagops.hf", self.eviction, config.num_hidden_layers)
            if self.eviction.rerotate:
                models.check_shiftable(config, "eviction with rerotate")
            why = policy_of(self.eviction).why_rope_is_needed
            if why and (rope := models.unshiftable(config)):
                raise UnsupportedError(f"{why}, which the rope type {rope!r} does not allow")
        if self.overflow == "error":
            return
        if self.eviction:
            raise UnsupportedError(
                f"overflow {self.overflow!r} cannot be combined with eviction; to go beyond the "
                "context, let eviction re-rotate the keys that it keeps"
            )
        models.check_shiftable(config, f"overflow {self.overflow!r}")
        context = self.context or config.max_position_embeddings
        if self.overflow == "shift" and context < self.keep + 2:
            raise expected("context", f"at least keep + 2 = {self.keep + 2}", context)
        if self.overflow == "self-extend" and not self_extend_window(context, self.group_size):
            raise expected("context", f"at least 4 * group_size = {4 * self.group_size}", context)


def self_extend_window(context: int, group_size: int) -> int:
    """How many tokens are grouped at a time: a multiple of the group, small beside the context."""
    return min(max(_SELF_EXTEND_WINDOW, group_size), context // 4) // group_size * group_size


def self_extend_group(context: int, tokens: int) -> int:
    """The smallest group that keeps the positions of so many tokens inside the context."""
    for group_size in range(2, context // 4 + 1):
        if tokens // group_size + self_extend_window(context, group_size) <= context:
            return group_size
    raise ArgumentError(f"Self-Extend cannot fit {tokens:,} tokens in a context of {context:,}")
