"""Launches in place of torch's own ops, where a kernel gives the same bits.

Sums and functions such as `exp` depend on torch's order and polynomials, so torch keeps them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flagops.kernels import tensor_ops
from flagops.kernels.tensor_ops import ADD, COPY, DIVIDE, MULTIPLY, SUBTRACT
from flagops.runtime.cpu.program import CpuProgram
from flagops.runtime.recording import Encoded
from flagops.runtime.spec import FLOATS, INDICES, TensorSpec

Launches = list[tuple[Encoded, Sequence[Tensor]]]
_Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CASTS = {(a, b) for a in FLOATS for b in FLOATS}
_CASTS |= {(a, b) for a in INDICES for b in (*INDICES, torch.float32)}
_ROWS = -1


class _NotServed(Exception):
    pass


@functools.lru_cache(1024)
def _encoded(op: int, layouts: tuple[_Layout, ...]) -> Encoded | None:
    cpu = torch.device("cpu")
    specs = [TensorSpec("", slot, *layout, cpu) for slot, layout in enumerate(layouts)]
    launch = tensor_ops.rows(*specs) if op == _ROWS else tensor_ops.pointwise(op, *specs)
    # Any two may be one tensor, so that an op in place needs no kernel of its own.
    return CpuProgram([launch], shared=dict.fromkeys(range(3), 0)).recorded() if launch else None


def _launch(op: int, *tensors: Tensor, words: int = 0) -> Launches:
    """The first `words` tensors are only moved, so all dtypes of one size share a kernel."""
    if not tensors[0].numel():
        return []
    dtypes = [_WORDS.get(x.itemsize) if i < words else x.dtype for i, x in enumerate(tensors)]
    layouts = tuple((kind, x.shape, x.stride()) for kind, x in zip(dtypes, tensors, strict=True))
    if None in dtypes or not (encoded := _encoded(op, layouts)):
        raise _NotServed
    return [(encoded, tensors)]


def copy(out: Tensor, source: Tensor) -> Launches:
    if source.dtype != out.dtype and (source.dtype, out.dtype) not in _CASTS:
        raise _NotServed
    return _launch(COPY, out, source.expand(out.shape), words=2 * (source.dtype == out.dtype))


class Rules:
    """Each takes an op's result, and then its arguments. `constants` are for the graph to keep."""

    def __init__(self) -> None:
        self.constants: list[Tensor] = []

    def launches(self, func: Any, result: Any, args: Any, kwargs: Any) -> Launches | None:
        rule = _RULES.get(func.overloadpacket.__name__) if func.namespace == "aten" else None
        try:
            return rule(self, result, *args, **kwargs) if rule and "out" not in kwargs else None
        except _NotServed:
            return None

    def _kept(self, constant: Tensor) -> Tensor:
        self.constants.append(constant)
        return constant

    def constant(self, out: Tensor, *_: Any, **__: Any) -> Launches:
        return copy(out, self._kept(out.clone()))

    def filled(self, out: Tensor, *arguments: Any, **_: Any) -> Launches:
        if any(isinstance(value, Tensor) for value in arguments[1:]) or not out.numel():
            raise _NotServed
        return copy(out, self._kept(out[(0,) * out.ndim].clone()))

    def copied(self, out: Tensor, x: Tensor, *_: Any, **__: Any) -> Launches:
        return copy(out, x)

    def assigned(self, out: Tensor, _: Tensor, source: Any, *__: Any) -> Launches:
        if not isinstance(source, Tensor):
            raise _NotServed
        return copy(out, source)

    def joined(self, out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Launches:
        if not (parts := [x for x in parts if x.numel()]):
            return []
        rooms = out.split_with_sizes([x.shape[dim] for x in parts], dim)
        return [x for room, part in zip(rooms, parts, strict=True) for x in copy(room, part)]

    def stacked(self, out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Launches:
        return self.joined(out, [x.unsqueeze(dim) for x in parts], dim)

    def embedded(self, out: Tensor, table: Tensor, index: Tensor, *_: Any) -> Launches:
        if not (table.stride()[1:] == (1,) and index.is_contiguous() and out.is_contiguous()):
            raise _NotServed
        return _launch(_ROWS, out, table, index, words=2)

    def selected(self, out: Tensor, table: Tensor, dim: int, index: Tensor) -> Launches:
        if dim != 0:
            raise _NotServed
        return self.embedded(out, table, index)

    def arithmetic(
        self, out: Tensor, a: Any, b: Any, *more: Any, op: int, **named: Any
    ) -> Launches:
        """torch computes narrow floats in float32, but first narrows what is wider than `out`."""
        if more or named or out.dtype not in FLOATS:
            raise _NotServed
        if isinstance(b, int | float) and abs(b) < 2**24:
            kind = torch.float32 if op in (MULTIPLY, DIVIDE) else out.dtype
            b = self._kept(torch.tensor(b, dtype=kind, device="cpu").float())
        elif not (isinstance(b, Tensor) and _widens(b, out)):
            raise _NotServed
        if not (isinstance(a, Tensor) and _widens(a, out)):
            raise _NotServed
        return _launch(op, out, a.expand(out.shape), b.expand(out.shape))

    def negated(self, out: Tensor, x: Tensor) -> Launches:
        return self.arithmetic(out, x, -1, op=MULTIPLY)


def _widens(x: Tensor, out: Tensor) -> bool:
    return x.dtype == out.dtype or (x.dtype in FLOATS and out.dtype == torch.float32)


_BY_NAMES: dict[str, Callable[..., Launches]] = {
    "arange lift_fresh_copy scalar_tensor": Rules.constant,
    "zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full": Rules.filled,
    "zero_ fill_": Rules.filled,
    "clone _to_copy": Rules.copied,
    "copy_": Rules.assigned,
    "cat": Rules.joined,
    "stack": Rules.stacked,
    "embedding": Rules.embedded,
    "index_select": Rules.selected,
    "neg neg_": Rules.negated,
    "add add_": functools.partial(Rules.arithmetic, op=ADD),
    "sub sub_": functools.partial(Rules.arithmetic, op=SUBTRACT),
    "mul mul_": functools.partial(Rules.arithmetic, op=MULTIPLY),
    "div div_": functools.partial(Rules.arithmetic, op=DIVIDE),
}
_RULES = {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}
