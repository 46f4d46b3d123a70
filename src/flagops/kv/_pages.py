"""The keys and values of the layers of one shape. Every move of data is a registry op."""

from __future__ import annotations

import ctypes
import mmap
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flagops import ops
from flagops.kernels.pages import codes
from flagops.kv._rope import Rope
from flagops.kv.tables.view import upload

FORMATS = {
    torch.float32: "auto",
    torch.float16: "auto",
    torch.bfloat16: "auto",
    torch.float8_e4m3fn: "fp8_e4m3",
    torch.float8_e5m2: "fp8_e5m2",
    torch.int8: "int8",
}
_HUGE_POOL_BYTES = 32 << 20


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """On a CPU it asks for huge pages: attention would otherwise miss the TLB at every page."""
    pool = torch.empty(shape, dtype=dtype, device=device)
    if pool.is_cpu and pool.nbytes >= _HUGE_POOL_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -pool.data_ptr() % mmap.PAGESIZE
        span = ctypes.c_void_p(pool.data_ptr() + skipped), ctypes.c_size_t(pool.nbytes - skipped)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)  # a refusal costs only speed
    return pool


class _Views(NamedTuple):
    """The same keys and values, in three shapes."""

    pages: list[Tensor]  # [all layers' blocks, block_size, heads, head_size]
    rows: list[Tensor]  # [-1, head_size]
    layers: dict[int, tuple[Tensor, ...]]  # a layer's pages of keys and of values, then its scales


