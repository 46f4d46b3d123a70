"""A plan's launches, compiled for this CPU and encoded for the driver."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from flagops.errors import KernelError, UnsupportedError
from flagops.lowering import build, triton_api
from flagops.lowering.emit.kernel import lower
from flagops.runtime import driver
from flagops.runtime.driver.encoding import MAX_ARGUMENTS, Encoder, word
from flagops.runtime.plan import AddressTable, Launch, Scratch
from flagops.runtime.spec import TensorSpec

_SERIAL, _EVEN_SHARES, _ON_DEMAND = range(3)
# Waking a second thread costs about as much as streaming this many elements.
_THREADED_WORK = 24_000

_VIOLATIONS = {
    1: "is out of bounds",
    2: "writes one address from two lanes",
    3: "writes an address that another program wrote",
    4: "touches an address that one program reads and another writes",
}


@dataclass(frozen=True)
class _Kernel:
    library: ctypes.CDLL
    address: int
    sites: list[str]


_kernels: dict[tuple[triton_api.Specialisation, bool], _Kernel | UnsupportedError] = {}
_checker_lock = threading.Lock()


@functools.cache
def _checker() -> ctypes.CDLL:
    return build.support_library("checker")


def _build(specialisation: triton_api.Specialisation, checked: bool) -> _Kernel:
    if checked:
        _checker()
    path = build.library_path(
        specialisation.name,
        f"{specialisation.identity()} {checked}",
        lambda: lower(specialisation.triton_ir(), checked),
    )
    library = ctypes.CDLL(str(path))
    sites = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(library, "sites")))
    address = ctypes.cast(library.run, ctypes.c_void_p).value
    assert address
    return _Kernel(library, address, sites.decode().split("\n"))


def _kernel(specialisation: triton_api.Specialisation, checked: bool) -> _Kernel:
    key = specialisation, checked
    if key not in _kernels:
        try:
            _kernels[key] = _build(*key)
        except UnsupportedError as error:
            _kernels[key] = error  # a server must not pay for the same failed build on each call
    kernel = _kernels[key]
    if isinstance(kernel, UnsupportedError):
        raise type(kernel)(*kernel.args)
    return kernel


def compiled_kernels() -> int:
    """How many kernel specialisations this process has needed."""
    return len(_kernels)


class CpuProgram:
    """Runs launches in order on host tensors."""

    def __init__(self, launches: Sequence[Launch], checked: bool = False) -> None:
        driver.library()
        self._launches = launches
        self._checked = checked
        self._kernels: list[_Kernel] = []
        self._arguments: list[list[Any]] = []
        for launch in launches:
            specialisation, arguments = triton_api.specialise(
                launch.kernel, launch.arguments.values()
            )
            if len(arguments) > MAX_ARGUMENTS:
                raise UnsupportedError(f"{specialisation.name} has over {MAX_ARGUMENTS} arguments")
            self._kernels.append(_kernel(specialisation, checked))
            self._arguments.append(arguments)
        self._encoder = Encoder()
        self.encoded = None if checked else self._encode()

    def _encode(self) -> bytes:
        for launch, kernel, arguments in zip(
            self._launches, self._kernels, self._arguments, strict=True
        ):
            schedule = _ON_DEMAND if launch.uneven else _EVEN_SHARES
            if launch.work < _THREADED_WORK or launch.grid == (1, 1, 1):
                schedule = _SERIAL
            self._encoder.add(kernel.address, launch.grid, schedule, 0, arguments)
        return self._encoder.plan(any(launch.work >= _THREADED_WORK for launch in self._launches))

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        addresses = (ctypes.c_int64 * len(tensors))(*[tensor.data_ptr() for tensor in tensors])
        if self._checked:
            with _checker_lock:
                return self._run_checked(tensors, addresses)
        failure = driver.library().run_plan(self.encoded, addresses)
        if failure < 0:
            raise MemoryError(f"cannot allocate {self._encoder.scratch_bytes} bytes of scratch")
        if failure:
            raise self._failure(failure >> 16, failure & 0xFFFF, tensors)

    def _failure(self, index: int, status: int, tensors: Sequence[torch.Tensor]) -> Exception:
        explain = self._launches[index].explain
        return explain(tensors) if explain else KernelError(self._kernels[index].sites[status - 1])

    def _run_checked(self, tensors: Sequence[torch.Tensor], addresses: ctypes.Array[Any]) -> None:
        """Run each launch on one thread, with the extent of every argument known to the checker."""
        scratch: dict[Scratch, torch.Tensor] = {}

        def extent(argument: Any) -> tuple[int, int]:
            if isinstance(argument, TensorSpec):
                return _extent(tensors[argument.slot])
            if isinstance(argument, AddressTable):
                first = ctypes.addressof(addresses) + 8 * argument.first_slot
                return first, first + 8 * argument.count
            if isinstance(argument, Scratch):
                # All ones is NaN or -1, so that reading before writing shows in the result.
                garbage = torch.full((argument.nbytes,), 255, dtype=torch.uint8, device="cpu")
                return _extent(scratch.setdefault(argument, garbage))
            return word(argument), 0

        for index, (launch, kernel) in enumerate(zip(self._launches, self._kernels, strict=True)):
            own = [extent(argument) for argument in self._arguments[index]]
            every = map(_extent, (*tensors, *scratch.values()))
            extents = _words([edge for pair in (*own, *every) for edge in pair])
            counts = map(ctypes.c_int64, (len(own), len(extents) // 2))
            _checker().flagops_check_launch(extents, *counts)
            x, y, z = launch.grid
            values = _words([first for first, _ in own])
            span = map(ctypes.c_int64, (0, x * y * z))
            if status := kernel.library.run(values, _words(launch.grid), *span):
                if violation := ctypes.c_int64.in_dll(_checker(), "flagops_violation").value:
                    raise KernelError(f"{kernel.sites[status - 1]} {_VIOLATIONS[violation]}")
                raise self._failure(index, status, tensors)


def _words(values: Sequence[int]) -> ctypes.Array[Any]:
    return (ctypes.c_int64 * len(values))(*values)


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize * (
        tensor.numel() > 0
    )
