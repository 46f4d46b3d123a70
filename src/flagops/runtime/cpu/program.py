"""A plan's launches, compiled for this CPU and encoded for the driver."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import torch

from flagops.errors import UnsupportedError
from flagops.lowering import build, triton_api
from flagops.runtime import driver
from flagops.runtime.cpu.kernel import EVEN_SHARES, NO_STACK, ON_DEMAND, SERIAL, HostKernel, extent
from flagops.runtime.driver.encoding import Encoder, check_argument_count, word
from flagops.runtime.plan import AddressTable, Launch, Scratch
from flagops.runtime.recording import Encoded
from flagops.runtime.spec import TensorSpec

# Waking a second thread costs about as much as streaming this many elements.
_THREADED_WORK = 24_000


class _Refusal(NamedTuple):
    error: UnsupportedError
    until: float


_Key = tuple[triton_api.Specialisation, bool, tuple[int, ...]]  # checked; the arguments' groups
_kernels: dict[_Key, HostKernel] = {}
_refusals: dict[_Key, _Refusal] = {}  # a server must not pay for a failed build on each call
_started: set[_Key] = set()


def _build(
    specialisation: triton_api.Specialisation, checked: bool, groups: tuple[int, ...]
) -> HostKernel:
    identity, triton_ir = specialisation.identity(), specialisation.triton_ir
    is_own = specialisation.kernel.__module__.startswith("flagops.kernels.")  # see floats.h
    flags = ["-DOWN_KERNEL"] if is_own else []
    return HostKernel(specialisation.name, identity, triton_ir, checked, groups, flags)


def _kernel(key: _Key) -> HostKernel:
    if key not in _kernels:
        if (refusal := _refusals.get(key)) and time.monotonic() < refusal.until:
            raise type(refusal.error)(*refusal.error.args)
        started = time.monotonic()
        try:
            _kernels[key] = _build(*key)
        except UnsupportedError as error:
            # A cause that may pass is tried again: at once, and then in a hundredth of the time.
            pause = 100 * (time.monotonic() - started) if refusal else 0
            until = started + pause if isinstance(error, build.BuildError) else math.inf
            _refusals[key] = _Refusal(type(error)(*error.args), until)
            raise
    return _kernels[key]


def _groups(arguments: Sequence[Any], shared: Mapping[int, int]) -> tuple[int, ...]:
    """For each argument, the first one that may share its memory."""

    def owner(argument: Any) -> object:
        if isinstance(argument, TensorSpec):
            return shared.get(argument.slot, argument.slot)
        return argument if isinstance(argument, Scratch) else object()

    owners = list(map(owner, arguments))
    return tuple(map(owners.index, owners))


def _specialised(
    launch: Launch, checked: bool, shared: Mapping[int, int]
) -> tuple[_Key, list[Any]]:
    specialisation, arguments = triton_api.specialise(launch.kernel, launch.arguments.values())
    check_argument_count(specialisation.name, len(arguments))
    return (specialisation, checked, _groups(arguments, shared)), arguments


def start_builds(
    pool: Executor, launches: Sequence[Launch], checked: bool, shared: Mapping[int, int]
) -> None:
    driver.library()
    for launch in launches:
        key, _ = _specialised(launch, checked, shared)
        if key not in _kernels and key not in _started:
            _started.add(key)
            pool.submit(_kernel, key)


def compiled_kernels() -> int:
    """How many kernel specialisations this process has needed."""
    return len(_kernels)


class CpuProgram:
    """Runs launches in order on host tensors. `shared` groups the slots that share memory."""

    def __init__(
        self, launches: Sequence[Launch], checked: bool = False, shared: Mapping[int, int] = {}
    ) -> None:
        driver.library()
        self._launches = launches
        self._checked = checked
        self._kernels: list[HostKernel] = []
        self._arguments: list[list[Any]] = []
        for launch in launches:
            key, arguments = _specialised(launch, checked, shared)
            self._kernels.append(_kernel(key))
            self._arguments.append(arguments)
        self._encoder = Encoder()
        self.encoded = None if checked else self._encode()
        self.scratch_bytes = self._encoder.scratch_bytes

    def _encode(self) -> bytes:
        for launch, kernel, arguments in zip(
            self._launches, self._kernels, self._arguments, strict=True
        ):
            schedule = ON_DEMAND if launch.uneven else EVEN_SHARES
            if launch.work < _THREADED_WORK or launch.grid == (1, 1, 1):
                schedule = SERIAL
            self._encoder.add(kernel.address, launch.grid, schedule, kernel.stack_bytes, arguments)
        return self._encoder.plan(any(launch.work >= _THREADED_WORK for launch in self._launches))

    def recorded(self) -> Encoded | None:
        return Encoded(self.encoded, self.scratch_bytes, self.failure) if self.encoded else None

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        addresses = (ctypes.c_int64 * len(tensors))(*[tensor.data_ptr() for tensor in tensors])
        if self._checked:
            return self._run_checked(tensors, addresses)
        failure = driver.library().run_plan(self.encoded, addresses)
        if failure < 0:
            raise MemoryError(f"cannot allocate {self.scratch_bytes} bytes of scratch")
        if failure:
            raise self.failure(failure, tensors)

    def failure(self, code: int, tensors: Sequence[torch.Tensor]) -> Exception:
        """What the driver's code for a failed launch means."""
        index, status = divmod(code, 1 << 16)
        if (explain := self._launches[index].explain) and status != NO_STACK:
            return explain(tensors)
        return self._kernels[index].failure(status)

    def _run_checked(self, tensors: Sequence[torch.Tensor], addresses: ctypes.Array[Any]) -> None:
        """Run each launch on one thread, with the extent of every argument known to the checker."""
        scratch: dict[Scratch, torch.Tensor] = {}

        def own_extent(argument: Any) -> tuple[int, int]:
            if isinstance(argument, TensorSpec):
                return extent(tensors[argument.slot])
            if isinstance(argument, AddressTable):
                first = ctypes.addressof(addresses) + 8 * argument.first_slot
                return first, first + 8 * argument.count
            if isinstance(argument, Scratch):
                # All ones is NaN or -1, so that reading before writing shows in the result.
                garbage = torch.full((argument.nbytes,), 255, dtype=torch.uint8, device="cpu")
                return extent(scratch.setdefault(argument, garbage))
            return word(argument), 0

        for index, (launch, kernel) in enumerate(zip(self._launches, self._kernels, strict=True)):
            own = [own_extent(argument) for argument in self._arguments[index]]
            every = map(extent, (*tensors, *scratch.values()))
            if status := kernel.run_checked(launch.grid, own, list(every)):
                raise self.failure(index << 16 | status, tensors)
