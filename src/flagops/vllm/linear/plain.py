"""Linear layers and the output head on a CPU: each gets its product when its weight has loaded.

vLLM then calls `layer.cpu_linear(x, layer.weight, bias)`. A packed weight takes the plain one's
place as `layer.weight`, so it is held once, is an input of graphs, and is refilled by a reload.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from flagops import weights
from flagops.patch import functions, verification
from flagops.patch.calls import Request, Skip
from flagops.runtime.spec import FLOATS, dtype_name
from flagops.vllm import graphs, installed, logger
from flagops.vllm.linear import products, reloading
from flagops.vllm.worker import lifecycle

Dispatch = Callable[[Any, bool], None]  # gives a layer its `cpu_linear`; may it drop the weight?


class Shape(NamedTuple):
    outputs: int
    inputs: int
    dtype: str
    packs: bool


@dataclass
class _Serving:
    """One `enable()`, and whether it took each shape."""

    request: Request
    taken: dict[Shape, bool] = field(default_factory=dict)

    def takes(self, shape: Shape) -> bool:
        self.taken[shape] = self.request.compiled or not original_is_faster(shape)
        return self.taken[shape]

    def left(self) -> list[Shape]:
        return sorted(shape for shape, is_taken in self.taken.items() if not is_taken)


_serving: list[_Serving] = []  # one while the op is enabled
_ours: weakref.WeakKeyDictionary[Any, Shape] = weakref.WeakKeyDictionary()  # by layer
_replacement = ExitStack()  # of vLLM's function by `dispatch`


def _config() -> Any:
    return functions.value("vllm.config:get_current_vllm_config_or_none")()


def _hold(layer: Any, weight: Tensor) -> None:
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    reloading.follow(layer)


def _stand_in(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    """For the original, which cannot read a packed weight."""
    plain = weight if weight.ndim == 2 else weights.unpack(weight, out.shape[1], x.shape[1])
    out.copy_(torch.nn.functional.linear(x, plain, bias))


def _leave(original: Dispatch, layer: Any, remove_weight: bool) -> None:
    """The original may keep a packed copy, and free the weight."""
    weight = layer.weight
    original(layer, remove_weight)
    if layer.weight is not weight:
        reloading.follow(layer)


def _hand_back(original: Dispatch, layer: Any, config: Any) -> None:
    from vllm.config import set_current_vllm_config

    shape = _ours.pop(layer)
    with torch.inference_mode(False), set_current_vllm_config(config) if config else nullcontext():
        if shape.packs:
            _hold(layer, weights.unpack(layer.weight, shape.outputs, shape.inputs).contiguous())
        _leave(original, layer, shape.packs)


class _Copy:
    """A head's table stays as it is, so the head reads a packed copy, as oneDNN would."""

    def __init__(self, table: Tensor) -> None:
        self.renew(table)

    @staticmethod
    def _state_of(table: Tensor) -> tuple[int, int]:
        return table.data_ptr(), 0 if table.is_inference() else table._version  # noqa: SLF001

    def renew(self, table: Tensor) -> None:
        self._packed, self._state = weights.pack(table.detach()), self._state_of(table)

    def of(self, table: Tensor) -> Tensor:
        if self._state != self._state_of(table):
            self.renew(table)
        return self._packed


def _take(original: Dispatch, layer: Any, shape: Shape, name: str) -> None:
    multiply, outputs, config = products.product("linear"), shape.outputs, _config()
    is_eager = installed.is_eager(config)
    stays = shape.packs and not is_eager  # a compiled graph may go on reading the packed weight
    owner, retired = weakref.ref(layer), verification.retired
    copy = _Copy(layer.weight) if is_eager and not shape.packs else None

    def cpu_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if stays or is_compiling() or (_serving and name not in retired):
            return multiply(x, outputs, copy.of(weight) if copy else weight, bias)
        # Only now, since there is no way back, and each `enable()` begins with a `disable()`.
        layer: Any = owner()
        _hand_back(original, layer, config)
        return layer.cpu_linear(x, layer.weight, bias)

    if shape.packs:
        _hold(layer, weights.pack(layer.weight.detach()))
        vars(cpu_linear)["plain_weight"] = lambda packed: weights.unpack(packed, *shape[:2])
    elif copy:
        reloading.follow(layer)
        vars(cpu_linear)["copy"] = copy
    layer.cpu_linear, _ours[layer] = cpu_linear, shape


