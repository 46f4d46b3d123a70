"""Matrix products as a layer calls them: eagerly or in a compiled graph, with a new result."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from flagops import registry
from flagops.patch.calls import by_reference, guarded
from flagops.runtime.spec import dtype_name
from flagops.vllm import graphs

Product = Callable[..., Tensor]

_calls: dict[str, Callable[..., Any]] = {}  # by op name; each takes the op's own arguments


def routed(name: str) -> Callable[..., Any]:
    """What `route` has chosen for the op, or else the op itself, with its reference to stand in."""
    if name not in _calls:
        op = registry.OPS[name]
        _calls[name] = guarded(op, None, functools.partial(by_reference, op))
    return _calls[name]


def route(name: str, call: Callable[..., Any], undo: ExitStack) -> None:
    """Until `undo`, this op's products go to `call`, in graphs that exist too."""
    undo.callback(_calls.__setitem__, name, routed(name))
    _calls[name] = call


def in_graph(name: str, others: str, kernel: Product, dtype: torch.dtype | None = None) -> Product:
    """`kernel(x, outputs, *others)` returns its result, since Inductor may copy what is written."""

    def fake(x: Tensor, outputs: int, *_: Any) -> Tensor:
        return x.new_empty((*x.shape[:-1], outputs), dtype=dtype)

    return graphs.graph_op(f"{name}(Tensor x, int outputs, {others}) -> Tensor", kernel, fake)


@functools.cache
def product(name: str, dtype: torch.dtype | None = None) -> Product:
    """The op `name(out, x, *others)` as `(x, outputs, *others) -> out`, for an `x` of any rank.

    Ask for it while weights are loaded, not in a trace. The result has `dtype`, by default that of
    `x`. A call that the op declines is counted, and its reference stands in.
    """

    def kernel(x: Tensor, outputs: int, *others: Any) -> Tensor:
        out = x.new_empty((x.shape[0], outputs), dtype=dtype)
        _calls[name](out, x, *others)
        return out

    def call(x: Tensor, outputs: int, *others: Any) -> Tensor:
        run = traced if is_compiling() else kernel
        if x.ndim == 2:
            return run(x, outputs, *others)
        return run(x.reshape(-1, x.shape[-1]), outputs, *others).view(*x.shape[:-1], outputs)

    routed(name)
    _, _, others = registry.OPS[name].schema.text.rpartition(") ->")[0].split(", ", 2)
    traced = in_graph(f"{name}_{dtype_name(dtype) if dtype else 'new'}", others, kernel, dtype)
    return call
