"""Triton's driver for the CPU: active under FLAGOPS_TRITON, or inside `flagops.on_cpu()`."""

from __future__ import annotations

import os
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.driver import DriverBase

from flagops_triton import compiler, is_asked_for

# What NVIDIA's and AMD's drivers report. Launchers divide by these, so none is zero.
_PROPERTIES = {
    **{"max_shared_mem": compiler.SHARED_BYTES, "max_num_regs": 1 << 16, "warpSize": 1},
    **{"max_threads_per_sm": 1 << 11, "arch": "cpu"},
    **{"sm_clock_rate": 3_000_000, "mem_clock_rate": 3_000_000, "mem_bus_width": 64},  # nominal
}


class _Utilities:
    def get_device_properties(self, device: object) -> dict[str, Any]:
        import torch

        return _PROPERTIES | {"multiprocessor_count": torch.get_num_threads()}

    def load_binary(self, name: str, binary: bytes, *_: Any) -> tuple[Any, Any, int, int, int]:
        """A module, a function, its registers and spills, and the most threads of a program."""
        from flagops.lowering import triton_api
        from flagops.runtime.cpu import triton_launch

        triton_api.spare_our_kernels()
        return triton_api.MODULE, triton_launch.Kernel(name, binary.decode()), 1, 0, 1


class _Event:
    """For `triton.testing.do_bench`."""

    def __init__(self, **_: Any) -> None:
        self.seconds = 0.0

    def record(self) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: _Event) -> float:
        return 1e3 * (end.seconds - self.seconds)


def _milliseconds(call: Callable[[], Any], *, quantiles: Sequence[float], **_: Any) -> list[float]:
    """Unless tuning is asked for, all configs tie: the first wins, and only it is built."""
    if os.environ.get("FLAGOPS_TRITON_TUNE") != "1":
        return [1.0] * len(quantiles)
    times = timeit.repeat(call, repeat=6, number=1)[1:]  # the first builds
    return [1e3 * statistics.median(times)] * len(quantiles)


class _Alias(DriverBase):
    """The driver under the name "cpu": torch tests for this class, and Triton never chooses it."""

    @classmethod
    def is_active(cls) -> bool:
        return False


class Driver(_Alias):
    utils = _Utilities()

    def __init__(self) -> None:
        from flagops.runtime.cpu import triton_launch

        triton_launch.hide_from_dynamo()
        # torch asks for a back end by this name. Ours has it only while it drives.
        triton.backends.backends.setdefault("cpu", triton.backends.Backend(compiler.Alias, _Alias))

    @classmethod
    def is_active(cls) -> bool:
        return is_asked_for()

    @staticmethod
    def launcher_cls(source: Any, metadata: Any) -> Callable[..., None]:
        from flagops.runtime.cpu import triton_launch

        return triton_launch.launcher(metadata.name, source.signature)

    def get_current_target(self) -> Any:
        return compiler.TARGET

    def get_current_device(self) -> str:
        return "cpu"  # Triton keeps kernels by device, and numbers the GPUs

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cpu")

    def get_benchmarker(self) -> Callable[..., list[float]]:
        return _milliseconds

    def get_device_interface(self) -> Any:
        return SimpleNamespace(Event=_Event, synchronize=lambda: None)

    def get_empty_cache_for_benchmark(self) -> None:
        """A CPU's caches are left warm."""

    def clear_cache(self, cache: None) -> None:
        """Likewise."""

    def map_python_to_cpp_type(self, ty: str) -> str:
        raise NotImplementedError("flagops writes no launchers in C++")