def original_is_faster(shape: Shape) -> bool:
    """A rule and no timing, so that a busy host cannot change the arithmetic."""
    cpu = torch.cpu.get_capabilities()
    amx = {"bfloat16": "amx_bf16", "float16": "amx_fp16"}.get(shape.dtype, "")
    if cpu["architecture"] != "x86_64" or cpu.get(amx):  # ours is not measured there, or has no AMX
        return True
    # A compiled engine's head is read as it lies. oneDNN's packed copy wins, in a native dtype.
    is_native = shape.dtype == "float32" or (shape.dtype == "bfloat16" and cpu.get("avx512_bf16"))
    is_unpacked = not shape.packs and not installed.is_eager(_config())
    return bool(is_unpacked and is_native and not installed.has_our_platform())


def dispatch(original: Dispatch, layer: Any, remove_weight: bool) -> None:
    """Stands in for vLLM's choice of a layer's product."""
    weight = layer.weight
    if not (weight.is_cpu and weight.ndim == 2 and weight.numel() and weight.dtype in FLOATS):
        return original(layer, remove_weight)
    # Embeddings, drafters and some models read a head's weight, so it stays as it is.
    packs = remove_weight and not hasattr(layer, "embedding_dim")
    shape = Shape(weight.shape[0], weight.shape[1], dtype_name(weight.dtype), packs)
    # A reload copies the new weight into the old tensor, so a layer stays with whoever has it.
    earlier = getattr(layer, "cpu_linear", None)
    is_new = earlier in (None, torch.nn.functional.linear)
    was_ours = _ours.pop(layer, None) == shape  # from 0.35 on, a reload makes a head look new
    if was_ours and not is_new:
        _ours[layer] = shape
        if packs:
            _hold(layer, weights.pack(weight.detach()))
        elif copy := getattr(earlier, "copy", None):
            copy.renew(weight)
    elif is_new and _serving and (was_ours or _serving[0].takes(shape)):
        _take(original, layer, shape, _serving[0].request.op.name)
    else:
        _leave(original, layer, packs)


def _log(serving: _Serving, _: Any) -> None:
    left = ", ".join(f"{x.outputs} x {x.inputs} {x.dtype}" for x in serving.left()) or "none"
    logger.info("flagops: linear shapes that stay with the original on this CPU: %s", left)


def _choices(serving: _Serving) -> str:
    held = sorted({(shape, tuple(layer.weight.shape)) for layer, shape in _ours.items()})
    return f"linear{serving.request.op.schema.text} for {held}, not for {serving.left()}"


def _replace(place: tuple[Any, str], undo: ExitStack) -> None:
    """It outlasts `undo` where there are packed layers, which only it can reload."""

    def restore() -> None:
        if not any(shape.packs for shape in _ours.values()):
            _replacement.close()

    if getattr(original := getattr(*place), "func", None) is not dispatch:
        functions.replace(*place, functools.partial(dispatch, original), _replacement)
    undo.callback(restore)


def offer(request: Request, undo: ExitStack) -> None:
    """Layers whose weights load from now on get our product."""
    place = functions.find(request.variants[0].name)
    if "cpu" not in request.devices or not installed.runs_on_cpu():
        raise Skip("this hook is for engines on a CPU")
    serving, op = _Serving(request), request.op
    lifecycle.after("load_model", functools.partial(_log, serving), undo)
    graphs.mark_cache_key(functools.partial(_choices, serving), undo)
    products.route("linear", _stand_in, ExitStack())  # what remains after `undo`
    products.route("linear", request.wrap(op, None, _stand_in), undo)
    if not installed.has_our_platform():  # which calls `dispatch` itself, with another original
        _replace(place, undo)
    _serving.append(serving)
    undo.callback(_serving.clear)


def warm_up(run: Callable[..., Any], worker: Any) -> None:
    """A dummy run leaves out the head."""
    one_of_each = {
        (shape, getattr(layer, "bias", None) is None): layer for layer, shape in _ours.items()
    }
    for (shape, _), layer in one_of_each.items():
        for rows in (1, 2):
            out, x = (layer.weight.new_zeros(rows, size) for size in shape[:2])
            copy = getattr(layer.cpu_linear, "copy", None)
            run(
                out,
                x,
                copy.of(layer.weight) if copy else layer.weight,
                getattr(layer, "bias", None),
            )
