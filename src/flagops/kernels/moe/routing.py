"""Mixture-of-experts routing: choosing experts, grouping tokens by expert, and summing."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flagops.checks import expected
from flagops.kernels.common import rows_for_wide_loads, warps_for
from flagops.kernels.moe.expert_map import local_ids, local_ids_ref
from flagops.kernels.rows import load_tile, own_place, store_tile
from flagops.lowering.tuples import varying
from flagops.runtime.plan import Launch, Launches, Scratch, Target, ceil_div, power_of_two
from flagops.runtime.spec import FLOATS, INDICES, TensorSpec

INF = tl.constexpr(float("inf"))
HUGE = tl.constexpr(1.5e38)  # twice this is finite
_MOST_PROGRAMS = 128  # that group tokens on a GPU
_TAKEN = tl.constexpr(-0x7F800000)  # -inf, flipped


@triton.jit
def _flipped(bits):
    """A float's bits as an integer of like order, and back. Warps reduce integers faster."""
    return tl.where(bits < 0, -(2**31) - bits, bits)


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["padding_ptr"])
def _topk_softmax_kernel(
    weights_ptr,  # [num_tokens, k] float32, overwritten
    indices_ptr,  # [num_tokens, k], overwritten
    sources_ptr,  # [num_tokens, k], overwritten
    logits_ptr,  # [num_tokens, NUM_EXPERTS]
    padding_ptr,  # [num_tokens] bool or None; such a token gets expert -1
    num_tokens,
    k,
    weights_strides,
    indices_strides,
    sources_strides,
    logits_strides,
    padding_strides,
    RENORMALISE: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
):
    """One program covers TOKENS tokens."""
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    experts, ranks = tl.arange(0, EXPERTS)[None, :], tl.arange(0, RANKS)[None, :]
    at = tokens * logits_strides[0] + experts.to(tl.int64) * logits_strides[1]
    x = tl.load(logits_ptr + at, (tokens < num_tokens) & (experts < NUM_EXPERTS), 0.0).to(
        tl.float32
    )
    # Only padding and experts already taken are -inf, so that ids are distinct whatever came in.
    x = tl.where(experts < NUM_EXPERTS, tl.where(x > -HUGE, tl.minimum(x, HUGE), -HUGE), -INF)
    keys = _flipped(x.to(tl.int32, bitcast=True))
    best = _flipped(tl.max(keys, 1)).to(tl.float32, bitcast=True)[:, None]
    if not RENORMALISE:
        total = tl.sum(tl.exp(x - best), 1)[:, None]
    chosen, ids = tl.full((TOKENS, RANKS), _TAKEN, tl.int32), tl.zeros((TOKENS, RANKS), tl.int32)
    for rank in range(k):
        top = tl.max(keys, 1)[:, None]
        expert = tl.min(tl.where(keys == top, experts, EXPERTS), 1)[:, None]
        chosen, ids = tl.where(ranks == rank, top, chosen), tl.where(ranks == rank, expert, ids)
        keys = tl.where(experts == expert, _TAKEN, keys)
    weights = tl.exp(_flipped(chosen).to(tl.float32, bitcast=True) - best)
    if RENORMALISE:
        total = tl.sum(weights, 1)[:, None]
    mask = (tokens < num_tokens) & (ranks < k)
    if padding_ptr is not None:
        ids = tl.where(
            tl.load(padding_ptr + tokens * padding_strides[0], tokens < num_tokens), -1, ids
        )
    tl.store(
        weights_ptr + tokens * weights_strides[0] + ranks * weights_strides[1],
        weights / total,
        mask,
    )
    tl.store(indices_ptr + tokens * indices_strides[0] + ranks * indices_strides[1], ids, mask)
    sources = ranks * num_tokens + tokens.to(tl.int32)
    tl.store(sources_ptr + tokens * sources_strides[0] + ranks * sources_strides[1], sources, mask)


