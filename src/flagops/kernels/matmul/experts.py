"""A mixture of experts' gated layers. Each expert's weights are read once, for all its tokens."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from flagops.checks import expected
from flagops.kernels.common import require_below
from flagops.kernels.matmul.linear import plain_ref, rounded_ref
from flagops.kernels.matmul.packing import Quantised, dequantise
from flagops.kernels.matmul.planning import Weight, product
from flagops.kernels.rows import load_tile, own_tile, store_tile
from flagops.runtime.plan import Launch, Launches, Scratch, Target, ceil_div
from flagops.runtime.spec import FLOATS, INDICES, TensorSpec

_BLOCK = 256


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["ids_ptr"])
def _list_kernel(
    lists_ptr,  # [experts, 1 + count] int32: how many choices each has, and then those; overwritten
    ids_ptr,  # [count / top_k, top_k]
    count,
    top_k,
    ids_strides,
    BLOCK: tl.constexpr,
):
    """One program finds the choices of one expert."""
    expert, found = tl.program_id(0), 0
    own = lists_ptr + expert.to(tl.int64) * (count + 1)
    for start in range(0, count, BLOCK):
        choices = start + tl.arange(0, BLOCK)
        at = (choices // top_k).to(tl.int64) * ids_strides[0] + choices % top_k * ids_strides[1]
        is_own = (tl.load(ids_ptr + at, choices < count, -1) == expert).to(tl.int32)
        tl.store(own + found + tl.cumsum(is_own), choices, is_own != 0)
        found += tl.sum(is_own)
    tl.store(own, found)


@triton.jit
def _is_routed(ids_ptr, ids_strides, token, choice, experts):
    expert = tl.load(ids_ptr + token * ids_strides[0] + choice * ids_strides[1])
    return (expert >= 0) & (expert < experts)


@triton.jit(do_not_specialize_on_alignment=["ids_ptr"])
def _gate_kernel(
    hidden_ptr,  # [choices, width], overwritten
    both_ptr,  # [choices, 2 * width] float32: the gates, then the values
    ids_ptr,
    width,
    top_k,
    experts,
    hidden_strides,
    ids_strides,
    BLOCK: tl.constexpr,
):
    """One program covers a tile of one choice."""
    index, row, start = own_tile(hidden_ptr, hidden_strides, width, BLOCK)
    is_routed = _is_routed(ids_ptr, ids_strides, index // top_k, index % top_k, experts)
    known = tl.where(is_routed, width, 0)
    gate = load_tile((both_ptr + 2 * index * width, 1, known), start, BLOCK)
    value = load_tile((both_ptr + (2 * index + 1) * width, 1, known), start, BLOCK)
    store_tile(row, start, gate / (1 + tl.exp(-gate)) * value)


@triton.jit(do_not_specialize_on_alignment=["ids_ptr", "shares_ptr"])
def _mix_kernel(
    out_ptr,  # [tokens, width], overwritten
    results_ptr,  # [tokens, top_k, width] float32
    shares_ptr,  # [tokens, top_k]
    ids_ptr,
    width,
    top_k,
    experts,
    out_strides,
    shares_strides,
    ids_strides,
    BLOCK: tl.constexpr,
):
    """One program covers a tile of one token."""
    token, row, start = own_tile(out_ptr, out_strides, width, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in range(top_k):
        if _is_routed(ids_ptr, ids_strides, token, choice, experts):
            share = tl.load(shares_ptr + token * shares_strides[0] + choice * shares_strides[1])
            result = results_ptr + (token * top_k + choice) * width
            total += share.to(tl.float32) * load_tile((result, 1, width), start, BLOCK)
    store_tile(row, start, total)


def fused_moe(
    target: Target,
    out: TensorSpec,
    input: TensorSpec,
    w13: TensorSpec,
    w2: TensorSpec,
    topk_weights: TensorSpec,
    topk_ids: TensorSpec,
    intermediate_size: int,
    w13_scales: TensorSpec | None,
    w2_scales: TensorSpec | None,
    w13_zeros: TensorSpec | None,
    w2_zeros: TensorSpec | None,
    group_size: int,
    round_input: bool,
) -> Launches:
    tokens, size = input.expect(FLOATS, "tokens", "hidden")
    out.expect(input.dtype, tokens, size)
    _, top_k = topk_ids.expect(INDICES, tokens, "top_k")
    topk_weights.expect(FLOATS, tokens, top_k)
    if w13.ndim not in (3, 6):
        raise w13.error("[experts, 2 * intermediate, hidden], or that packed", f"shape {w13.shape}")
    if (width := intermediate_size) < 1:
        raise expected("intermediate_size", "a positive size", width)
    experts, choices, settings = w13.shape[0], tokens * top_k, (group_size, round_input)
    up = Weight(w13, input.dtype, 2 * width, size, (experts,), w13_scales, w13_zeros, *settings)
    down = Weight(w2, input.dtype, size, width, (experts,), w2_scales, w2_zeros, *settings)
    target.allow_in_place(out, input)  # only the last launch writes it
    if not out.numel:
        return
    yield from require_below(target, topk_ids, experts, padded=True)
    lists = Scratch(torch.int32, (experts, 1 + choices))
    both = Scratch(torch.float32, (choices, 2 * width))
    hidden = Scratch(input.dtype, (choices, width))
    results = Scratch(torch.float32, (choices, size))
    shared: dict[str, Any] = {"ids": topk_ids, "top_k": top_k}
    listing: dict[str, Any] = shared | {"lists": lists, "count": choices, "BLOCK": 64}
    yield Launch(_list_kernel, (experts,), work=experts * choices, **listing)
    yield from product(target, both, input, up, lists=lists)
    shared |= {"experts": experts, "BLOCK": _BLOCK}
    yield Launch(
        _gate_kernel, (choices * ceil_div(width, _BLOCK),), work=choices * width,
        hidden=hidden, both=both, width=width, **shared,
    )  # fmt: skip
    yield from product(target, results, hidden, down, lists=lists)
    yield Launch(
        _mix_kernel, (tokens * ceil_div(size, _BLOCK),), work=choices * size,
        out=out, results=results, shares=topk_weights, width=size, **shared,
    )  # fmt: skip


def fused_moe_ref(
    out: Tensor,
    input: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    intermediate_size: int,
    w13_scales: Tensor | None = None,
    w2_scales: Tensor | None = None,
    w13_zeros: Tensor | None = None,
    w2_zeros: Tensor | None = None,
    group_size: int = 0,
    round_input: bool = False,
) -> None:
    def times(x: Tensor, outputs: int, *parts: Tensor | None) -> Tensor:
        weight, scales, zeros = (None if part is None else part[expert] for part in parts)
        assert weight is not None
        if scales is None:
            return x.float() @ plain_ref(weight, outputs, x.shape[1]).float().T
        weight = dequantise(Quantised(weight, scales, zeros, group_size), outputs, x.shape[1])
        return (rounded_ref(x) if round_input else x.float()) @ weight.T

    total, width = torch.zeros_like(input, dtype=torch.float32), intermediate_size
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        tokens, choices = torch.where(topk_ids == expert)
        gate, value = times(input[tokens], 2 * width, w13, w13_scales, w13_zeros).chunk(2, 1)
        hidden = (torch.nn.functional.silu(gate) * value).to(input.dtype)
        result = times(hidden, input.shape[1], w2, w2_scales, w2_zeros)
        total.index_add_(0, tokens, result * topk_weights[tokens, choices, None].float())
    out.copy_(total)
