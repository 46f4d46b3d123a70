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
from flagops.patch.calls import guarded
from flagops.registry import Op
from flagops.runtime.spec import dtype_name

Product = Callable[..., Tensor]

_library = torch.library.Library("flagops_patched", "FRAGMENT")
_calls: dict[str, Callable[..., Any]] = {}  # by op name; each takes the op's own arguments


def _reference(op: Op, *arguments: Any) -> None:
    op.reference(*op.schema.complete(arguments))


def _usual(name: str) -> Callable[..., Any]:
    op = registry.OPS[name]
    return _calls.setdefault(name, guarded(op, None, functools.partial(_reference, op)))


def route(name: str, call: Callable[..., Any], undo: ExitStack) -> None:
    """Until `undo`, this op's products go to `call`, in graphs that exist too."""
    undo.callback(_calls.__setitem__, name, _usual(name))
    _calls[name] = call


def _graph_op(name: str, dtype: torch.dtype | None, kernel: Product) -> Product:
    """It returns its result, since Inductor may copy an argument that an op writes to."""

    def fake(x: Tensor, outputs: int, *_: Any) -> Tensor:
        return x.new_empty((x.shape[0], outputs), dtype=dtype)

    _, _, others = registry.OPS[name].schema.text.rpartition(" ->")[0].split(",", 2)
    name = f"{name}_{dtype_name(dtype) if dtype else 'new'}"
    schema = f"{name}(Tensor x, int outputs,{others} -> Tensor"
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"flagops_patched::{name}", fake, lib=_library)
    return getattr(torch.ops.flagops_patched, name).default


@functools.cache
def _product(name: str, dtype: torch.dtype | None) -> Product:
    def kernel(x: Tensor, outputs: int, *others: Any) -> Tensor:
        out = x.new_empty((x.shape[0], outputs), dtype=dtype)
        _calls[name](out, x, *others)
        return out

    def call(x: Tensor, outputs: int, *others: Any) -> Tensor:
        run = in_graph if is_compiling() else kernel
        if x.ndim == 2:
            return run(x, outputs, *others)
        return run(x.reshape(-1, x.shape[-1]), outputs, *others).view(*x.shape[:-1], outputs)

    _usual(name)
    in_graph = _graph_op(name, dtype, kernel)
    return call


def product(name: str, dtype: torch.dtype | None = None) -> Product:
    """The op `name(out, x, *others)` as `(x, outputs, *others) -> out`, for an `x` of any rank.

    Ask for it while weights are loaded, not in a trace. The result has `dtype`, by default that of
    `x`. A call that the op declines is counted, and its reference stands in.
    """
    return _product(name, dtype)
