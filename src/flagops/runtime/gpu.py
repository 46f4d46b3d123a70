"""Runs a plan's launches with stock Triton, on the tensors' device and its current stream."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from flagops._errors import UnsupportedError
from flagops.runtime import driver
from flagops.runtime.driver.encoding import MAX_ARGUMENTS, Encoder
from flagops.runtime.plan import AddressTable, Launch, Scratch
from flagops.runtime.spec import TensorSpec
from flagops.runtime.triton_api import GpuBinary, Pointer

_MAX_TABLES = 64
_MAX_OUTER_GRID = 65_535
_tables: dict[tuple[int, ...], torch.Tensor] = {}


@functools.cache
def describe(device: torch.device) -> tuple[str, int]:
    """The architecture's name and the number of multiprocessors."""
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return properties.gcnArchName.split(":")[0], properties.multi_processor_count
    return f"sm_{properties.major}{properties.minor}", properties.multi_processor_count


def _address_table(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    addresses, device = tuple(tensor.data_ptr() for tensor in tensors), tensors[0].device
    if torch.cuda.is_current_stream_capturing():
        # Capture forbids an upload, and a graph would outlive a cached table. Fills are launches.
        table = torch.empty(len(addresses), dtype=torch.int64, device=device)
        for index, address in enumerate(addresses):
            table[index].fill_(address)
        return table
    if addresses not in _tables:
        if len(_tables) >= _MAX_TABLES:
            del _tables[next(iter(_tables))]
        _tables[addresses] = torch.tensor(addresses, dtype=torch.int64, device=device)
    _tables[addresses].record_stream(torch.cuda.current_stream())
    return _tables[addresses]


class GpuProgram:
    """Triton specialises each launch on first use; later calls go straight to that binary.

    On an NVIDIA GPU the first call also sets `encoded`, which the native driver can replay.
    """

    encoded: bytes | None = None

    def __init__(self, launches: Sequence[Launch], device: torch.device) -> None:
        for launch in launches:
            if max(launch.grid[1:]) > _MAX_OUTER_GRID:
                raise UnsupportedError(f"the grid {launch.grid} is too large for a GPU")
        self._launches = launches
        self._device = device
        self._binaries: list[GpuBinary] = []
        self._pointers = [
            [
                (position, argument)
                for position, argument in enumerate(launch.arguments.values())
                if isinstance(argument, TensorSpec | Scratch | AddressTable)
            ]
            for launch in launches
        ]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        with torch.cuda.device(self._device):
            temporaries: dict[Scratch | AddressTable, torch.Tensor] = {}
            calls = [
                self._bind(index, tensors, temporaries) for index in range(len(self._launches))
            ]
            if not self._binaries:
                # All compile before any runs, so that a failure leaves the tensors untouched.
                self._binaries = list(map(GpuBinary, self._launches, calls))
                self.encoded = self._encode()
            for binary, arguments in zip(self._binaries, calls, strict=True):
                binary.run(*arguments)

    def _encode(self) -> bytes | None:
        encoder = Encoder()
        for launch, binary in zip(self._launches, self._binaries, strict=True):
            plain = binary.plain_launch()
            if plain is None or len(plain.arguments) > MAX_ARGUMENTS:
                return None
            if any(isinstance(argument, AddressTable) for argument in plain.arguments):
                return None  # it needs an upload
            encoder.add(plain.kernel, launch.grid, plain.threads, plain.shared, plain.arguments)
        context = driver.cuda_context()
        # A launch waits when the stream's queue is full.
        return encoder.plan(True, context, self._device.index or 0) if context else None

    def _bind(
        self,
        index: int,
        tensors: Sequence[torch.Tensor],
        temporaries: dict[Scratch | AddressTable, torch.Tensor],
    ) -> list[Any]:
        arguments = list(self._launches[index].arguments.values())
        for position, source in self._pointers[index]:
            if isinstance(source, TensorSpec):
                tensor = tensors[source.slot]
            else:
                if source not in temporaries:
                    temporaries[source] = self._temporary(source, tensors)
                tensor = temporaries[source]
            same = tensor.dtype == source.dtype
            arguments[position] = tensor if same else Pointer(tensor.data_ptr(), source.dtype)
        return arguments

    def _temporary(
        self, source: Scratch | AddressTable, tensors: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        if isinstance(source, Scratch):
            return torch.empty(source.shape, dtype=source.dtype, device=self._device)
        return _address_table(tensors[source.first_slot : source.first_slot + source.count])
