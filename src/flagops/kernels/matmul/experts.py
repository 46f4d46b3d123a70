"""A mixture of experts' layers. Each chosen expert's weights are read once, for all its tokens.

The tokens' choices are sorted by expert, which gives each a place. A long batch goes through its
places in passes, so that the scratch memory stays small.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flagops.checks import expected
from flagops.kernels.common import Vector, as_vector, require_below
from flagops.kernels.matmul.gating import activated, gate_of, gated, gated_ref
from flagops.kernels.matmul.linear import plain_ref, rounded_ref
from flagops.kernels.matmul.packing import Quantised, dequantise
from flagops.kernels.matmul.planning import Lists, Weight, product
from flagops.kernels.moe.grouping import local_ids, local_ids_ref
from flagops.kernels.rows import load_tile, own_tile, store_tile
from flagops.lowering.tuples import varying
from flagops.runtime.plan import Launch, Launches, Scratch, Target, ceil_div
from flagops.runtime.spec import FLOATS, INDICES, TensorSpec

_BLOCK = 256
_PASS_BYTES = {False: 32 << 20, True: 1 << 30}  # on a GPU? A CPU's threads keep 64 MiB of scratch


@varying(
    *("ids_ptr", "ids_stride", "ids_step", "shares_ptr", "shares_stride", "shares_step"),
    *("top_k", "experts", "map_size", "weighs_input"),
)
class _Routes(NamedTuple):
    ids_ptr: Any  # [tokens, top_k]
    ids_stride: int
    ids_step: int
    shares_ptr: Any  # likewise
    shares_stride: int
    shares_step: int
    top_k: int
    experts: int
    map_size: int
    weighs_input: int  # 1 or 0
    expert_map: Vector | None


@triton.jit
def _chosen(routes, tokens, rank, mask):
    """Experts' places among the weights, or -1."""
    at = tokens.to(tl.int64) * routes.ids_stride + tl.cast(rank, tl.int64) * routes.ids_step
    experts = local_ids(tl.load(routes.ids_ptr + at, mask, -1), routes.expert_map, routes.map_size)
    return tl.where((experts >= 0) & (experts < routes.experts), experts, -1).to(tl.int32)


@triton.jit
def _share(routes, token, rank, of_input):
    at = token * routes.shares_stride + tl.cast(rank, tl.int64) * routes.shares_step
    share = tl.load(routes.shares_ptr + at).to(tl.float32)
    return tl.where(routes.weighs_input == of_input, share, 1.0)


