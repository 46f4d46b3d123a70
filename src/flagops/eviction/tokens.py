"""What a policy may look at. Every score is a registry op, which reads the keys where they lie."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from flagops import ops
from flagops.errors import UnsupportedError
from flagops.kernels.pages.codes import decoded
from flagops.kv import Rope

_T = TypeVar("_T")


class TokenPages(NamedTuple):
    """Where one sequence's keys lie. Each layer is a sequence to the ops, so one call does all."""

    keys: torch.Tensor  # [blocks, block_size, kv_heads, head_size]
    blocks: torch.Tensor  # [layers, width] int32
    positions: torch.Tensor  # [layers, width * block_size] int32, by entry; -1 is a hole
    order: torch.Tensor  # [layers, tokens]: each token's entry, oldest first
    scale: float
    soft_cap: float = 0.0
    k_scale: torch.Tensor | None = None  # one, or one for each layer
    values: torch.Tensor | None = None  # like the keys
    v_scale: torch.Tensor | None = None
    sinks: torch.Tensor | None = None  # [layers, heads]

    def slots(self) -> torch.Tensor:
        size = self.keys.shape[1]
        return self.blocks.gather(1, self.order // size).long() * size + self.order % size

    def read(self, pages: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
        slots, size = self.slots(), self.keys.shape[1]
        rows = pages[slots // size, slots % size]
        if pages.dtype == torch.int8:
            return decoded(rows).transpose(1, 2)
        rows = rows.float().transpose(1, 2)
        return rows if scale is None else rows * scale.view(-1, 1, 1, 1)

    def of_layer(self, i: int) -> TokenPages:
        names = "blocks", "positions", "order", "k_scale", "v_scale", "sinks"
        by_layer = {name: x for name in names if (x := getattr(self, name)) is not None and x.ndim}
        return self._replace(**{name: x[i % len(x), None] for name, x in by_layer.items()})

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
            self.scale, asking, positions, 0, self.soft_cap, self.k_scale, None, shared, self.sinks,
        )  # fmt: skip
        return mass


class Memory(NamedTuple):
    state: dict[str, torch.Tensor]
    summary: dict[str, torch.Tensor]


@dataclass
class Tokens:
    """The tokens that one sequence holds, oldest first, in some layers that each hold `len()`.

    Every cache builds them here, from its pages and from what it remembers. The fields after
    `queries` are for the built-in policies and the refiners.
    """

    layers: tuple[int, ...]
    queries: torch.Tensor  # [layers, window, heads, head_size], of the newest tokens
    pages: TokenPages
    eviction: Any  # an `Eviction`, whose module needs this one
    totals: torch.Tensor | None = None  # [layers, tokens, 2]: summed attention, and its queries
    origins: torch.Tensor | None = None  # [layers, tokens]: first positions, if they have changed
    # Only caches that flagops follows from step to step have these.
    memory: Memory | None = None
    rotations: tuple[Rope | None, ...] | None = None
    calibration: Sequence[Any] = ()  # each layer's, for a policy that `calibrates`
    # Where other processes hold other heads: the mean of a tensor over all of them.
    mean_over_ranks: Callable[[torch.Tensor], torch.Tensor] | None = None
    # Whether a policy's values may be checked, which waits for a GPU. If not, they are mended.
    may_wait: bool = True

    def __len__(self) -> int:
        return self.pages.order.shape[1]

    @property
    def positions(self) -> torch.Tensor:
        """[layers, tokens]"""
        return self.pages.positions.gather(1, self.pages.order).long()

    def first_positions(self) -> torch.Tensor:
        return self.positions if self.origins is None else self.origins

    def of_layer(self, i: int) -> Tokens:
        """For reading keys and values: a float32 copy of all layers would outweigh the cache."""
        own = slice(i, i + 1)
        return Tokens(self.layers[own], self.queries[own], self.pages.of_layer(i), self.eviction)

    def of_all_heads(self, values: torch.Tensor) -> torch.Tensor:
        return self.mean_over_ranks(values.contiguous()) if self.mean_over_ranks else values

    def keys(self) -> torch.Tensor:
        """A float32 copy: [layers, kv_heads, tokens, head_size]."""
        return self.pages.read(self.pages.keys, self.pages.k_scale)

    def values(self) -> torch.Tensor:
        """A float32 copy: [layers, kv_heads, tokens, head_size]."""
        if self.pages.values is None:
            raise UnsupportedError(
                "tokens.values(): the policy reads values, and none were given; pass values to "
                "Evictor.step, or value_cache to choose_survivors"
            )
        return self.pages.read(self.pages.values, self.pages.v_scale)

    @property
    def state(self) -> dict[str, torch.Tensor]:
        """The policy's own: [layers, tokens, ...], or per head [layers, kv_heads, tokens, ...].

        A token takes its part wherever it goes. A new token's is zeros.
        """
        return _followed("state", self.memory).state

    @property
    def summary(self) -> dict[str, torch.Tensor]:
        """The policy's own tensors of any shape, which follow the sequence in these layers."""
        return _followed("summary", self.memory).summary

    @property
    def ropes(self) -> tuple[Rope | None, ...]:
        """How each layer's keys and queries were rotated."""
        return _followed("ropes", self.rotations)

    def attention(self, radius: int = 0, per_head: bool = False) -> torch.Tensor:
        """[layers, tokens]: the attention from `queries`, summed over them and then over heads.

        In between, each token takes the maximum over `radius` neighbours each way. With `per_head`
        the sum is over the heads that share a KV head: [layers, kv_heads, tokens].
        """
        pages = self.pages
        mass, heads = pages.mass(self.queries), pages.keys.shape[2]
        if not per_head:
            return pooled(mass, pages.order, radius)
        mass, order = mass.unflatten(1, (heads, -1)), pages.order.repeat_interleave(heads, 0)
        return pooled(mass.flatten(0, 1), order, radius).unflatten(0, (-1, heads))


def _followed(name: str, value: _T | None) -> _T:
    if value is None:
        raise UnsupportedError(f"tokens.{name} is not supported in vLLM or by choose_survivors")
    return value


def each_layer(tokens: Tokens) -> Iterator[Tokens]:
    return map(tokens.of_layer, range(len(tokens.layers)))


def add_to_totals(tokens: Tokens, radius: int, newer: int = 0) -> None:
    """Counts in the attention from the queries, which are those before the `newer` last tokens."""
    pages, count = tokens.pages, len(tokens)
    attention = pooled(pages.mass(tokens.queries, newer), pages.order, radius)
    later = count - newer - torch.arange(count, device=attention.device)
    queries = later.clamp(0, tokens.queries.shape[1]).float().expand_as(attention)
    added = torch.stack([attention, queries], 2)
    tokens.totals = added if tokens.totals is None else tokens.totals + added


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
