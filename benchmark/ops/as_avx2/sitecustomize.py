"""With this folder on PYTHONPATH, flagops, torch and vLLM act as on a CPU without AVX-512."""

import importlib
import os
from typing import Any

os.environ.update(
    ONEDNN_MAX_CPU_ISA="AVX2",
    ATEN_CPU_CAPABILITY="avx2",
    MKL_ENABLE_INSTRUCTIONS="AVX2",
    FLAGOPS_CFLAGS="-march=x86-64-v3",
)
cpu: Any = importlib.import_module("torch.cpu")  # only now: torch reads those as it loads
cpu._is_avx512_supported = cpu._is_avx512_bf16_supported = lambda: False  # vLLM chooses by these
