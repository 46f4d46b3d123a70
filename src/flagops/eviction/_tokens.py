"""What a policy may look at. Every score is a registry op, which reads the keys where they lie."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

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


@dataclass
class Tokens:
    """The tokens that one sequence holds, oldest first, in some layers that each hold `len()`."""

    layers: tuple[int, ...]
    queries: torch.Tensor  # [layers, window, heads, head_size], of the newest tokens
    _pages: Pages
    _totals: torch.Tensor | None = None  # [layers, tokens, 2]: summed attention, and its queries
    _newer: int = 0  # tokens that came after the last of the queries

    def __len__(self) -> int:
        return self._pages.order.shape[1]

    @property
    def positions(self) -> torch.Tensor:
        """[layers, tokens]"""
        return self._pages.positions.gather(1, self._pages.order).long()

    def keys(self) -> torch.Tensor:
        """A float32 copy: [layers, kv_heads, tokens, head_size]."""
        pages, slots = self._pages, self._slots()
        size = pages.keys.shape[1]
        keys = pages.keys[slots // size, slots % size].float().transpose(1, 2)
        return keys if pages.k_scale is None else keys * pages.k_scale

    def attention(self, radius: int = 0) -> torch.Tensor:
        """[layers, tokens]: the attention from `queries`, summed over them and then over heads.

        In between, each token takes the maximum over `radius` neighbours each way.
        """
        return pooled(self._mass(), self._pages.order, radius)

    def _slots(self) -> torch.Tensor:
        pages, size = self._pages, self._pages.keys.shape[1]
        return pages.blocks.gather(1, pages.order // size).long() * size + pages.order % size

    def _mass(self, hidden: int = 0, shared: bool = False) -> torch.Tensor:
        """[layers, heads, entries]. The softmax leaves out the newest `hidden` tokens."""
        pages, (layers, window, heads, _) = self._pages, self.queries.shape
        positions, end = pages.positions, len(self) - self._newer
        asking = positions.gather(1, pages.order[:, end - window : end]).flatten()
        if hidden:
            positions = positions.scatter(1, pages.order[:, -hidden:], -1)
        entries = positions.shape[1]
        mass = self._floats(pages.keys.shape[2] if shared else heads, entries).zero_()
        ops.attention_mass(
            mass, self.queries.flatten(0, 1), pages.keys, pages.blocks,
            positions.new_full((layers,), entries),
            torch.arange(layers + 1, dtype=torch.int32, device=mass.device) * window,
            pages.scale, asking, positions, 0, pages.soft_cap, pages.k_scale, None, shared,
        )  # fmt: skip
        return mass

    def _floats(self, *shape: int) -> torch.Tensor:
        return self._pages.order.new_empty((len(self.layers), *shape), dtype=torch.float32)


def pooled(mass: torch.Tensor, order: torch.Tensor, radius: int) -> torch.Tensor:
    scores = mass.new_empty(order.shape)
    ops.pooled_scores(scores, mass, order, radius, 1)
    return scores


def ranked(scores: torch.Tensor) -> torch.Tensor:
    """Indices along the last axis, best first. Ties go to the lower index."""
    return scores.argsort(dim=-1, descending=True, stable=True)
