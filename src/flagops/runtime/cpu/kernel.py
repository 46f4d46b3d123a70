"""One kernel, built for this CPU and loaded: a registry op's, or anyone's."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence

import torch

from flagops.errors import KernelError
from flagops.lowering import build
from flagops.lowering.emit.kernel import lower
from flagops.runtime import driver
from flagops.runtime.driver.encoding import Encoder
from flagops.runtime.tensors import byte_span

SERIAL, EVEN_SHARES, ON_DEMAND = range(3)  # how programs go to threads, as in cpu.h
NO_STACK = 0xFFFF
Extent = tuple[int, int]  # a first byte and the end, or a number's word and 0
_LEAST_STACK = 64 << 10  # twice the tiles and this cover padding, spills and the dots' own buffers
_VIOLATIONS = {
    1: "is out of bounds",
    2: "writes one address from two lanes",
    3: "writes an address that another program wrote",
    4: "touches an address that one program reads and another writes",
}
_checker_lock = threading.Lock()


@functools.cache
def _checker() -> ctypes.CDLL:
    return build.support_library("checker")


def extent(tensor: torch.Tensor) -> Extent:
    return tensor.data_ptr(), tensor.data_ptr() + byte_span(tensor)


class HostKernel:
    """`identity` stands for the IR in the cache. Without `groups`, any two pointers may alias.

    `flags` are for the C compiler.
    """

    def __init__(
        self,
        name: str,
        identity: str,
        triton_ir: Callable[[], str],
        checked: bool,
        groups: Sequence[int] | None = None,
        flags: Sequence[str] = (),
    ) -> None:
        if checked:
            _checker()
        key = f"{identity} {checked} {groups}"
        options = ("-lm", "-O1") if checked else ("-lm",)  # the checker's calls take the time
        self.path = build.library_path(
            name, key, lambda: lower(triton_ir(), checked, groups), *options, *flags
        )
        self._library = library = build.load(self.path)
        sites = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(library, "sites")))
        self._sites, self._is_foreign = sites.decode().split("\n"), groups is None
        self.address = ctypes.cast(library.run, ctypes.c_void_p).value or 0
        self.stack_bytes = 2 * ctypes.c_int64.in_dll(library, "tile_bytes").value + _LEAST_STACK

    def failure(self, status: int) -> KernelError:
        if status == NO_STACK:
            return KernelError(f"cannot allocate {self.stack_bytes} bytes of stack")
        return KernelError(self._sites[status - 1])

    def run_checked(
        self, grid: Sequence[int], arguments: Sequence[Extent], memory: Sequence[Extent]
    ) -> int:
        """Runs on one thread, and raises if the checker objects. Returns an assertion's status."""
        edges = [edge for pair in (*arguments, *memory) for edge in pair]
        extents = (ctypes.c_int64 * len(edges))(*edges)
        counts = map(ctypes.c_int64, (len(arguments), len(edges) // 2, self._is_foreign))
        encoder = Encoder()
        encoder.add(self.address, grid, SERIAL, self.stack_bytes, [word for word, _ in arguments])
        with _checker_lock:
            _checker().flagops_check_launch(extents, *counts)
            status = driver.library().run_plan(encoder.plan(False), None)
            if violation := ctypes.c_int64.in_dll(_checker(), "flagops_violation").value:
                raise KernelError(f"{self._sites[status - 1]} {_VIOLATIONS[violation]}")
        return status
