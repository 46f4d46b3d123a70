"""Replaces the `forward` of vLLM's layer classes, in eager mode and in compiled graphs.

A layer chooses among its `forward_*` methods and IR providers below `forward`, partly when it is
built. So this one patch reaches existing layers, whatever vLLM's `custom_ops` say.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch.compiler import is_compiling

from flagops.patch import functions
from flagops.patch.calls import Request, by_reference
from flagops.registry import writes_only
from flagops.registry.records import PatchTarget
from flagops.vllm import graphs

SIGNATURE = "forward_native"  # `forward` itself takes anything

_in_graphs: dict[str, Callable[..., Any]] = {}  # by op name, while it is patched


def accepts(target: PatchTarget, names: Sequence[str]) -> bool:
    """Some layers' methods are static, and the adapter gets the layer all the same."""
    return functions.accepts(target, ["self", *(name for name in names if name != "self")])


@functools.cache
def _graph_op(name: str, schema: str) -> Callable[..., None]:
    return graphs.graph_op(name + schema, lambda *values: _in_graphs[name](*values), writes_only)


def _enter_graphs(request: Request, target: PatchTarget, undo: ExitStack) -> Callable[..., None]:
    op = request.op
    graphs.mark_cache_key(lambda: f"{target.name} {op.name}{op.schema.text}", undo)
    # Tracing leaves nothing of the layer's own code, so the reference stands in for it.
    reference = functools.partial(by_reference, op)
    _in_graphs[op.name] = request.wrap(op, None, reference)
    undo.callback(_in_graphs.__setitem__, op.name, reference)
    return _graph_op(op.name, op.schema.text)


def patch(request: Request, undo: ExitStack) -> None:
    layer, _ = functions.find(f"{request.variants[0].name}.{SIGNATURE}")
    target, adapter = functions.matching(request.variants, getattr(layer, SIGNATURE), accepts)
    original = layer.forward
    ours = request.wrap(request.op, adapter, original)
    methods = [(name, getattr(layer, name)) for name in dir(layer) if name.startswith("forward_")]
    traced = [kind for kind in request.devices if request.compiled or kind in target.compiled]
    in_graph = _enter_graphs(request, target, undo) if traced else None
    live = list(request.devices)
    undo.callback(live.clear)

    def is_plain(subclass: type) -> bool:
        """One that overrides a method computes something else."""
        return all(getattr(subclass, name) is method for name, method in methods)

    was_plain: Callable[[type], bool] = functools.cache(lambda x: x is layer or is_plain(x))

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        device = functions.device_type(arguments, keywords)
        if not is_compiling():
            if device in live and was_plain(type(self)):
                return ours(self, *arguments, **keywords)
        elif device in traced and (type(self) is layer or is_plain(type(self))):
            result = adapter(in_graph, self, *arguments, **keywords)
            if result is not NotImplemented:
                return result
        return original(self, *arguments, **keywords)

    functions.replace(layer, "forward", forward, undo)
