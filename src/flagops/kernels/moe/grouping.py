"""Once experts are chosen: grouping the tokens by expert, and summing the experts' results.

Under expert parallelism, a map gives each expert's id on this rank, or -1.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flagops.checks import expected
from flagops.kernels.common import Vector, as_vector, element, warps_for
from flagops.kernels.rows import load_tile, own_place, store_tile
from flagops.lowering.tuples import varying
from flagops.runtime.plan import Launch, Launches, Scratch, Target, ceil_div, power_of_two
from flagops.runtime.spec import FLOATS, INDICES, TensorSpec

_MOST_PROGRAMS = 128  # that group tokens on a GPU


@triton.jit
def local_ids(experts, expert_map, size):
    if expert_map is not None:
        known = (experts >= 0) & (experts < size)
        experts = tl.load(element(expert_map, experts.to(tl.int64)), known, -1)
    return experts


def local_ids_ref(experts: Tensor, expert_map: Tensor | None) -> Tensor:
    if expert_map is None:
        return experts
    known = (experts >= 0) & (experts < len(expert_map))
    return torch.nn.functional.pad(expert_map, (0, 1), value=-1)[experts.where(known, -1)]


@triton.jit(do_not_specialize=["map_size"], do_not_specialize_on_alignment=["ids_ptr"])
def _moe_sum_kernel(
    out_ptr,  # [tokens, hidden], overwritten
    x_ptr,  # [tokens, K, hidden]
    ids_ptr,  # [tokens, K] or None; a negative expert's row is not read
    expert_map,  # a Vector [map_size], or None; likewise for an expert that it makes negative
    hidden,
    map_size,
    out_strides,
    x_strides,
    ids_strides,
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
            width = tl.where(local_ids(expert, expert_map, map_size) < 0, 0, hidden)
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
        expert_map=as_vector(expert_map),
        map_size=expert_map.expect(INDICES, "experts")[0] if expert_map else 0,
        hidden=hidden,
        K=k,
        BLOCK=block,
    )


def moe_sum_ref(
    input: Tensor, output: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None
) -> None:
    if topk_ids is not None:
        input = input.masked_fill(local_ids_ref(topk_ids, expert_map)[:, :, None] < 0, 0)
    output.copy_(input.sum(1, dtype=torch.float32))


@varying("ids_ptr", "total", "chunk")
class _Choices(NamedTuple):
    ids_ptr: Any  # [tokens, k]
    ids_strides: tuple[int, ...]
    expert_map: Vector | None  # [num_experts]: the id that each is grouped by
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
    at = tokens * strides[0] + ranks * strides[1]
    experts = tl.load(choices.ids_ptr + at, places < end, -1)
    experts = local_ids(experts, choices.expert_map, choices.num_experts)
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
    given, chunk = (topk_ids, topk_ids.strides, as_vector(expert_map)), ceil_div(count, programs)
    shared: dict[str, Any] = {
        "work": 16 * count,
        "sorted": sorted_token_ids,
        "blocks": experts_ids,
        "counts": Scratch(torch.int32, (counters, experts)),
        "choices": _Choices(*given, count, chunk, k, num_experts, tl.constexpr(ids)),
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
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    expert_map: Tensor | None = None,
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