@triton.jit(do_not_specialize=["tokens", "pass_rows"])
def _sort_kernel(
    spans_ptr,  # [programs, 3] int32, as `Product` has them. It and the next four are overwritten.
    places_ptr,  # [tokens, top_k]
    sources_ptr,  # by place: its token
    rows_ptr,  # by place: its row in its pass
    owners_ptr,  # by place: its expert
    routes,
    tokens,
    pass_rows,
    BLOCK: tl.constexpr,
):
    """One program places the choices of one expert.

    Where there are fewer choices than experts, each choice has a program, and the first for an
    expert does the work. So an idle expert costs nothing.
    """
    own, top_k = tl.program_id(0), routes.top_k
    expert, earliest, first, taken = own, 0, 0, 0
    if tokens * top_k < routes.experts:
        expert, earliest = _chosen(routes, own // top_k, own % top_k, own >= 0), own
    for start in range(0, tokens, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        for rank in range(top_k):
            chosen = _chosen(routes, rows, rank, rows < tokens)
            first += tl.sum(((chosen >= 0) & (chosen < expert)).to(tl.int32))
            taken += tl.sum(((chosen == expert) & (rows * top_k + rank < earliest)).to(tl.int32))
    end = first
    for start in range(0, tl.where((expert < 0) | (taken > 0), 0, tokens), BLOCK):
        rows = start + tl.arange(0, BLOCK)
        for rank in range(top_k):
            is_own = _chosen(routes, rows, rank, rows < tokens) == expert
            found = tl.sum(is_own.to(tl.int32))
            if found > 0:
                places = end - 1 + tl.cumsum(is_own.to(tl.int32))
                tl.store(places_ptr + rows * top_k + rank, places, is_own)
                tl.store(sources_ptr + places, rows, is_own)
                end += found
    for start in range(first, end, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        tl.store(rows_ptr + rows, rows % pass_rows, rows < end)
        tl.store(owners_ptr + rows, expert, rows < end)
    tl.store(spans_ptr + 3 * own, expert)
    tl.store(spans_ptr + 3 * own + 1, first)
    tl.store(spans_ptr + 3 * own + 2, end)


@varying("start", "rows")
class _Pass(NamedTuple):
    places_ptr: Any
    start: int
    rows: int


@triton.jit
def _found(routes, part, token, rank):
    """A choice's expert, and its row in this pass, or -1."""
    expert = _chosen(routes, token, rank, token >= 0)
    row = tl.load(part.places_ptr + token * routes.top_k + rank, expert >= 0, -1) - part.start
    return expert, tl.where(row < part.rows, row, -1).to(tl.int64)


@triton.jit
def _biased(row, share, bias_ptr, bias_strides, expert, start, BLOCK: tl.constexpr):
    """BLOCK of a product's results."""
    x = share * load_tile(row, start, BLOCK)
    if bias_ptr is not None:
        own = bias_ptr + expert.to(tl.int64) * bias_strides[0]
        x += load_tile((own, bias_strides[1], row[2]), start, BLOCK)
    return x


@triton.jit
def _gate_kernel(
    hidden_ptr,  # [rows, width], overwritten
    first_ptr,  # [rows, width], or twice as wide with a gate: the first product
    bias_ptr,  # [experts, as wide] or None
    routes,
    part,
    gate,
    width,
    bias_strides,
    BLOCK: tl.constexpr,
):
    """One program covers one choice."""
    token, rank = tl.program_id(0).to(tl.int64) // routes.top_k, tl.program_id(0) % routes.top_k
    expert, row = _found(routes, part, token, rank)
    wide = width if gate.GATING == "none" else 2 * width
    first, share = (first_ptr + row * wide, 1, wide), _share(routes, token, rank, 1)
    for start in range(0, tl.where(row < 0, 0, width), BLOCK):
        if gate.GATING == "interleaved":
            both = _biased(first, share, bias_ptr, bias_strides, expert, 2 * start, 2 * BLOCK)
            gates, values = tl.split(tl.reshape(both, (BLOCK, 2)))
        else:
            gates = _biased(first, share, bias_ptr, bias_strides, expert, start, BLOCK)
        if gate.GATING == "halves":
            values = _biased(first, share, bias_ptr, bias_strides, expert, width + start, BLOCK)
        result = activated(gate, gates) if gate.GATING == "none" else gated(gate, gates, values)
        store_tile((hidden_ptr + row * width, 1, width), start, result)


@triton.jit(do_not_specialize=["choices"])
def _mix_kernel(
    out_ptr,  # [tokens, width], overwritten in the last pass
    sums_ptr,  # [tokens, width] float32, which the passes before it add to
    results_ptr,  # [rows, width] float32
    bias_ptr,  # [experts, width] or None
    routes,
    part,
    choices,
    width,
    out_strides,
    bias_strides,
    BLOCK: tl.constexpr,
):
    """One program covers a tile of one token."""
    token, out, start = own_tile(out_ptr, out_strides, width, BLOCK)
    sums, total = (sums_ptr + token * width, 1, width), tl.zeros((BLOCK,), tl.float32)
    if part.start > 0:
        total = load_tile(sums, start, BLOCK)
    for rank in range(routes.top_k):
        expert, row = _found(routes, part, token, rank)
        if row >= 0:
            own = (results_ptr + row * width, 1, width)
            result = _biased(own, 1.0, bias_ptr, bias_strides, expert, start, BLOCK)
            total += _share(routes, token, rank, 0) * result
    if part.start + part.rows < choices:
        tl.debug_barrier()
        store_tile(sums, start, total)
    else:
        store_tile(out, start, total)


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
    w13_bias: TensorSpec | None,
    w2_bias: TensorSpec | None,
    activation: str,
    gating: str,
    limit: float,
    alpha: float,
    beta: float,
    weigh_input: bool,
    expert_map: TensorSpec | None,
    w13_output_scales: TensorSpec | None,
    w2_output_scales: TensorSpec | None,
    w13_input_scales: TensorSpec | None,
    w2_input_scales: TensorSpec | None,
) -> Launches:
    tokens, size = input.expect(FLOATS, "tokens", "hidden")
    out.expect(input.dtype, tokens, size)
    _, top_k = topk_ids.expect(INDICES, tokens, "top_k")
    topk_weights.expect(FLOATS, tokens, top_k)
    if w13.ndim not in (3, 6):
        raise w13.error("[experts, 2 * intermediate, hidden], or that packed", f"shape {w13.shape}")
    if (width := intermediate_size) < 1:
        raise expected("intermediate_size", "a positive size", width)
    gate = gate_of(activation, gating, limit, alpha, beta)
    experts, choices, settings = w13.shape[0], tokens * top_k, (group_size, round_input)
    wide = width if gating == "none" else 2 * width
    given = w13_scales, w13_zeros, *settings, w13_output_scales, w13_input_scales
    up = Weight(w13, input.dtype, wide, size, (experts,), *given)
    given = w2_scales, w2_zeros, *settings, w2_output_scales, w2_input_scales
    down = Weight(w2, input.dtype, size, width, (experts,), *given)
    for bias, weight in (w13_bias, up), (w2_bias, down):
        if bias:
            bias.expect(FLOATS, experts, weight.outputs)
    known = expert_map.expect(INDICES, "all experts")[0] if expert_map else experts
    target.allow_in_place(out, input)  # only the last launch writes it
    if not out.numel:
        return
    yield from require_below(target, topk_ids, known, padded=True)
    if expert_map:
        yield from require_below(target, expert_map, experts, padded=True)
    tables: Any = topk_ids, *topk_ids.strides, topk_weights, *topk_weights.strides
    routes = _Routes._make((*tables, top_k, experts, known, +weigh_input, as_vector(expert_map)))
    row_bytes = 4 * (wide + size) + width * input.dtype.itemsize
    passes = max(ceil_div(choices * row_bytes, _PASS_BYTES[target.gpu_tiles]), 1)
    rows = max(ceil_div(choices, passes), 1)
    spans = Scratch(torch.int32, (busy := min(experts, choices), 3))
    places, by_token, by_row, owners = (Scratch(torch.int32, (choices,)) for _ in range(4))
    first, results = (Scratch(torch.float32, (rows, columns)) for columns in (wide, size))
    hidden = Scratch(input.dtype, (rows, width))
    sums = Scratch(torch.float32, (tokens if passes > 1 else 1, size))
    yield Launch(
        _sort_kernel, (busy,), work=busy * choices, routes=routes, tokens=tokens, pass_rows=rows,
        spans=spans, places=places, sources=by_token, rows=by_row, owners=owners, BLOCK=64,
    )  # fmt: skip
    for start in range(0, max(choices, 1), rows):
        count = min(rows, choices - start) if busy else 0
        shared: dict[str, Any] = {"routes": routes, "part": _Pass(places, start, rows)}
        lists = Lists(spans, by_token, start, count, owners)
        yield from product(target, first, input, up, lists=lists)
        yield Launch(
            _gate_kernel, (choices,), work=count * width, BLOCK=_BLOCK,
            hidden=hidden, first=first, bias=w13_bias, gate=gate, width=width, **shared,
        )  # fmt: skip
        yield from product(target, results, hidden, down, lists=lists._replace(sources=by_row))
        yield Launch(
            _mix_kernel, (tokens * ceil_div(size, _BLOCK),), work=count * size, BLOCK=_BLOCK,
            out=out, sums=sums, results=results, bias=w2_bias, choices=choices, width=size,
            **shared,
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
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    activation: str = "silu",
    gating: str = "halves",
    limit: float = 0.0,
    alpha: float = 1.0,
    beta: float = 0.0,
    weigh_input: bool = False,
    expert_map: Tensor | None = None,
    w13_output_scales: Tensor | None = None,
    w2_output_scales: Tensor | None = None,
    w13_input_scales: Tensor | None = None,
    w2_input_scales: Tensor | None = None,
) -> None:
    def times(x: Tensor, outputs: int, *parts: Tensor | None) -> Tensor:
        weight, scales, zeros, ahead, after = (y if y is None else y[expert] for y in parts)
        assert weight is not None
        x = x if ahead is None else x * ahead
        if scales is None:
            weight = plain_ref(weight, outputs, x.shape[1])
        else:
            weight = dequantise(Quantised(weight, scales, zeros, group_size), outputs, x.shape[1])
            x = rounded_ref(x, group_size) if round_input else x
        return x.float() @ weight.float().T * (1 if after is None else after)

    def biased(x: Tensor, bias: Tensor | None) -> Tensor:
        return x if bias is None else x + bias[expert]

    total, ids = torch.zeros_like(input, dtype=torch.float32), local_ids_ref(topk_ids, expert_map)
    wide = intermediate_size * (1 if gating == "none" else 2)
    up = w13, w13_scales, w13_zeros, w13_input_scales, w13_output_scales
    down = w2, w2_scales, w2_zeros, w2_input_scales, w2_output_scales
    for expert in ids[ids >= 0].unique().tolist():
        tokens, choices = torch.where(ids == expert)
        shares = topk_weights[tokens, choices, None].float()
        before, after = (shares, 1) if weigh_input else (1, shares)
        first = biased(times(input[tokens], wide, *up) * before, w13_bias)
        hidden = gated_ref(first, activation, gating, limit, alpha, beta).to(input.dtype)
        result = times(hidden, input.shape[1], *down)
        total.index_add_(0, tokens, biased(result, w2_bias) * after)
    out.copy_(total)