def topk_softmax(
    target: Target,
    topk_weights: TensorSpec,
    topk_indices: TensorSpec,
    token_expert_indices: TensorSpec,
    gating_output: TensorSpec,
    renormalize: bool,
    is_padding: TensorSpec | None = None,
) -> Launches:
    tokens, experts = gating_output.expect(FLOATS, "tokens", "experts")
    _, k = topk_weights.expect(torch.float32, tokens, "k")
    if not 1 <= k <= experts:
        raise topk_weights.error(f"1 to {experts} experts per token", k)
    topk_indices.expect((*INDICES, torch.uint32), tokens, k)
    token_expert_indices.expect(INDICES, tokens, k)
    if is_padding:
        is_padding.expect(torch.bool, tokens)
    padded = power_of_two(experts)
    rows = rows_for_wide_loads(
        target, 1 if target.gpu_tiles else 4, padded * gating_output.dtype.itemsize
    )
    yield Launch(
        _topk_softmax_kernel,
        (ceil_div(tokens, rows),),
        work=gating_output.numel * (k + 2),
        num_warps=1,
        weights=topk_weights,
        indices=topk_indices,
        sources=token_expert_indices,
        logits=gating_output,
        padding=is_padding,
        num_tokens=tokens,
        k=k,
        RENORMALISE=renormalize,
        NUM_EXPERTS=experts,
        TOKENS=rows,
        EXPERTS=padded,
        RANKS=power_of_two(k),
    )


def topk_softmax_ref(
    topk_weights: torch.Tensor,
    topk_indices: torch.Tensor,
    token_expert_indices: torch.Tensor,
    gating_output: torch.Tensor,
    renormalize: bool = False,
    is_padding: torch.Tensor | None = None,
) -> None:
    (tokens, k), x = topk_weights.shape, gating_output.float()
    ids = x.sort(dim=1, descending=True, stable=True).indices[:, :k]
    weights = x.softmax(1).gather(1, ids)
    topk_weights.copy_(weights / weights.sum(1, keepdim=True) if renormalize else weights)
    topk_indices.copy_(ids if is_padding is None else ids.masked_fill(is_padding[:, None], -1))
    token_expert_indices.copy_(torch.arange(k * tokens, device=x.device).view(k, tokens).T)


