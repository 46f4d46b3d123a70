"""The Python side of `c/driver.c`."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from flagops._errors import UnsupportedError
from flagops.runtime.cpu import build


@functools.cache
def library() -> ctypes.CDLL:
    """The driver. Raises UnsupportedError, with the reason, if this host cannot run CPU kernels."""
    folder = Path(torch.__file__).parent / "lib"
    try:
        driver = build.support_library(
            "driver", f"-L{folder}", "-ltorch_cpu", f"-Wl,-rpath,{folder}"
        )
    except OSError as error:
        raise UnsupportedError(f"cannot load the CPU kernel driver: {error}") from error
    driver.run_plan.argtypes = (ctypes.c_char_p, ctypes.c_void_p)
    driver.run_plan.restype = ctypes.c_int64
    return driver


def _handle_offset() -> int | None:
    """Where a tensor object keeps the pointer that torch's C interface takes the address of."""
    with torch._C._DisableTorchDispatch():
        probe = torch.empty(0, device="cpu")
    for offset in range(0, torch._C.TensorBase.__basicsize__, 8):
        if ctypes.c_void_p.from_address(id(probe) + offset).value == probe._cdata:
            return offset
    return None


@functools.cache
def _replay_factory() -> Callable[[object], Callable[..., None]] | None:
    if (offset := _handle_offset()) is None:
        return None
    objects = (None, True, torch.Tensor, torch.nn.Parameter, bool, int, float, str, list)
    (ctypes.c_int64 * (len(objects) + 1)).in_dll(library(), "python")[:] = [
        *map(id, objects),
        offset,
    ]
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("make_replay", library()))


def make_replay(
    plans: dict[bytes, bytes],
    on_miss: Callable[[bytes | None, tuple[Any, ...]], None],
    counter: ctypes.c_int64,
) -> Callable[..., None] | None:
    """A native function that runs the plan stored for its arguments' signature, and counts it."""
    factory = _replay_factory()
    return factory((plans, on_miss, ctypes.addressof(counter), counter)) if factory else None