class Pages:
    """Physically [layers, blocks, heads, block_size, row]: a head's page is contiguous.

    Its methods take layers by their numbers in the cache. A row is a head, with its scale if int8.
    """

    @torch.inference_mode(False)  # the cache outlives the mode that it was made in
    def __init__(
        self,
        scales: dict[int, tuple[float, float]],  # of each of its layers
        tensors: list[Tensor],  # keys and values. If they have one layer, all layers share that.
    ) -> None:
        self.scales, self.layers, self.tensors = scales, list(scales), tensors
        planes, self.num_blocks, self.heads, self.size, self.row = tensors[0].shape
        self.index = {layer: i % planes for i, layer in enumerate(scales)}
        self.head_size, self.format = codes.head_size_of(tensors[0]), FORMATS[tensors[0].dtype]
        self.device = device = tensors[0].device
        self.page_bytes = 2 * self.heads * self.size * self.row * tensors[0].itemsize
        self._blanks: dict[tuple[int, ...], set[int]] = {}
        self._views = _Views(
            [x.flatten(0, 1).transpose(1, 2) for x in self.tensors],
            [x.view(-1, self.row) for x in self.tensors],
            {
                layer: (
                    *(x[i].transpose(1, 2) for x in self.tensors),
                    *(torch.tensor([s], dtype=torch.float32, device=device) for s in scales[layer]),
                )
                for layer, i in self.index.items()
            },
        )

    @torch.inference_mode(False)
    def by_head(self) -> Pages:
        """The same memory as one pool, whose pages each hold one head of any layer."""
        self.views()
        return Pages(self.scales, [x.view(1, -1, 1, self.size, self.row) for x in self.tensors])

    def blank(self, layers: tuple[int, ...], slots: Iterable[int]) -> None:
        """Zero these slots before any data is next used. Mere bookkeeping so touches no page."""
        self._blanks.setdefault(layers, set()).update(slots)

    def views(self) -> _Views:
        if self._blanks:
            for layers, slots in self._blanks.items():
                rows = self._rows(layers, slots)
                for stored in self._views.rows:
                    stored.view(torch.uint8).index_fill_(0, rows, 0)
            self._blanks = {}
        return self._views

    def indices(self, numbers: Iterable[int]) -> Tensor:
        return upload(array("q", numbers), self.device)

    def _across(self, layers: Sequence[int], numbers: Tensor, step: int) -> Tensor:
        """[layers, ...]: numbers within a layer that has `step` of them, as numbers among all."""
        firsts = self.indices(self.index[layer] * step for layer in layers)
        return firsts.view(-1, *[1] * numbers.ndim) + numbers

    def _rows(self, layers: Sequence[int], slots: Any) -> Tensor:
        """The row of each layer, slot and head. `slots` is a list, or a tensor [count, heads]."""
        slots = slots if isinstance(slots, Tensor) else self.indices(slots)[:, None]
        pages = slots // self.size * self.heads + self.indices(range(self.heads))
        rows = pages * self.size + slots % self.size
        return self._across(layers, rows, self.num_blocks * self.heads * self.size).flatten()

    def copy_pages(self, layers: Sequence[int], pairs: list[tuple[int, int]]) -> None:
        if pairs:
            keys, values = self.views().pages
            blocks = self.indices(block for pair in pairs for block in pair)
            mapping = self._across(layers, blocks, self.num_blocks).view(-1, 2)
            ops.copy_blocks([keys], [values], mapping)

    def move(self, layers: Sequence[int], sources: Any, destinations: Any) -> None:
        mapping = torch.stack([self._rows(layers, sources), self._rows(layers, destinations)], 1)
        keys, values = self.views().rows
        ops.copy_blocks([keys], [values], mapping)

    def gather(self, layers: Sequence[int], slots: Any) -> list[Tensor]:
        """Keys and values as stored, [layers, slots, heads, row]."""
        shape = (len(layers), len(slots), self.heads, self.row)
        results = [x.new_empty(shape) for x in self.tensors]
        if len(slots):
            rows = self._rows(layers, slots)
            mapping = torch.stack([rows, torch.arange(len(rows), device=self.device)], 1)
            for stored, result in zip(self.views().rows, results, strict=True):
                ops.swap_blocks(stored, result.view(-1, self.row), mapping)
        return results

    def scatter(self, layers: Sequence[int], slots: Sequence[int], data: list[Tensor]) -> None:
        """The reverse of `gather`."""
        if slots:
            rows = self._rows(layers, slots)
            mapping = torch.stack([torch.arange(len(rows), device=self.device), rows], 1)
            for stored, new in zip(self.views().rows, data, strict=True):
                ops.swap_blocks(new.to(self.device).reshape(-1, self.row), stored, mapping)

    def decoded(self, layers: Sequence[int], data: list[Tensor]) -> list[Tensor]:
        """What `gather` gave, with 8 bits turned back into float32."""
        if self.format in ("auto", "int8"):
            return data if self.format == "auto" else list(map(codes.decoded, data))
        scales = torch.tensor([self.scales[i] for i in layers], dtype=torch.float32).to(self.device)
        return [x.float() * scales[:, i, None, None, None] for i, x in enumerate(data)]

    def write(self, slots: list[list[int]], keys: Tensor, values: Tensor) -> None:
        """Store [layers, tokens, heads, head_size] in each layer's slots. It has all the layers."""
        uploaded = {id(numbers): numbers for numbers in slots}
        tensors = {key: self.indices(numbers) for key, numbers in uploaded.items()}
        keys, values = (x.reshape(len(x), -1, self.heads, self.head_size) for x in (keys, values))
        if len(set(self.scales.values())) > 1:
            for layer, numbers in enumerate(slots):
                key_cache, value_cache, *scales = self.views().layers[layer]
                ops.reshape_and_cache_flash(
                    keys[layer], values[layer], key_cache, value_cache,
                    tensors[id(numbers)], self.format, *scales,
                )  # fmt: skip
            return
        mapping = torch.stack([tensors[id(numbers)] for numbers in slots])
        mapping += self.indices(self.index.values())[:, None] * (self.num_blocks * self.size)
        ops.reshape_and_cache_flash(
            keys.flatten(0, 1), values.flatten(0, 1), *self.views().pages,
            mapping.flatten(), self.format, *self.views().layers[0][2:],
        )  # fmt: skip

    def shift(self, layers: Sequence[int], shifts: dict[int, array[int]], rope: Rope) -> None:
        deltas = upload(array("i", b"".join(shifts.values())), self.device)
        slots = self.indices(shifts)[:, None] * self.size + self.indices(range(self.size))
        ops.rotary_shift(
            self.views().pages[0],
            self._across(layers, slots, self.num_blocks * self.size).flatten(),
            deltas.repeat(len(layers)),
            rope.inv_freq.to(self.device),
            rope.is_neox,
        )

    def copy_to(self, other: Pages, used: Iterable[tuple[Sequence[int], dict[int, int]]]) -> None:
        """`used` has, for some layers, the new number of each block."""
        parts = []
        for layers, places in used:
            sources = self._across(layers, self.indices(places), self.num_blocks)
            destinations = self._across(layers, self.indices(places.values()), other.num_blocks)
            parts.append(torch.stack([sources.flatten(), destinations.flatten()], 1))
        if len(mapping := torch.cat(parts)):
            for old, new in zip(self.views().pages, other.views().pages, strict=True):
                ops.swap_blocks(old, new, mapping)

    def zero(self, layers: Sequence[int], blocks: Iterable[int]) -> None:
        pages = self._across(layers, self.indices(blocks), self.num_blocks).flatten()
        for tensor in self.tensors:
            tensor.view(torch.uint8).flatten(0, 1).index_fill_(0, pages, 0)