@triton.jit(do_not_specialize=["map_size"], do_not_specialize_on_alignment=["ids_ptr", "map_ptr"])
def _moe_sum_kernel(
    out_ptr,  # [tokens, hidden], overwritten
    x_ptr,  # [tokens, K, hidden]
    ids_ptr,  # [tokens, K] or None; a negative expert's row is not read
    map_ptr,  # [map_size] or None; likewise for an expert that it makes negative
    hidden,
    map_size,
    out_strides,
    x_strides,
    ids_strides,
    map_strides,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program covers BLOCK values of one token."""
    token, start = own_place(hidden, BLOCK)
    row_ptr, total = x_ptr + token * x_strides[0], tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(K):
        width = hidden
        if ids_ptr is not None:
            expert = tl.load(ids_ptr + token * ids_strides[0] + rank * ids_strides[1])
            width = tl.where(local_ids(expert, map_ptr, map_strides, map_size) < 0, 0, hidden)
        total += load_tile((row_ptr, x_strides[2], width), start, BLOCK)
        row_ptr += x_strides[1]
    store_tile((out_ptr + token * out_strides[0], out_strides[1], hidden), start, total)


def moe_sum(
    target: Target,
    input: TensorSpec,
    output: TensorSpec,
    topk_ids: TensorSpec | None = None,
    expert_map: TensorSpec | None = None,
) -> Launches:
    tokens, k, hidden = input.expect(FLOATS, "tokens", "k", "hidden")
    output.expect(input.dtype, tokens, hidden)
    if topk_ids:
        topk_ids.expect(INDICES, tokens, k)
    elif expert_map:
        raise expert_map.error("topk_ids with it", "none")
    block = target.tile("BLOCK", cpu=(4096, 1024), gpu=(1024, 2048))
    yield Launch(
        _moe_sum_kernel,
        (tokens * ceil_div(hidden, block),),
        work=input.numel // 2,
        num_warps=warps_for(target, block * input.dtype.itemsize),
        out=output,
        x=input,
        ids=topk_ids,
        map=expert_map,
        map_size=expert_map.expect(INDICES, "experts")[0] if expert_map else 0,
        hidden=hidden,
        K=k,
        BLOCK=block,
    )


def moe_sum_ref(
    input: torch.Tensor,
    output: torch.Tensor,
    topk_ids: torch.Tensor | None = None,
    expert_map: torch.Tensor | None = None,
) -> None:
    if topk_ids is not None:
        input = input.masked_fill(local_ids_ref(topk_ids, expert_map)[:, :, None] < 0, 0)
    output.copy_(input.sum(1, dtype=torch.float32))


@varying("ids_ptr", "map_ptr", "total", "chunk")
class _Choices(NamedTuple):
    ids_ptr: Any  # [tokens, k]
    ids_strides: tuple[int, ...]
    map_ptr: Any  # [num_experts] or None: the id that each is grouped by
    map_strides: tuple[int, ...] | None
    total: int
    chunk: int  # for a program
    k: int
    num_experts: int
    IDS: tl.constexpr  # that are read at once


@triton.jit
def _load_choices(choices, start, end):
    """IDS of them, their flat places, and which name an expert."""
    places, strides = start + tl.arange(0, choices.IDS), choices.ids_strides
    tokens, ranks = (places // choices.k).to(tl.int64), (places % choices.k).to(tl.int64)
    experts = tl.load(
        choices.ids_ptr + (tokens * strides[0] + ranks * strides[1]), places < end, -1
    )
    experts = local_ids(experts, choices.map_ptr, choices.map_strides, choices.num_experts)
    return experts.to(tl.int32), places, (experts >= 0) & (experts < choices.num_experts)


@triton.jit
def _fill_share(row, value):
    """The programs share the filling of a (pointer, stride, count) row."""
    for start in range(tl.program_id(0) * 1024, row[2], tl.num_programs(0) * 1024):
        store_tile(row, start, tl.full((1024,), value, tl.int32))


@triton.jit(do_not_specialize=["capacity", "num_blocks"])
def _count_experts_kernel(
    counts_ptr,  # [programs, EXPERTS] scratch, overwritten
    sorted_ptr,  # [capacity], filled with padding
    blocks_ptr,  # [num_blocks], filled with -1
    choices,
    capacity,
    num_blocks,
    sorted_strides,
    blocks_strides,
    EXPERTS: tl.constexpr,
):
    """One program counts one chunk of the choices."""
    _fill_share((sorted_ptr, sorted_strides[0], capacity), choices.total)
    _fill_share((blocks_ptr, blocks_strides[0], num_blocks), -1)
    counts_ptr += tl.program_id(0) * EXPERTS
    tl.store(counts_ptr + tl.arange(0, EXPERTS), 0)
    tl.debug_barrier()
    end = tl.minimum((tl.program_id(0) + 1) * choices.chunk, choices.total)
    for start in range(tl.program_id(0) * choices.chunk, end, choices.IDS):
        experts, _, real = _load_choices(choices, start, end)
        tl.atomic_add(counts_ptr + experts, 1, real, sem="relaxed", scope="cta")


@triton.jit(do_not_specialize=["block_size"], do_not_specialize_on_alignment=["total_ptr"])
def _place_choices_kernel(
    sorted_ptr,  # overwritten, as are the next two
    blocks_ptr,
    total_ptr,
    counts_ptr,  # [programs, EXPERTS]
    cursors_ptr,  # [programs, EXPERTS] scratch
    choices,
    block_size,
    sorted_strides,
    blocks_strides,
    EXPERTS: tl.constexpr,
    CHUNKS: tl.constexpr,
):
    """One program places one chunk of the choices, in order, after those of earlier chunks."""
    lanes = tl.arange(0, EXPERTS)
    totals, earlier = tl.zeros((EXPERTS,), tl.int32), tl.zeros((EXPERTS,), tl.int32)
    for first in range(0, tl.num_programs(0), CHUNKS):
        programs = first + tl.arange(0, CHUNKS)[:, None]
        counts = tl.load(counts_ptr + programs * EXPERTS + lanes, programs < tl.num_programs(0), 0)
        totals += tl.sum(counts, 0)
        earlier += tl.sum(tl.where(programs < tl.program_id(0), counts, 0), 0)
    padded = tl.cdiv(totals, block_size) * block_size
    tl.store(total_ptr, tl.sum(padded), tl.program_id(0) == 0)
    cursors_ptr += tl.program_id(0) * EXPERTS
    tl.store(cursors_ptr + lanes, tl.cumsum(padded) - padded + earlier)
    end = tl.minimum((tl.program_id(0) + 1) * choices.chunk, choices.total)
    for start in range(tl.program_id(0) * choices.chunk, end, choices.IDS):
        experts, places, real = _load_choices(choices, start, end)
        tl.debug_barrier()
        to = tl.load(cursors_ptr + experts, real, 0)
        if choices.IDS > 1:
            before = (experts[:, None] == experts[None, :]) & (places[None, :] < places[:, None])
            to += tl.sum((before & real[None, :]).to(tl.int32), 1)
        tl.store(sorted_ptr + to.to(tl.int64) * sorted_strides[0], places, real)
        block = (to // block_size).to(tl.int64)
        tl.store(blocks_ptr + block * blocks_strides[0], experts, real & (to % block_size == 0))
        tl.debug_barrier()
        tl.atomic_add(cursors_ptr + experts, 1, real, sem="relaxed", scope="cta")


def moe_align_block_size(
    target: Target,
    topk_ids: TensorSpec,
    num_experts: int,
    block_size: int,
    sorted_token_ids: TensorSpec,
    experts_ids: TensorSpec,
    num_tokens_post_pad: TensorSpec,
    expert_map: TensorSpec | None = None,
) -> Launches:
    _, k = topk_ids.expect(INDICES, "tokens", "k")
    for name, size in (("num_experts", num_experts), ("block_size", block_size)):
        if size < 1:
            raise expected(name, "a positive size", size)
    if expert_map:
        expert_map.expect(INDICES, num_experts)
    count = topk_ids.numel
    most_blocks = (count + min(count, num_experts) * (block_size - 1)) // block_size
    for out, needed in ((sorted_token_ids, most_blocks * block_size), (experts_ids, most_blocks)):
        if out.expect(torch.int32, "size")[0] < needed:
            raise out.error(f"at least {needed} entries, for the worst routing", out.shape[0])
    num_tokens_post_pad.expect_scalar(torch.int32)
    ids = target.tile("IDS", cpu=(1,), gpu=(64, 32))  # a CPU places them fastest one by one
    programs = counters = max(min(count // 2048, target.workers), 1)
    if target.gpu_tiles:
        programs = max(min(ceil_div(count, ids), _MOST_PROGRAMS), 1)
        # The counting programs also fill the outputs.
        counters = max(programs, min(ceil_div(sorted_token_ids.numel, 1024), _MOST_PROGRAMS))
    experts = power_of_two(num_experts)
    map_strides = expert_map.strides if expert_map else None
    given = topk_ids, topk_ids.strides, expert_map, map_strides
    shared: dict[str, Any] = {
        "work": 16 * count,
        "sorted": sorted_token_ids,
        "blocks": experts_ids,
        "counts": Scratch(torch.int32, (counters, experts)),
        "choices": _Choices(
            *given, count, ceil_div(count, programs), k, num_experts, tl.constexpr(ids)
        ),
        "EXPERTS": experts,
    }
    sizes: dict[str, Any] = {"capacity": sorted_token_ids.numel, "num_blocks": experts_ids.numel}
    yield Launch(_count_experts_kernel, (counters,), **shared, **sizes)
    yield Launch(
        _place_choices_kernel,
        (programs,),
        total=num_tokens_post_pad,
        cursors=Scratch(torch.int32, (programs, experts)),
        block_size=block_size,
        CHUNKS=max(4096 // experts, 1) if target.gpu_tiles else 1,
        **shared,
    )


def moe_align_block_size_ref(
    topk_ids: torch.Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: torch.Tensor,
    experts_ids: torch.Tensor,
    num_tokens_post_pad: torch.Tensor,
    expert_map: torch.Tensor | None = None,
) -> None:
    ids = local_ids_ref(topk_ids.flatten(), expert_map).long()
    places = ((ids >= 0) & (ids < num_experts)).nonzero()[:, 0]
    experts, order = ids[places].sort(stable=True)
    counts = experts.bincount(minlength=num_experts)
    blocks = (counts + block_size - 1) // block_size
    padding = blocks * block_size - counts
    to = torch.arange(len(experts), device=ids.device) + (padding.cumsum(0) - padding)[experts]
    sorted_token_ids.fill_(len(ids))[to] = places[order].int()
    owners = torch.repeat_interleave(blocks)
    experts_ids.fill_(-1)[: len(owners)] = owners
    num_tokens_post_pad.fill_(len(owners) * block_size)
