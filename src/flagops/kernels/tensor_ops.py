"""Kernels for the few torch ops that graphs replay natively. Each gives torch's very bits."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from flagops.runtime.plan import Launch, ceil_div
from flagops.runtime.spec import TensorSpec

COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE = range(5)
_AXES, _BLOCK = 4, 256


@triton.jit
def _place(x_ptr, steps, step, indices, columns):
    at = indices[0] * steps[0] + indices[1] * steps[1] + indices[2] * steps[2]
    return x_ptr + at + (columns * 0 if step is None else columns * step)


@triton.jit(do_not_specialize=["sizes", "steps"])
def _pointwise_kernel(
    out_ptr,  # overwritten
    a_ptr,
    b_ptr,  # None for a copy
    sizes,  # of four axes
    steps,  # each tensor's strides along the first three
    last_steps,  # along the fourth; None where one value serves all of it
    OP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program covers BLOCK elements along the last axis."""
    row = tl.program_id(1).to(tl.int64)
    indices = row // (sizes[1] * sizes[2]), row // sizes[2] % sizes[1], row % sizes[2]
    columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < sizes[3]
    a = tl.load(_place(a_ptr, steps[1], last_steps[1], indices, columns), mask)
    if b_ptr is not None:
        a = a.to(tl.float32)
        b = tl.load(_place(b_ptr, steps[2], last_steps[2], indices, columns), mask).to(tl.float32)
        a = a + b if OP == 1 else a - b if OP == 2 else a * b if OP == 3 else a / b
    tl.store(_place(out_ptr, steps[0], last_steps[0], indices, columns), a, mask)


def pointwise(op: int, *tensors: TensorSpec) -> Launch | None:
    """For the output and its inputs, of one shape. None if too many axes stay apart."""
    axes: list[tuple[int, tuple[int, ...]]] = []
    for size, *steps in zip(tensors[0].shape, *(x.strides for x in tensors), strict=True):
        if axes and axes[-1][1] == tuple(size * step for step in steps):
            axes[-1] = axes[-1][0] * size, tuple(steps)
        elif size > 1:
            axes.append((size, tuple(steps)))
    if len(axes) > _AXES:
        return None
    sizes, strides = zip(*[(1, (1,) * len(tensors))] * (_AXES - len(axes)), *axes, strict=True)
    return Launch(
        _pointwise_kernel,
        (ceil_div(sizes[3], _BLOCK), math.prod(sizes[:3])),
        work=math.prod(sizes),
        out=tensors[0],
        a=tensors[1],
        b=tensors[2] if op != COPY else None,
        sizes=sizes,
        steps=tuple(zip(*strides[:3], strict=True)),
        last_steps=tuple(step or None for step in strides[3]),
        OP=op,
        BLOCK=_BLOCK,
    )


@triton.jit(do_not_specialize=["rows", "width", "stride"])
def _rows_kernel(out_ptr, table_ptr, index_ptr, rows, width, stride, BLOCK: tl.constexpr):
    """One program copies the row that one index names."""
    place = tl.program_id(0).to(tl.int64)
    row = tl.load(index_ptr + place).to(tl.int64)
    tl.device_assert((row >= 0) & (row < rows), "index out of range")
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mask = columns < width
        values = tl.load(table_ptr + row * stride + columns, mask)
        tl.store(out_ptr + place * width + columns, values, mask)


def rows(out: TensorSpec, table: TensorSpec, index: TensorSpec) -> Launch:
    """For a dense `out` and `index`, and a matrix with dense rows."""
    count, width = table.shape

    def explain(tensors: Sequence[torch.Tensor]) -> Exception:
        bad = next(i for i in tensors[index.slot].flatten().tolist() if not 0 <= i < count)
        return IndexError(f"embedding: index: expected values in [0, {count}), got {bad}")

    return Launch(
        _rows_kernel, (index.numel,), work=out.numel, explain=explain, out=out, table=table,
        index=index, rows=count, width=width, stride=table.strides[0], BLOCK=_BLOCK,
    )  # fmt: skip
