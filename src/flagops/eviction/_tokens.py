"""What a policy may look at. Every score is a registry op, which reads the keys where they lie."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from flagops import ops


class Pages(NamedTuple):
    """Where one sequence's keys lie. Each layer is a sequence to the ops, so one call does all."""

    keys: torch.Tensor  # [blocks, block_size, kv_heads, head_size]
    blocks: torch.Tensor  # [layers, width] int32
    positions: torch.Tensor  # [layers, width * block_size] int32, by entry; -1 is a hole
    order: torch.Tensor  # [layers, tokens]: each token's entry, oldest first
    scale: float
    soft_cap: float = 0.0
    k_scale: torch.Tensor | None = None

    def slots(self) -> torch.Tensor:
        size = self.keys.shape[1]
        return self.blocks.gather(1, self.order // size).long() * size + self.order % size

    def floats(self, *shape: int) -> torch.Tensor:
        """Uninitialised, [layers, *shape]."""
        return self.order.new_empty((len(self.order), *shape), dtype=torch.float32)

    def by_token(self, totals: torch.Tensor) -> torch.Tensor:
        """[layers, entries, 2] as [layers, tokens, 2]."""
        return totals.gather(1, self.order[..., None].expand(-1, -1, 2))

    def by_entry(self, totals: torch.Tensor) -> torch.Tensor:
        """The reverse of `by_token`, with zeros in the holes."""
        zeros = self.floats(self.positions.shape[1], 2).zero_()
        return zeros.scatter_(1, self.order[..., None].expand(-1, -1, 2), totals)

    def mass(
        self, queries: torch.Tensor, newer: int = 0, hidden: int = 0, shared: bool = False
    ) -> torch.Tensor:
        """[layers, heads, entries]: the attention from the tokens before the `newer` last ones.

        The softmax leaves out the newest `hidden` tokens.
        """
        layers, window, heads, _ = queries.shape
        positions, end = self.positions, self.order.shape[1] - newer
        asking = positions.gather(1, self.order[:, end - window : end]).flatten()
        if hidden:
            positions = positions.scatter(1, self.order[:, -hidden:], -1)
        entries = positions.shape[1]
        mass = self.floats(self.keys.shape[2] if shared else heads, entries).zero_()
        ops.attention_mass(
            mass, queries.flatten(0, 1), self.keys, self.blocks,
            positions.new_full((layers,), entries),
            torch.arange(layers + 1, dtype=torch.int32, device=mass.device) * window,
            self.scale, asking, positions, 0, self.soft_cap, self.k_scale, None, shared,
        )  # fmt: skip
        return mass


class Tuning(NamedTuple):
    """The fields of an `Eviction` that the built-in policies read."""

    window: int | None  # how many of a prompt's last queries matter; None means all
    normalize: bool
    mix: float
    threshold: float
    seed: int


@dataclass
class Basis:
    """What the built-in policies and the refiners see of some tokens, besides."""

    pages: Pages
    tuning: Tuning
    totals: torch.Tensor | None = None  # [layers, tokens, 2]: summed attention, and its queries
    origins: torch.Tensor | None = None  # [layers, tokens]: first positions, if they have changed
    # Where other processes hold other heads: the mean of a tensor over all of them.
    mean_over_ranks: Callable[[torch.Tensor], torch.Tensor] | None = None
    # Whether a policy's values may be checked, which waits for a GPU. If not, they are mended.
    may_wait: bool = True

    def of_all_heads(self, values: torch.Tensor) -> torch.Tensor:
        return self.mean_over_ranks(values.contiguous()) if self.mean_over_ranks else values


@dataclass
class Tokens:
    """The tokens that one sequence holds, oldest first, in some layers that each hold `len()`."""

    layers: tuple[int, ...]
    queries: torch.Tensor  # [layers, window, heads, head_size], of the newest tokens
    internal: Basis

    def __len__(self) -> int:
        return self.internal.pages.order.shape[1]

    @property
    def positions(self) -> torch.Tensor:
        """[layers, tokens]"""
        pages = self.internal.pages
        return pages.positions.gather(1, pages.order).long()

    def keys(self) -> torch.Tensor:
        """A float32 copy: [layers, kv_heads, tokens, head_size]."""
        pages = self.internal.pages
        slots, size = pages.slots(), pages.keys.shape[1]
        keys = pages.keys[slots // size, slots % size].float().transpose(1, 2)
        return keys if pages.k_scale is None else keys * pages.k_scale

    def attention(self, radius: int = 0) -> torch.Tensor:
        """[layers, tokens]: the attention from `queries`, summed over them and then over heads.

        In between, each token takes the maximum over `radius` neighbours each way.
        """
        pages = self.internal.pages
        return pooled(pages.mass(self.queries), pages.order, radius)


def pooled(mass: torch.Tensor, order: torch.Tensor, radius: int) -> torch.Tensor:
    scores = mass.new_empty(order.shape)
    ops.pooled_scores(scores, mass, order, radius, 1)
    return scores


def uploaded(values: Sequence[Any] | torch.Tensor, device: torch.device) -> torch.Tensor:
    """On `device`, without waiting for the work that is queued there."""
    tensor = torch.as_tensor(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def ranked(scores: torch.Tensor) -> torch.Tensor:
    """Indices along the last axis, best first. Ties go to the lower index."""
    return scores.argsort(dim=-1, descending=True, stable=True)
