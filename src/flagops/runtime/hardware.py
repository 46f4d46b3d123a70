"""Names for the devices of this machine, as reports and tuned configs record them."""

import platform
import re
from pathlib import Path

import torch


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
