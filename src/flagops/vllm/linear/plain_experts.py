"""Has vLLM give its unquantised experts on a CPU to `experts.PlainExpertsMethod`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from flagops.patch import functions, verification
from flagops.patch.calls import Request, Skip, by_reference, guarded
from flagops.vllm import graphs, installed, logger
from flagops.vllm.linear import plain, products

_REPLACED = "UnquantizedFusedMoEMethod"
_SCALES = slice(7, 8)  # among the op's arguments, unless left out

methods: weakref.WeakSet[Any] = weakref.WeakSet()  # that have taken a layer
_requests: list[Request] = []  # one while the op is enabled


def is_serving() -> bool:
    return bool(_requests) and _requests[0].op.name not in verification.retired


def prefers_original(shape: plain.Shape) -> bool:
    """The official wheel's own has a GPU's tiles, and is the slower on any CPU."""
    is_wanted = installed.has_our_platform() or any(request.compiled for request in _requests)
    return not is_wanted and plain.original_is_faster(shape)


@functools.cache
def note_left(reason: str) -> None:
    logger.info("flagops: experts stay with vLLM, for %s", reason)


def _route(request: Request, call: Callable[..., Any], undo: ExitStack) -> None:
    """Quantised experts have no original, and round too often for `verify`."""
    own = guarded(request.op, None, functools.partial(by_reference, request.op))

    def by_kind(*arguments: Any) -> Any:
        is_quantised = any(scales is not None for scales in arguments[_SCALES])
        return (own if is_quantised else call)(*arguments)

    products.route(request.op.name, by_kind, undo)


def _allow_ungated(check: Callable[..., None], *arguments: Any) -> None:
    """Before 0.36, the last of vLLM's checks refuses them on a CPU."""
    try:
        check(*arguments)
    except NotImplementedError as error:
        if "is_act_and_mul" not in str(error):
            raise


def offer(request: Request, undo: ExitStack) -> None:
    """Layers that are built from now on get our experts."""
    if "cpu" not in request.devices or not installed.runs_on_cpu():
        raise Skip("this hook is for engines on a CPU")
    replacements, op = functions.value(request.variants[0].name), request.op
    if _REPLACED in replacements:
        raise Skip("another plugin has replaced vLLM's experts")
    replacements[_REPLACED] = functions.value("flagops.vllm.linear.experts:PlainExpertsMethod")
    undo.callback(replacements.pop, _REPLACED)
    config = "vllm.model_executor.layers.fused_moe.config:FusedMoEConfig"
    functions.wrap(functions.value(config), "__post_init__", _allow_ungated, undo)
    graphs.mark_cache_key(lambda: f"{op.name}{op.schema.text} {bool(methods)}", undo)
    reference = functools.partial(by_reference, op)  # the original cannot read packed weights
    _route(request, reference, ExitStack())  # what remains after `undo`
    _route(request, request.wrap(op, None, reference), undo)
    _requests.append(request)
    undo.callback(_requests.clear)
