"""The gate on the output of Qwen3.5's attention."""

import torch
import triton
import triton.language as tl

from flagops.kernels.activation.activations import times_sigmoid
from flagops.kernels.common import warps_for
from flagops.kernels.rows import as_rows, check_rows, load_tile, own_place, row_of, store_tile
from flagops.runtime.plan import Launch, Launches, Target, ceil_div
from flagops.runtime.spec import TensorSpec


@triton.jit
def _output_gate_kernel(
    out_ptr,  # [outer, inner, width], overwritten; it may be x
    x_ptr,
    gate_ptr,
    inner,
    width,
    out_strides,
    x_strides,
    gate_strides,
    BLOCK: tl.constexpr,
):
    """One program covers BLOCK results of a row."""
    row, start = own_place(width, BLOCK)
    x = load_tile(row_of(x_ptr, x_strides, row, inner, width), start, BLOCK)
    gate = load_tile(row_of(gate_ptr, gate_strides, row, inner, width), start, BLOCK)
    store_tile(row_of(out_ptr, out_strides, row, inner, width), start, times_sigmoid(x, gate))


def fused_sigmoid_gate_mul(
    target: Target, out: TensorSpec, x: TensorSpec, gate: TensorSpec
) -> Launches:
    *_, width = check_rows(x)
    out.expect(x.dtype, *x.shape)
    gate.expect(x.dtype, *x.shape)
    target.allow_in_place(out, x)
    block = target.tile("BLOCK", cpu=(4096, 1024), gpu=(1024, 2048))
    yield Launch(
        _output_gate_kernel,
        (x.numel // width * ceil_div(width, block),),
        work=3 * x.numel,
        num_warps=warps_for(target, block * x.dtype.itemsize),
        width=width,
        BLOCK=block,
        **as_rows(out=out, x=x, gate=gate),
    )


def fused_sigmoid_gate_mul_ref(out: torch.Tensor, x: torch.Tensor, gate: torch.Tensor) -> None:
    out.copy_(x.float() * gate.float().sigmoid())
