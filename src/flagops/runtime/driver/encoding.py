"""Writes a plan in the form that plan.h reads."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from flagops.errors import UnsupportedError
from flagops.runtime.plan import AddressTable, Scratch
from flagops.runtime.spec import TensorSpec

MAX_ARGUMENTS = 128
_CONSTANT, _TENSOR, _SCRATCH, _TABLE = range(4)


def word(number: int | float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0] if isinstance(number, float) else number


def check_argument_count(kernel: str, count: int) -> None:
    if count > MAX_ARGUMENTS:
        raise UnsupportedError(f"{kernel} has over {MAX_ARGUMENTS} run-time arguments")


class Encoder:
    def __init__(self) -> None:
        self.scratch_bytes = 0
        self._scratch: dict[Scratch, int] = {}
        self._launches: list[list[int]] = []

    def _source(self, argument: Any) -> tuple[int, int]:
        if isinstance(argument, TensorSpec):
            return _TENSOR, argument.slot
        if isinstance(argument, AddressTable):
            return _TABLE, argument.first_slot
        if isinstance(argument, Scratch):
            if argument not in self._scratch:
                self._scratch[argument] = self.scratch_bytes
                self.scratch_bytes += (argument.nbytes // 128 + 1) * 128
            return _SCRATCH, self._scratch[argument]
        return _CONSTANT, word(argument)

    def add(
        self,
        kernel: int,
        grid: Sequence[int],
        threads: int,
        shared_bytes: int,
        arguments: Sequence[Any],
    ) -> None:
        sources = [part for argument in arguments for part in self._source(argument)]
        self._launches.append([kernel, *grid, threads, shared_bytes, len(arguments), *sources])

    def plan(self, blocks: bool, context: int = 0, device: int = 0) -> bytes:
        words = [len(self._launches), self.scratch_bytes, blocks, context, device]
        words += [part for launch in self._launches for part in launch]
        return struct.pack(f"{len(words)}q", *words)
