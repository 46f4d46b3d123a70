"""Runs a plan's launches with stock Triton, on the tensors' device and its current stream."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from flagops.errors import KernelError, UnsupportedError
from flagops.lowering.triton_gpu import GpuBinary, Pointer
from flagops.runtime import driver
from flagops.runtime.driver.encoding import MAX_ARGUMENTS, Encoder
from flagops.runtime.gpu.address_tables import with_tables
from flagops.runtime.plan import Launch, Scratch
from flagops.runtime.spec import TensorSpec

_MAX_OUTER_GRID = 65_535


@functools.cache
def describe(device: torch.device) -> tuple[str, int]:
    """The architecture's name and the number of multiprocessors."""
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return properties.gcnArchName.split(":")[0], properties.multi_processor_count
    return f"sm_{properties.major}{properties.minor}", properties.multi_processor_count


class GpuProgram:
    """Triton specialises each launch on first use; later calls go straight to that binary.

    On an NVIDIA GPU the first call also sets `encoded`, which the native driver can replay.
    """

    encoded: bytes | None = None

    def __init__(self, launches: Sequence[Launch], device: torch.device) -> None:
        for launch in launches:
            if max(launch.grid[1:]) > _MAX_OUTER_GRID:
                raise UnsupportedError(f"the grid {launch.grid} is too large for a GPU")
        self._launches = list(with_tables(launches, device))
        self._device = device
        self._binaries: list[GpuBinary] = []

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        with torch.cuda.device(self._device):
            calls = self.compiled_for(tensors)
            for binary, arguments in zip(self._binaries, calls, strict=True):
                binary.run(*arguments)

    def compiled_for(self, tensors: Sequence[torch.Tensor]) -> list[list[Any]]:
        """Each launch's arguments. All compile before any runs, so a failure writes nothing."""
        scratch: dict[Scratch, torch.Tensor] = {}

        def bind(x: Any) -> Any:
            if isinstance(x, TensorSpec):
                tensor = tensors[x.slot]
                return tensor if tensor.dtype == x.dtype else Pointer(tensor.data_ptr(), x.dtype)
            if isinstance(x, Scratch) and x not in scratch:
                scratch[x] = torch.empty(x.shape, dtype=x.dtype, device=self._device)
            return scratch[x] if isinstance(x, Scratch) else x

        calls = [launch.bound(bind) for launch in self._launches]
        if not self._binaries:
            self._binaries = [
                GpuBinary(launch.kernel, launch.grid, launch.options, arguments)
                for launch, arguments in zip(self._launches, calls, strict=True)
            ]
            self.encoded = self._encode()
        return calls

    def failure(self, code: int, tensors: Sequence[torch.Tensor]) -> Exception:
        """What the driver's code for a failed launch means."""
        name = self._launches[code >> 16].kernel.__name__
        return KernelError(f"launching {name} failed with CUDA error {code & 0xFFFF}")

    def _encode(self) -> bytes | None:
        encoder = Encoder()
        for launch, binary in zip(self._launches, self._binaries, strict=True):
            plain = binary.plain_launch(list(launch.arguments.values()))
            if plain is None or len(plain.arguments) > MAX_ARGUMENTS:
                return None
            encoder.add(plain.kernel, launch.grid, plain.threads, plain.shared, plain.arguments)
        context = driver.cuda_context()
        # A launch waits when the stream's queue is full.
        return encoder.plan(True, context, self._device.index or 0) if context else None
