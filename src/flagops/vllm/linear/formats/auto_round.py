"""AutoRound's integers, which lie as GPTQ's do. On a CPU, vLLM takes only 4 bits with `sym`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from flagops.errors import UnsupportedError
from flagops.patch import functions
from flagops.patch.calls import Request
from flagops.vllm import installed
from flagops.vllm.linear.formats.gptq import FlagopsGptqMethod, GptqConfig


def _choose(
    original: Callable[..., Any], scheme: Any, config: Any, layer: Any, prefix: str, own: Any
) -> Any:
    """`own` has the settings of this layer."""
    widths = (4, 8) if own.is_gptq else (4,)
    if own.bits not in widths:
        wanted = " or ".join(map(str, widths))
        raise UnsupportedError(f"AutoRound: {prefix}: bits: expected {wanted}, got {own.bits}")
    is_theirs = own.bits == 4 and own.sym and installed.has_better_kernel("cpu_gemm_wna16")
    if is_theirs or not own.is_gptq:
        return original(scheme, config, layer, prefix, own)
    settings = {"bits": own.bits, "group_size": own.group_size, "sym": own.sym, "desc_act": False}
    return FlagopsGptqMethod(GptqConfig.from_config(settings))


def offer(request: Request, undo: ExitStack) -> None:
    functions.wrap(*functions.find(request.variants[0].name), _choose, undo)
