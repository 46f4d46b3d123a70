"""Refuses a checkpoint that lacks a quantised layer's tensor, which vLLM would leave blank."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from flagops.errors import FileFormatError
from flagops.patch import functions
from flagops.runtime.spec import dtype_name

_NEEDED = {
    *("weight", "weight_packed", "qweight", "bias"),
    *("scales", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"),
    *("qzeros", "weight_zero_point", "input_scale", "input_zero_point"),
}
Parts = dict[str, set[Any]]  # that have come of each tensor, by vLLM's names. None is all of them.


def _noting(
    name: str, come: Parts, load: Callable[..., Any], param: Any, *given: Any, **named: Any
) -> Any:
    _, part, *_ = *given, *named.values(), None
    come.setdefault(name, set()).update(part if isinstance(part, tuple) else [part])
    return load(param, *given, **named)


def _plain(name: str, load: Callable[..., Any], param: Any, x: Tensor, *part: Any, **k: Any) -> Any:
    """Some models drop scales that they have no place for, and would take codes for weights."""
    if x.dtype.itemsize == 1 < param.dtype.itemsize:
        raise FileFormatError(
            f"{name}: expected a plain weight, since the config does not quantise this layer, got "
            f"{dtype_name(x.dtype)}"
        )
    return load(param, x, *part, **k)


def _watch(param: Any, watcher: Callable[..., Any], undo: ExitStack) -> None:
    if load := getattr(param, "weight_loader", None):
        undo.callback(setattr, param, "weight_loader", load)
        param.weight_loader = functools.wraps(load)(functools.partial(watcher, load))


def _needed(layer: Any) -> Iterator[tuple[str, Any]]:
    """Of a layer that we multiply."""
    reader = getattr(layer, "scheme", layer.quant_method)
    is_ours = type(getattr(reader, "kernel", reader)).__module__.startswith(__package__)
    for key, param in layer.named_parameters(recurse=False) if is_ours else ():
        if key in _NEEDED and param.numel() and not getattr(param, "flagops_is_unused", False):
            yield key, param


def _load(original: Callable[..., None], loader: Any, model: Any, model_config: Any) -> None:
    if model_config.quantization in (None, "quark"):  # which has tensors that may be absent
        return original(loader, model, model_config)
    linear = functions.value("vllm.model_executor.layers:linear")
    come: Parts = {}
    counts: dict[str, int] = {}  # of the parts that must come
    reported: list[Any] = []

    def report(load: Callable[..., Any], *given: Any, **named: Any) -> Any:
        reported.append(load(*given, **named))
        return reported[-1]

    with ExitStack() as undo:
        for prefix, layer in model.named_modules():
            if not isinstance(layer, linear.LinearBase):
                continue
            if isinstance(layer.quant_method, linear.UnquantizedLinearMethod):
                _watch(layer.weight, functools.partial(_plain, f"{prefix}.weight"), undo)
            sizes = getattr(layer, "output_partition_sizes", [1])
            for key, param in _needed(layer):
                name = f"{prefix}.{key}"
                counts[name] = sum(map(bool, sizes)) - bool(getattr(layer, "padding_size", 0))
                _watch(param, functools.partial(_noting, name, come), undo)
        functions.wrap(model, "load_weights", report, undo)
        original(loader, model, model_config)
    # A model may write a tensor past its loader. It then names it, or else names none at all.
    written = {name for names in reported for name in (counts if names is None else names)}
    for name, count in counts.items():
        parts = come.get(name, {None} if name in written else set())
        if None not in parts and len(parts) < count:
            got = f"it only for {sorted(parts)} of the {count} layers that vLLM fuses there"
            raise FileFormatError(
                f"{name}: expected this tensor in the checkpoint, got {got if parts else 'none'}"
            )


def hook(undo: ExitStack) -> None:
    place = functions.find("vllm.model_executor.model_loader:DefaultModelLoader.load_weights")
    functions.wrap(*place, _load, undo)
