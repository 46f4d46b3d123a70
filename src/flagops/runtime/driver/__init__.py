"""The native driver, which replays the plan of a repeated signature on a CPU or an NVIDIA GPU."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from flagops.errors import UnsupportedError
from flagops.lowering import build

_HERE = Path(__file__).parent
_TORCH = Path(torch.__file__).parent / "lib"


@functools.cache
def library() -> ctypes.CDLL:
    """The driver. Raises UnsupportedError, with the reason, if this host cannot build it."""
    sources = {path.name: path.read_text() for path in sorted(_HERE.glob("*.[ch]"))}
    flags = f"-I{_HERE}", f"-L{_TORCH}", "-ltorch_cpu", f"-Wl,-rpath,{_TORCH}"
    try:
        path = build.library_path("driver", repr(sources), lambda: sources["replay.c"], *flags)
        driver = ctypes.CDLL(str(path))
    except OSError as error:
        raise UnsupportedError(f"cannot load the CPU kernel driver: {error}") from error
    driver.run_plan.argtypes = (ctypes.c_char_p, ctypes.c_void_p)
    driver.run_plan.restype = ctypes.c_int64
    return driver


def _cuda_functions() -> list[Any]:
    """In the order of the table in cuda.h."""
    cuda, shims = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(str(_TORCH / "libtorch_cuda.so"))
    return [
        cuda.cuCtxGetCurrent,
        shims.aoti_torch_get_current_cuda_stream,
        cuda.cuLaunchKernel,
        shims.aoti_torch_empty_strided,
    ]


@functools.cache
def _link_cuda() -> Any:
    """Returns the function that tells the current context, or None if CUDA is out of reach."""
    try:
        functions = _cuda_functions()
        table = (ctypes.c_void_p * len(functions)).in_dll(library(), "cuda")
    except (OSError, AttributeError, UnsupportedError):
        return None
    table[:] = [ctypes.cast(function, ctypes.c_void_p) for function in functions]
    return functions[0]


def cuda_context() -> int:
    """This thread's CUDA context, or 0 if the driver cannot launch in one."""
    context, current = ctypes.c_int64(), _link_cuda()
    return context.value if current and not current(ctypes.byref(context)) else 0


def _handle_offset() -> int | None:
    """Where a tensor object keeps the pointer that torch's C interface takes the address of."""
    with torch._C._DisableTorchDispatch():  # noqa: SLF001 (torch's only way out of a trace)
        probe = torch.empty(0, device="cpu")
    handle = probe._cdata  # noqa: SLF001 (torch shows the pointer nowhere else)
    size = torch._C.TensorBase.__basicsize__  # noqa: SLF001 (nor the C struct that holds it)
    for offset in range(0, size, 8):
        if ctypes.c_void_p.from_address(id(probe) + offset).value == handle:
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
