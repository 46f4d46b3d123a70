"""Quantised models in vLLM on a CPU: checkpoints by hooks, and `--quantization` by name.

Each format has a hook and a module of its own, which loads only when it is asked for. So a name
that vLLM has moved costs one format.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from flagops.patch import functions
from flagops.patch.calls import Request, Skip
from flagops.vllm import installed, layers, products

_KERNELS = "vllm.model_executor.kernels.linear"
_METHODS = "vllm.model_executor.layers.quantization"
_GPTQ = "gptq", "auto_gptq", "gptq_marlin"


def _ours(request: Request, name: str) -> Any:
    if "cpu" not in request.devices or not installed.runs_on_cpu():
        raise Skip("quantised checkpoints are served in engines on a CPU")
    return functions.value(f"{__name__}.{name}")


def _serve(request: Request, ours: type, undo: ExitStack) -> None:
    op, has_amx = request.op, functions.value(f"{__name__}.held:has_amx_kernels")
    # One cache may serve several CPUs.
    layers.mark_cache_key(lambda: f"{ours.__name__} {op.name}{op.schema.text} {has_amx()}", undo)
    products.route(op.name, request.wrap(op, None, op.reference), undo)


def _go_first(request: Request, kernel: str, table: str, undo: ExitStack) -> None:
    """vLLM takes the first of a list that can serve, and `register_linear_kernel` only appends."""
    lists, cpu = (
        functions.value(f"{_KERNELS}:{table}"),
        functions.value("vllm.platforms:PlatformEnum.CPU"),
    )
    ours = _ours(request, kernel)
    _serve(request, ours, undo)
    lists.setdefault(cpu, []).insert(0, ours)
    undo.callback(lists[cpu].remove, ours)


def weight_only(request: Request, undo: ExitStack) -> None:
    """AWQ and compressed-tensors' W4A16 and W8A16, in models that are built from now on."""
    _go_first(request, "kernels:FlagopsWeightOnlyKernel", "_POSSIBLE_KERNELS", undo)


def w8a8_int8(request: Request, undo: ExitStack) -> None:
    _go_first(request, "int8:FlagopsInt8Kernel", "_POSSIBLE_INT8_KERNELS", undo)


def w8a8_fp8(request: Request, undo: ExitStack) -> None:
    _go_first(request, "fp8:FlagopsFp8Kernel", "_POSSIBLE_FP8_KERNELS", undo)


def gptq_reader(request: Request, undo: ExitStack) -> None:
    """The registry has no undo, so vLLM's reader is registered again. Another plugin's stays."""
    register = functions.value(f"{_METHODS}:register_quantization_config")
    registered = functions.value(f"{_METHODS}:get_quantization_config")
    stock = functions.value(f"{_METHODS}.auto_gptq:AutoGPTQConfig")
    ours = _ours(request, "gptq:GptqConfig")
    names = [name for name in _GPTQ if registered(name) is stock]
    _serve(request, ours, undo)
    for name in names:
        register(name)(ours)
        undo.callback(register(name), stock)


def register_names() -> None:
    """Lets `--quantization` name ours. It patches nothing, and imports what vLLM itself will."""
    register = functions.value(f"{_METHODS}:register_quantization_config")
    for config in functions.value(f"{__name__}.names:CONFIGS"):
        register(config.get_name())(config)
