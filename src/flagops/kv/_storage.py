"""All of a cache's data: the pages of each shape, and the recurrent states."""

from __future__ import annotations

import copy
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from flagops.kernels.pages.codes import row_size
from flagops.kv._pages import FORMATS, Pages, allocate
from flagops.kv.tables.layout import Layout, StateName
from flagops.kv.tables.pool import BlockPool
from flagops.kv.tables.view import upload

Places = dict[int, int]  # the new number of each page or slot in use


class Remade:
    """Its pickle or deep copy is what `make` returns for copies of the arguments."""

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._call = make, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def state_rows(slots: Iterable[int]) -> list[int]:
    """Row 0 of a state's pool is zeros for ever: it is slot -1, which a new sequence reads.

    The last row is nobody's either, and takes what `init_full` writes.
    """
    return [slot + 1 for slot in slots]


class Storage:
    """A recorded step holds its addresses, so a resized one is another object."""

    def __init__(
        self,
        layout: Layout,
        num_blocks: int,
        size: int,
        num_states: int,
        dtype: torch.dtype,
        device: torch.device | str,
        scales: list[tuple[float, float]],
        by_head: bool = False,  # a page holds one head, and serves any layer of its shape
    ) -> None:
        self.by_head = by_head
        self.layout, self.size, self.dtype, self.scales = layout, size, dtype, scales
        self.format, self.device = FORMATS[dtype], torch.empty(0, device=device).device
        self.allocate_pages(num_blocks)
        self.allocate_states(num_states)

    @torch.inference_mode(False)  # the cache outlives the mode that it was made in
    def allocate_pages(self, num_blocks: int) -> None:
        self.num_blocks, own, shapes = num_blocks, self.layout.heads, []
        for heads in dict.fromkeys(own.values()):
            scales = {layer: self.scales[layer] for layer in own if own[layer] == heads}
            shape = (
                len(scales),
                num_blocks,
                heads.number,
                self.size,
                row_size(heads.size, self.dtype),
            )
            shapes.append(Pages(scales, [allocate(shape, self.dtype, self.device) for _ in "kv"]))
        self.arrange(shapes)

    def arrange(self, whole: list[Pages]) -> None:
        self._whole = whole
        self.shapes = [pages.by_head() for pages in whole] if self.by_head else whole
        self.pages = {layer: pages for pages in self.shapes for layer in pages.layers}

    def arranged(self, by_head: bool) -> Storage:
        """One with the very same memory."""
        if by_head == self.by_head:
            return self
        for pages in self.shapes:
            pages.views()  # blanks what is due
        other = copy.copy(self)
        other.by_head = by_head
        other.arrange(self._whole)
        return other

    def pools(self, groups: Iterable[Sequence[int]]) -> list[BlockPool]:
        """An empty one for the ledger of each of these groups of layers. States have no layers."""
        count = self.num_blocks
        shared = {x: BlockPool(x.num_blocks, x.num_blocks // count) for x in self.shapes}
        return [
            shared[self.pages[x[0]]]
            if x and self.by_head
            else BlockPool(count if x else self.num_states)
            for x in groups
        ]

    @torch.inference_mode(False)
    def allocate_states(self, num_states: int) -> None:
        self.num_states = num_states
        self.states = {
            name: allocate((num_states + 2, *form.shape), form.dtype, self.device)
            for name, form in self.layout.states.items()
        }
        self.zero_states([-1])

    def indices(self, numbers: Iterable[int]) -> Tensor:
        return upload(array("q", numbers), self.device)

    def zero_states(self, slots: Iterable[int]) -> None:
        for row in state_rows(slots):
            for pool in self.states.values():
                pool[row].zero_()

    def gather_states(self, slots: Iterable[int]) -> dict[StateName, Tensor]:
        rows = self.indices(state_rows(slots))
        return {name: pool.detach()[rows] for name, pool in self.states.items()}

    def scatter_states(self, slots: Iterable[int], data: dict[StateName, Tensor]) -> None:
        for i, row in enumerate(state_rows(slots)):
            for name, pool in self.states.items():
                pool[row].copy_(data[name][i])

    def with_blocks(self, num_blocks: int, used: Sequence[tuple[list[int], Places]]) -> Storage:
        """One with these layers' pages in use, and the very same states."""
        other = copy.copy(self)
        other.allocate_pages(num_blocks)
        for pages in self.shapes:
            own = [(layers, places) for layers, places in used if layers[0] in pages.index]
            pages.copy_to(other.pages[pages.layers[0]], own)
        return other

    def with_states(self, num_states: int, used: Places) -> Storage:
        """One with the states in use, and the very same pages."""
        other = copy.copy(self)
        other.allocate_states(num_states)
        for old, new in zip(state_rows(used), state_rows(used.values()), strict=True):
            for name, pool in self.states.items():
                other.states[name][new].copy_(pool.detach()[old])
        return other

    def excerpt(
        self,
        seen: list[tuple[list[int], list[int]]],
        slots: list[int],
        states: dict[StateName, Tensor],
    ) -> Remade:
        """For a copy that holds only the slots `seen` of some layers' pages, and these states."""
        # torch cannot unpickle fp8.
        parts = [
            (layers, own, [x.view(torch.uint8) for x in self.pages[layers[0]].gather(layers, own)])
            for layers, own in seen
        ]
        raw = {name: x.flatten().view(torch.uint8) for name, x in states.items()} if slots else {}
        like = torch.empty(0, device=self.device)  # which torch.load may move
        form = self.layout, self.num_blocks, self.size, self.num_states, self.dtype, self.by_head
        return Remade(self._filled, form, like, self.scales, parts, slots, raw)

    @classmethod
    def _filled(
        cls, form: Any, like: Tensor, scales: Any, parts: Any, slots: list[int], raw: Any
    ) -> Storage:
        layout, num_blocks, size, num_states, dtype, by_head = form
        storage = cls(layout, num_blocks, size, num_states, dtype, like.device, scales, by_head)
        for layers, own, data in parts:
            storage.pages[layers[0]].scatter(layers, own, [x.view(dtype) for x in data if own])
        forms = layout.states
        states = {name: x.view(forms[name].dtype) for name, x in raw.items()}
        storage.scatter_states(slots, {n: x.view(-1, *forms[n].shape) for n, x in states.items()})
        return storage
