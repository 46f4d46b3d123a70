"""Joining attention over two sets of keys, from each part's output and log-sum-exp."""

import torch
import triton
import triton.language as tl

from flagops.kernels.common import INF, rows_for_wide_loads, warps_for
from flagops.runtime.plan import Launch, Launches, Target, ceil_div, power_of_two
from flagops.runtime.spec import FLOATS, TensorSpec


@triton.jit
def _load_lse(pointers, mask):
    """Some back ends mark an empty part with +inf."""
    lse = tl.load(pointers, mask, -INF)
    return tl.where(lse == INF, -INF, lse)


@triton.jit
def _heads(pointer, strides, token, heads, dims):
    return pointer + token * strides[0] + heads[:, None] * strides[1] + dims * strides[2]


@triton.jit(
    do_not_specialize=["lse_strides", "a_lse_strides", "b_lse_strides"],
    do_not_specialize_on_alignment=["lse_ptr", "a_lse_ptr", "b_lse_ptr"],
)
def _merge_attn_states_kernel(
    out_ptr,  # [tokens, num_heads, HEAD_SIZE], overwritten
    lse_ptr,  # [num_heads, tokens] or None, overwritten
    a_ptr,  # like out
    a_lse_ptr,  # like lse
    b_ptr,
    b_lse_ptr,
    num_heads,
    out_strides,
    a_strides,
    b_strides,
    lse_strides,
    a_lse_strides,
    b_lse_strides,
    HEAD_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    DIMS: tl.constexpr,
):
    """One program covers HEADS heads of one token."""
    tiles = tl.cdiv(num_heads, HEADS)
    token = (tl.program_id(0) // tiles).to(tl.int64)
    heads = (tl.program_id(0) % tiles * HEADS + tl.arange(0, HEADS)).to(tl.int64)
    real, dims = heads < num_heads, tl.arange(0, DIMS).to(tl.int64)[None, :]
    a_lse = _load_lse(a_lse_ptr + heads * a_lse_strides[0] + token * a_lse_strides[1], real)
    b_lse = _load_lse(b_lse_ptr + heads * b_lse_strides[0] + token * b_lse_strides[1], real)
    best = tl.maximum(a_lse, b_lse)
    anchor = tl.where(best == -INF, 0.0, best)
    a_weight, b_weight = tl.exp(a_lse - anchor), tl.exp(b_lse - anchor)
    total = a_weight + b_weight
    inverse = tl.where(total == 0, 0.0, 1 / total)
    mask = real[:, None] & (dims < HEAD_SIZE)
    # An empty part's output may be anything, so it is not read.
    a = tl.load(_heads(a_ptr, a_strides, token, heads, dims), mask & (a_weight != 0)[:, None], 0.0)
    b = tl.load(_heads(b_ptr, b_strides, token, heads, dims), mask & (b_weight != 0)[:, None], 0.0)
    merged = a * (a_weight * inverse)[:, None] + b * (b_weight * inverse)[:, None]
    tl.store(_heads(out_ptr, out_strides, token, heads, dims), merged, mask)
    if lse_ptr is not None:
        tl.debug_barrier()  # it may be one of the inputs
        own_lse = lse_ptr + heads * lse_strides[0] + token * lse_strides[1]
        tl.store(own_lse, best + tl.log(total), real)


def merge_attn_states(
    target: Target,
    output: TensorSpec,
    output_lse: TensorSpec | None,
    prefix_output: TensorSpec,
    prefix_lse: TensorSpec,
    suffix_output: TensorSpec,
    suffix_lse: TensorSpec,
) -> Launches:
    tokens, num_heads, head_size = output.expect(FLOATS, "tokens", "heads", "head_size")
    for part in (prefix_output, suffix_output):
        part.expect(output.dtype, *output.shape)
    for lse in filter(None, (output_lse, prefix_lse, suffix_lse)):
        lse.expect(torch.float32, num_heads, tokens)
    target.allow_in_place(output, prefix_output, suffix_output)
    target.allow_in_place(output_lse, prefix_lse, suffix_lse)
    dims = power_of_two(head_size)
    row_bytes = dims * output.dtype.itemsize
    heads = rows_for_wide_loads(target, target.tile("HEADS", cpu=(16, 32), gpu=(8, 16)), row_bytes)
    yield Launch(
        _merge_attn_states_kernel,
        (tokens * ceil_div(num_heads, heads),),
        work=2 * output.numel,
        num_warps=warps_for(target, heads * row_bytes),
        out=output,
        lse=output_lse,
        a=prefix_output,
        a_lse=prefix_lse,
        b=suffix_output,
        b_lse=suffix_lse,
        num_heads=num_heads,
        HEAD_SIZE=head_size,
        HEADS=heads,
        DIMS=dims,
    )


def merge_attn_states_ref(
    output: torch.Tensor,
    output_lse: torch.Tensor | None,
    prefix_output: torch.Tensor,
    prefix_lse: torch.Tensor,
    suffix_output: torch.Tensor,
    suffix_lse: torch.Tensor,
) -> None:
    a, b = (torch.where(x == torch.inf, -torch.inf, x) for x in (prefix_lse, suffix_lse))
    total = torch.logaddexp(a, b)

    def share(part: torch.Tensor, lse: torch.Tensor) -> torch.Tensor:
        weighted = part.float() * (lse - total).exp().T[..., None]
        return torch.where(lse.T[..., None] == -torch.inf, 0, weighted)

    output.copy_(share(prefix_output, a) + share(suffix_output, b))
    if output_lse is not None:
        output_lse.copy_(total)
