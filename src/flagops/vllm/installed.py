"""Facts about the installed vLLM."""

from __future__ import annotations

import importlib.util
import os
import platform
import sys
from typing import Any

import torch

from flagops.patch.calls import logger

_has_extension = False


def is_installed() -> bool:
    return sys.modules.get("vllm") is not None or importlib.util.find_spec("vllm") is not None


def is_among(releases: str) -> bool:
    import vllm
    from packaging.specifiers import SpecifierSet  # vLLM requires it

    return SpecifierSet(releases).contains(vllm.__version__, prereleases=True)


def load_extension() -> None:
    """Have vLLM register its ops now. Loading later would replace our overrides, or abort.

    Nothing of ours may be defined in its namespaces at this point.
    """
    global _has_extension
    if _has_extension or not is_installed():
        return
    try:
        _platform().import_kernels()
        if not device_type():
            logger.warning(
                "flagops: vLLM finds no device. To run it on the CPU, start with FLAGOPS_TRITON=1."
            )
    except Exception as error:  # a build for other hardware may raise anything
        logger.warning("flagops: vLLM's extension did not load: %s", error)
    schemas = torch._C._jit_get_all_schemas()  # noqa: SLF001 (torch lists its ops nowhere else)
    _has_extension = any(schema.name.startswith("_C::") for schema in schemas)


def has_extension() -> bool:
    return _has_extension


def _platform() -> Any:
    from vllm.platforms import current_platform

    return current_platform


def device_type() -> str:
    """What vLLM will run on, or "" if it finds nothing. It raises whatever importing vLLM does."""
    return _platform().device_type


def runs_on_cpu() -> bool:
    return _platform().is_cpu()


def has_our_platform() -> bool:
    """Whether this is the GPU wheel, on a CPU."""
    return type(_platform()).__module__ == "flagops.vllm.cpu.platform"


def has_amx_kernels() -> bool:
    """The official wheel has none, whatever the CPU."""
    return not has_our_platform() and torch.cpu._is_amx_tile_supported()  # noqa: SLF001 (as vLLM asks)


def has_better_kernel(op: str) -> bool:
    """Whether vLLM's C++ `op` multiplies integers with instructions that we do not use."""
    is_foreign = torch.cpu.get_capabilities()["architecture"] != "x86_64"
    return has_amx_kernels() or (is_foreign and hasattr(torch.ops._C, op))  # noqa: SLF001 (vLLM's)


def has_more_kernels() -> bool:
    """vLLM's CPU builds multiply more formats with AMX, with zentorch, and off x86."""
    is_plain = platform.machine() == "x86_64" and not importlib.util.find_spec("zentorch")
    return has_amx_kernels() or not (is_plain or has_our_platform())


def is_eager(config: Any) -> bool:
    """Whether an engine runs its model without torch.compile, recorded or not."""
    return bool(config and config.model_config and config.compilation_config.mode == 0)


def attention_layers(config: Any) -> list[Any]:
    """Those of a worker's loaded model."""
    layers = config.compilation_config.static_forward_context.values()
    return [layer for layer in layers if hasattr(getattr(layer, "impl", None), "head_size")]


def allows_plugin() -> bool:
    """Whether vLLM's processes will load our plugin."""
    allowed = os.environ.get("VLLM_PLUGINS")
    return allowed is None or "flagops" in allowed.split(",")


def wants_invariance() -> str:
    setting = "VLLM_BATCH_INVARIANT"
    return setting if os.environ.get(setting, "").strip().strip("0") else ""
