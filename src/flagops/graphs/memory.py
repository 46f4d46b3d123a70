"""The memory that a graph's steps use, and where each part of it lies during a replay.

A capture holds no tensor. So when it ends, the memory that is gone was the block's own scratch,
which moves into a pool; and a graph can tell when other memory goes, and never touches it again.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flagops.runtime.plan import ceil_div, power_of_two

_ALIGNMENT = 128  # bytes, so that two buffers share no pair of cache lines


class Buffer:
    """One storage."""

    def __init__(self, storage: torch.UntypedStorage, is_new: bool) -> None:
        self.storage = weakref.ref(storage)
        # A parameter's `data` can be swapped while its old storage lives on.
        self.parameters: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self.is_new = is_new  # made inside the block
        self.is_written = not is_new
        self.address, self.nbytes = storage.data_ptr(), storage.nbytes()


class View(NamedTuple):
    """A tensor, without a hold on its memory."""

    buffer: Buffer
    offset: int  # in bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, x: Tensor, buffer: Buffer) -> View:
        return cls(buffer, int(x.storage_offset()) * x.itemsize, x.dtype, x.shape, x.stride())

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset

    @torch.inference_mode(False)  # it may be written in either mode
    def tensor(self) -> Tensor:
        count = (self.buffer.nbytes - self.offset) // self.dtype.itemsize
        if 0 in self.shape:
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")
        memory: Any = (ctypes.c_char * (count * self.dtype.itemsize)).from_address(self.address)
        return torch.frombuffer(memory, dtype=self.dtype).as_strided(self.shape, self.strides)


class Pool:
    """Scratch memory for graphs that are replayed one at a time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def at_least(self, nbytes: int) -> Tensor:
        """Earlier graphs keep the smaller blocks, which together are less than the newest."""
        if nbytes > len(self._memory):
            self._memory = self._memory.new_empty(power_of_two(nbytes))
        return self._memory


def place(uses: Sequence[Iterable[Buffer]], start: int, pool: Pool) -> Tensor:
    """Gives the buffers of each step addresses in the pool, beyond its first `start` bytes.

    The lowest room that is free comes first, so that a model's layers all use the same few places.
    """
    last = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, int]] = []  # a first byte, the end, and the last step
    start = total = _aligned(start)
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in offsets:
                live = sorted(span for span in live if span[2] >= step)
                at, size = start, _aligned(buffer.nbytes)
                for first, end, _ in live:
                    if first >= at + size:
                        break
                    at = max(at, end)
                live.append((at, at + size, last[buffer]))
                offsets[buffer], total = at, max(total, at + size)
    memory = pool.at_least(total)
    for buffer, offset in offsets.items():
        buffer.address = memory.data_ptr() + offset
    return memory


def _aligned(nbytes: int) -> int:
    return ceil_div(nbytes, _ALIGNMENT) * _ALIGNMENT
