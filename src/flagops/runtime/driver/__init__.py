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
from flagops.runtime import tensors

_HERE = Path(__file__).parent
_TORCH = Path(torch.__file__).parent / "lib"
_TORCH_SYMBOLS = (  # those of replay.c that are in no stable interface
    "_ZN3c104impl26raw_local_dispatch_key_setE",
    "_ZN3c108GradMode10is_enabledEv",
    "_ZNK3c1010TensorImpl13requires_gradEv",
    "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
)
_KEYS_WITHIN = 176  # bytes: the least that a TensorImpl has


@functools.cache
def library() -> ctypes.CDLL:
    """The driver. Raises UnsupportedError, with the reason, if this host cannot build it."""
    sources = {path.name: path.read_text() for path in sorted(_HERE.glob("*.[ch]"))}
    flags = f"-I{_HERE}", f"-L{_TORCH}", "-ltorch_cpu", "-pthread", f"-Wl,-rpath,{_TORCH}"
    path = build.library_path("driver", repr(sources), lambda: sources["replay.c"], *flags)
    driver = build.load(path)
    driver.run_plan.argtypes = (ctypes.c_char_p, ctypes.c_void_p)
    driver.run_calls.argtypes = (ctypes.c_void_p, ctypes.c_int64) * 2
    driver.run_plan.restype = driver.run_calls.restype = ctypes.c_int64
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


def _offset(address: int, size: int, word: int) -> int | None:
    words = (ctypes.c_uint64 * (size // 8)).from_address(address)[:]
    return 8 * words.index(word) if words.count(word) == 1 else None


def _offsets() -> tuple[int | None, int | None]:
    """Where a tensor object keeps the pointer that torch's C interface takes the address of, and
    where what that points to keeps its dispatch keys.
    """
    with torch._C._DisableTorchDispatch():  # noqa: SLF001 (torch's only way out of a trace)
        probe = torch.empty(0, device="cpu")
    handle = probe._cdata  # noqa: SLF001 (torch shows the pointer nowhere else)
    size = torch._C.TensorBase.__basicsize__  # noqa: SLF001 (nor the C struct that holds it)
    return _offset(id(probe), size, handle), _offset(handle, _KEYS_WITHIN, tensors.keys_of(probe))


def _version_offset() -> int | None:
    """Where it points to its version counter, which a detached alias shares."""
    probes = []
    with torch._C._DisableTorchDispatch():  # noqa: SLF001 (as above)
        with torch.inference_mode(False):
            probes += [plain := torch.empty(0, device="cpu"), plain.detach()]
        with torch.inference_mode():  # which makes none
            probes.append(torch.empty(0, device="cpu"))
    words = ((ctypes.c_uint64 * 8).from_address(x._cdata)[:] for x in probes)  # noqa: SLF001 (too)
    found = [i for i, (a, b, c) in enumerate(zip(*words, strict=True)) if a == b != c == 0]
    return 8 * found[0] if len(found) == 1 else None


@functools.cache
def _replay_factory() -> Callable[[object], Callable[..., None]] | None:
    offsets = *_offsets(), _version_offset()
    if None in offsets or not all(hasattr(library(), name) for name in _TORCH_SYMBOLS):
        return None
    objects = (None, True, torch.Tensor, torch.nn.Parameter, bool, int, float, str, list)
    keys = tensors.UNUSUAL_KEYS, tensors.TRACING_KEYS, tensors.CUDA_KEY
    words: list[Any] = [*map(id, objects), *offsets, *keys]
    (ctypes.c_int64 * len(words)).in_dll(library(), "python")[:] = words
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("make_replay", library()))


def make_replay(
    plans: dict[bytes, bytes],
    on_miss: Callable[[bytes | None, tuple[Any, ...], int], None],
    counter: ctypes.c_int64,
    writes: bytes,
) -> Callable[..., None] | None:
    """A native function that runs the plan stored for its arguments' signature, and counts it.

    `writes` has a byte for each parameter: whether it is written.
    """
    factory = _replay_factory()
    state = plans, on_miss, ctypes.addressof(counter), writes, counter
    return factory(state) if factory else None
