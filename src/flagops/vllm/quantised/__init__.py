"""Quantised models in vLLM on a CPU: checkpoints by hooks, and `--quantization` by name.

The modules that extend vLLM's classes load only when a hook or a name asks for them.
"""

from __future__ import annotations

import importlib
from collections.abc import MutableMapping
from contextlib import ExitStack, suppress
from typing import Any

from flagops.patch import functions
from flagops.patch.calls import Request, Skip
from flagops.vllm import engine, layers, products

_KERNELS = "vllm.model_executor.kernels.linear"
_METHODS = "vllm.model_executor.layers.quantization"


def _value(name: str) -> Any:
    return getattr(*functions.find(name))


def _put(table: MutableMapping[Any, Any], key: Any, value: Any, undo: ExitStack) -> None:
    if key in table:
        undo.callback(table.__setitem__, key, table[key])
    else:
        undo.callback(table.pop, key)
    table[key] = value


def _go_first(request: Request, kernels: dict[str, str], undo: ExitStack) -> None:
    """Puts each of our classes at the head of a list, from which vLLM takes the first that can."""
    tables = {name: _value(f"{_KERNELS}:{table}") for name, table in kernels.items()}
    if "cpu" not in request.devices or not engine.runs_on_cpu():
        raise Skip("quantised checkpoints are served in engines on a CPU")
    cpu, op = _value("vllm.platforms:PlatformEnum.CPU"), request.op
    ours = {name: _value(f"{__name__}.kernels:{name}") for name in kernels}
    has_amx = _value(f"{__name__}.kernels:has_amx_kernels")  # one cache may serve several CPUs
    layers.mark_cache_key(lambda: f"quantised {op.name}{op.schema.text} {has_amx()}", undo)
    for name, table in tables.items():
        _put(table, cpu, [ours[name], *table.get(cpu, ())], undo)
    products.route(op.name, request.wrap(op, None, op.reference), undo)


def weight_only(request: Request, undo: ExitStack) -> None:
    """AWQ, GPTQ and compressed-tensors' W4A16 and W8A16, in models that are built from now on."""
    configs = _value(f"{_METHODS}:_CUSTOMIZED_METHOD_TO_QUANT_CONFIG")
    with ExitStack() as both:
        _go_first(request, {"FlagopsWeightOnlyKernel": "_POSSIBLE_KERNELS"}, both)
        for name in {"gptq", "auto_gptq", "gptq_marlin"} - set(configs):
            _put(configs, name, _value(f"{__name__}.gptq:GptqConfig"), both)
        undo.enter_context(both.pop_all())


def scaled(request: Request, undo: ExitStack) -> None:
    """W8A8, in models that are built from now on."""
    lists = {
        "FlagopsInt8Kernel": "_POSSIBLE_INT8_KERNELS",
        "FlagopsFp8Kernel": "_POSSIBLE_FP8_KERNELS",
    }
    _go_first(request, lists, undo)


def register_names() -> None:
    """Lets `--quantization` name ours. It patches nothing, and imports what vLLM itself will."""
    with suppress(Skip):
        register = _value(f"{_METHODS}:register_quantization_config")
        known = _value(f"{_METHODS}:QUANTIZATION_METHODS")
        for config in importlib.import_module(f"{__name__}.names").CONFIGS:
            if config.get_name() not in known:
                register(config.get_name())(config)
