"""How a layer's keys were rotated, which is what a shift needs to know."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch

from flagops.checks import expected, one_of, positive, whole

_SCALINGS = ("linear", "llama3", "yarn")


@dataclass(frozen=True, eq=False)
class Rope:
    """The forward pass's inverse frequencies, `[rotary_dim / 2]`, and its pairing.

    YaRN's amplitude is no part of it: stored keys have it already, and a shift keeps their norm.
    `unshiftable` names a layout that one rotation cannot move, such as "mrope".
    """

    inv_freq: torch.Tensor
    is_neox: bool = True
    unshiftable: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        inv_freq = torch.as_tensor(self.inv_freq).detach().to("cpu", torch.float32, copy=True)
        if inv_freq.ndim != 1 or not len(inv_freq):
            raise expected("Rope: inv_freq", "shape (rotary_dim / 2,)", tuple(inv_freq.shape))
        if not inv_freq.isfinite().all():
            raise expected("Rope: inv_freq", "finite frequencies", "NaN or infinity")
        object.__setattr__(self, "inv_freq", inv_freq)
        object.__setattr__(self, "is_neox", bool(self.is_neox))

    def _key(self) -> tuple[object, ...]:
        return (*self.inv_freq.tolist(), self.is_neox, self.unshiftable)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rope) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    @classmethod
    def from_base(
        cls,
        base: float,
        rotary_dim: int,
        is_neox: bool = True,
        *,
        scaling: str | None = None,
        factor: float = 1.0,
        original_context: int | None = None,
        low_freq_factor: float = 1.0,
        high_freq_factor: float = 4.0,
        beta_fast: float = 32.0,
        beta_slow: float = 1.0,
        truncate: bool = True,
    ) -> Rope:
        """`scaling` is "linear", "llama3" or "yarn". The last two need `original_context`.

        `truncate` rounds the ends of YaRN's ramp outward to whole pairs; gpt-oss does not.
        """
        name = "Rope.from_base"
        base, factor = positive(f"{name}: base", base), positive(f"{name}: factor", factor)
        if whole(f"{name}: rotary_dim", rotary_dim, 2) % 2:
            raise expected(f"{name}: rotary_dim", "an even number", rotary_dim)
        if not isinstance(truncate, bool):
            raise expected(f"{name}: truncate", "True or False", repr(truncate))
        if scaling is None and factor != 1:
            raise expected(f"{name}: scaling", f"one of {_SCALINGS} for factor {factor}", None)
        if scaling is not None:
            one_of(f"{name}: scaling", scaling, _SCALINGS)
        pairs = torch.arange(rotary_dim // 2, dtype=torch.float32)
        plain = 1 / base ** (2 * pairs / rotary_dim)
        if scaling in (None, "linear"):
            return cls(plain / factor, is_neox)
        context = whole(f"{name}: original_context", original_context, 1)
        if scaling == "llama3":
            if not low_freq_factor < high_freq_factor:
                wanted = f"more than low_freq_factor ({low_freq_factor})"
                raise expected(f"{name}: high_freq_factor", wanted, high_freq_factor)
            turns = context * plain / math.tau
            slowed = (high_freq_factor - turns) / (high_freq_factor - low_freq_factor)
        else:
            if base <= 1:
                raise expected(f"{name}: base", "more than 1", base)
            # The pairs that make beta_fast and beta_slow turns over the original context.
            fast, slow = (
                rotary_dim / 2 * math.log(context / (turns * math.tau), base)
                for turns in (
                    positive(f"{name}: beta_fast", beta_fast),
                    positive(f"{name}: beta_slow", beta_slow),
                )
            )
            if truncate:
                fast, slow = math.floor(fast), math.ceil(slow)
            first, last = max(fast, 0), min(slow, rotary_dim - 1)
            slowed = (pairs - first) / (last - first or 0.001)
        return cls(torch.lerp(plain, plain / factor, slowed.clamp(0, 1)), is_neox)
