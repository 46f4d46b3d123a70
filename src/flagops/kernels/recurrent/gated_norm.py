"""The RMS norm that ends a recurrent layer. A delta net gates its result, and Mamba2 its input."""

import torch
import triton
import triton.language as tl

from flagops.checks import expected
from flagops.kernels.activation.activations import times_sigmoid
from flagops.kernels.common import check_not_negative, rows_for_wide_loads
from flagops.kernels.norm.rms import norm_ref
from flagops.kernels.rows import as_rows, check_rows, row_tile
from flagops.runtime.plan import Launch, Launches, Target, ceil_div
from flagops.runtime.spec import FLOATS, TensorSpec


@triton.jit
def _rows_of(pointer, strides, rows, inner):
    return (pointer + rows // inner * strides[0] + rows % inner * strides[1])[:, None]


@triton.jit
def _gate(z_ptrs, mask, SIGMOID: tl.constexpr):
    z = tl.load(z_ptrs, mask, 0.0).to(tl.float32)
    return times_sigmoid(1.0 if SIGMOID else z, z)


@triton.jit(do_not_specialize=["num_rows"])
def _gated_norm_kernel(
    out_ptr,  # [outer, inner, groups * size], overwritten; it may be x
    x_ptr,
    z_ptr,
    weight_ptr,  # [groups * size] or None
    num_rows,
    inner,
    size,
    epsilon,
    out_strides,
    x_strides,
    z_strides,
    weight_strides,
    GATE_FIRST: tl.constexpr,
    SIGMOID: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program covers one group of ROWS rows."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real, first = rows[:, None] < num_rows, tl.program_id(1).to(tl.int64) * size
    x, z = _rows_of(x_ptr, x_strides, rows, inner), _rows_of(z_ptr, z_strides, rows, inner)
    out = _rows_of(out_ptr, out_strides, rows, inner)
    squares = tl.zeros((ROWS,), tl.float32)
    for start in range(0, size, BLOCK):
        places = start + tl.arange(0, BLOCK)[None, :]
        columns, mask = first + places, real & (places < size)
        values = tl.load(x + columns * x_strides[2], mask, 0.0).to(tl.float32)
        if GATE_FIRST:
            values *= _gate(z + columns * z_strides[2], mask, SIGMOID)
        squares += tl.sum(values * values, 1)
    factor = tl.rsqrt(squares / size + epsilon)[:, None]
    for start in range(0, size, BLOCK):
        places = start + tl.arange(0, BLOCK)[None, :]
        columns, mask = first + places, real & (places < size)
        values = tl.load(x + columns * x_strides[2], mask, 0.0).to(tl.float32) * factor
        values *= _gate(z + columns * z_strides[2], mask, SIGMOID)
        if weight_ptr is not None:
            values *= tl.load(weight_ptr + columns * weight_strides[0], places < size, 0.0)
        tl.store(out + columns * out_strides[2], values, mask)


def rms_norm_gated(
    target: Target,
    out: TensorSpec,
    x: TensorSpec,
    z: TensorSpec,
    weight: TensorSpec | None,
    epsilon: float,
    group_size: int,
    norm_before_gate: bool,
    sigmoid: bool,
) -> Launches:
    *_, hidden = check_rows(x)
    out.expect(x.dtype, *x.shape)
    z.expect(FLOATS, *x.shape)
    if weight:
        weight.expect(FLOATS, hidden)
    check_not_negative("epsilon", epsilon)
    if (size := group_size or hidden) < 0 or hidden % size:
        raise expected("group_size", f"0 or a divisor of {hidden}", group_size)
    target.allow_in_place(out, x)
    tile = row_tile(target, size, x.dtype.itemsize, gpu=(2048, 4096))
    rows = rows_for_wide_loads(target, 1, tile["BLOCK"] * x.dtype.itemsize)
    yield Launch(
        _gated_norm_kernel,
        (ceil_div(x.numel // hidden, rows), hidden // size),
        work=3 * x.numel,
        weight=weight,
        num_rows=x.numel // hidden,
        size=size,
        epsilon=epsilon,
        GATE_FIRST=not norm_before_gate,
        SIGMOID=sigmoid,
        ROWS=rows,
        **as_rows(out=out, x=x, z=z),
        **tile,
    )


def rms_norm_gated_ref(
    out: torch.Tensor,
    x: torch.Tensor,
    z: torch.Tensor,
    weight: torch.Tensor | None,
    epsilon: float,
    group_size: int = 0,
    norm_before_gate: bool = True,
    sigmoid: bool = False,
) -> None:
    gate = z.float().sigmoid() * (1 if sigmoid else z.float())
    before, after = (1, gate) if norm_before_gate else (gate, 1)
    groups = (x.float() * before).unflatten(-1, (-1, group_size or x.shape[-1]))
    result = norm_ref(groups, None, epsilon).flatten(-2) * after
    out.copy_(result if weight is None else result * weight.float())
