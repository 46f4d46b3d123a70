"""Gets the addresses of a list argument's tensors onto a GPU."""

import copy
import functools
from collections.abc import Iterator, Sequence

import torch
import triton
import triton.language as tl

from flagops.runtime.plan import AddressTable, Launch, Scratch, ceil_div
from flagops.runtime.spec import TensorSpec

_ADDRESSES = 64  # per launch


@triton.jit
def _list_addresses_kernel(table_ptr, first, tensors):  # type: ignore[no-untyped-def]
    """Addresses arrive as arguments, since an upload would wait, and a graph cannot hold one."""
    for index in tl.static_range(len(tensors)):
        tl.store(table_ptr + first + index, tensors[index].to(tl.int64))


def with_tables(launches: Sequence[Launch], device: torch.device) -> Iterator[Launch]:
    """Each table of addresses becomes scratch memory, and launches that fill it."""
    tables: dict[AddressTable, Scratch] = {}
    fill = functools.partial(Launch, _list_addresses_kernel, (1,), num_warps=1)
    for launch in map(copy.copy, launches):
        launch.arguments = dict(launch.arguments)
        for name, wanted in launch.arguments.items():
            if not isinstance(wanted, AddressTable):
                continue
            if wanted not in tables:
                size = ceil_div(wanted.count, _ADDRESSES) * _ADDRESSES
                table = tables[wanted] = Scratch(torch.int64, (size,))
                slots = [wanted.first_slot + min(n, wanted.count - 1) for n in range(size)]
                specs = tuple(TensorSpec(name, slot, torch.uint8, (), (), device) for slot in slots)
                for first in range(0, size, _ADDRESSES):
                    part = specs[first : first + _ADDRESSES]
                    yield fill(table=table, first=first, tensors=part)
            launch.arguments[name] = tables[wanted]
        yield launch
