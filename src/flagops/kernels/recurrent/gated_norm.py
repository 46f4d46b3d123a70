"""The RMS norm that ends a recurrent layer. A delta net gates its result, and Mamba2 its input."""

import torch
import triton
import triton.language as tl

from flagops.checks import expected
from flagops.kernels.common import check_not_negative
from flagops.kernels.norm.rms import norm_ref
from flagops.kernels.rows import as_rows, check_rows, load_tile, row_of, row_tile, store_tile
from flagops.runtime.plan import Launch, Launches, Target
from flagops.runtime.spec import FLOATS, TensorSpec


@triton.jit
def _group_of(row, size):
    return row[0] + tl.program_id(1).to(tl.int64) * size * row[1], row[1], size


@triton.jit
def _gate(z, start, SIGMOID: tl.constexpr, BLOCK: tl.constexpr):
    values = load_tile(z, start, BLOCK)
    return (1.0 if SIGMOID else values) / (1 + tl.exp(-values))


@triton.jit
def _gated_norm_kernel(
    out_ptr,  # [outer, inner, groups * size], overwritten; it may be x
    x_ptr,
    z_ptr,
    weight_ptr,  # [groups * size] or None
    inner,
    size,
    epsilon,
    out_strides,
    x_strides,
    z_strides,
    weight_strides,
    GATE_FIRST: tl.constexpr,
    SIGMOID: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program covers one group of one row."""
    x = _group_of(row_of(x_ptr, x_strides, tl.program_id(0), inner, size), size)
    z = _group_of(row_of(z_ptr, z_strides, tl.program_id(0), inner, size), size)
    out = _group_of(row_of(out_ptr, out_strides, tl.program_id(0), inner, size), size)
    squares = 0.0
    for start in range(0, size, BLOCK):
        values = load_tile(x, start, BLOCK)
        if GATE_FIRST:
            values *= _gate(z, start, SIGMOID, BLOCK)
        squares += tl.sum(values * values)
    factor = tl.rsqrt(squares / size + epsilon)
    for start in range(0, size, BLOCK):
        values = load_tile(x, start, BLOCK) * _gate(z, start, SIGMOID, BLOCK) * factor
        if weight_ptr is not None:
            values *= load_tile(_group_of((weight_ptr, weight_strides[0]), size), start, BLOCK)
        store_tile(out, start, values)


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
    yield Launch(
        _gated_norm_kernel,
        (x.numel // hidden, hidden // size),
        work=3 * x.numel,
        weight=weight,
        size=size,
        epsilon=epsilon,
        GATE_FIRST=not norm_before_gate,
        SIGMOID=sigmoid,
        **as_rows(out=out, x=x, z=z),
        **row_tile(target, size, x.dtype.itemsize, gpu=(2048, 4096)),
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
