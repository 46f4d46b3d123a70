"""This machine's devices: their names in reports and tuned configs, and our share of the CPU."""

import math
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

import torch

_CGROUP = Path("/sys/fs/cgroup")
_QUOTAS = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # versions 2 and 1


def usable_cpus() -> int:
    """Within the process's affinity, and its container's quota."""
    count = len(os.sched_getaffinity(0))
    for names in _QUOTAS:
        with suppress(OSError, ValueError):  # no such version, or "max"
            quota, period = map(int, " ".join((_CGROUP / x).read_text() for x in names).split())
            if quota > 0:
                count = min(count, math.ceil(quota / period))
    return count


def fit_threads() -> None:
    """torch ignores a quota, under which threads that wait for each other use up their time."""
    if not os.environ.get("OMP_NUM_THREADS") and torch.get_num_threads() > (most := usable_cpus()):
        torch.set_num_threads(most)


def name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{model[1] if model else platform.machine()} ({capability})"


def names() -> list[str]:
    """The CPU and each GPU. GPUs are asked through NVML if possible: CUDA breaks a fork."""
    found = [name(torch.device("cpu"))]
    for index in range(torch.cuda.device_count()):
        try:
            import pynvml

            # Only this knows how CUDA_VISIBLE_DEVICES maps to NVML's numbers.
            handle = torch.cuda._get_pynvml_handler(index)  # noqa: SLF001
            found.append(pynvml.nvmlDeviceGetName(handle))
        except Exception:  # no NVML, or not NVIDIA's GPU
            found.append(name(torch.device("cuda", index)))
    return found
