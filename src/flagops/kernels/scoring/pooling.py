"""From attention mass by slot and head to one score per group of tokens."""

import torch
import triton
import triton.language as tl

from flagops.checks import expected
from flagops.kernels.common import INF, as_table, require_below
from flagops.kernels.scoring.logits import Scores, head_start
from flagops.runtime.plan import Launch, Launches, Scratch, Target, ceil_div
from flagops.runtime.spec import INDICES, TensorSpec

_TOKENS, _GROUPS = 256, 16


@triton.jit(do_not_specialize=["slots"])
def _pool_kernel(
    pooled_ptr,  # [seqs, count] scratch, overwritten
    ordered_ptr,  # [programs, TOKENS + 2 * RADIUS] scratch
    mass,  # Scores
    order,  # a Table [seqs, count]: each token's slot, oldest first; negative is padding
    slots,
    heads,
    RADIUS: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """One program reads TOKENS tokens, and covers all but the RADIUS at each end.

    Each head is first put in order, so that a token is gathered once and not once per neighbour.
    """
    count = order.width
    tiles, lanes = tl.cdiv(count, TOKENS - 2 * RADIUS), tl.arange(0, TOKENS)
    seq = (tl.program_id(0) // tiles).to(tl.int64)
    tokens = tl.program_id(0) % tiles * (TOKENS - 2 * RADIUS) - RADIUS + lanes
    at = seq * order.row_stride + tokens.to(tl.int64) * order.step
    slot = tl.load(order.ptr + at, (tokens >= 0) & (tokens < count), -1)
    slot = tl.where(slot < slots, slot, -1).to(tl.int32)
    ordered = ordered_ptr + tl.program_id(0).to(tl.int64) * (TOKENS + 2 * RADIUS) + RADIUS + lanes
    total = tl.zeros((TOKENS,), tl.float32)
    for head in range(heads):
        head_ptr = head_start(mass, seq, tl.cast(head, tl.int64))
        tl.store(ordered, tl.load(head_ptr + slot.to(tl.int64) * mass.slot_stride, slot >= 0, -INF))
        tl.debug_barrier()
        best = tl.load(ordered - RADIUS)
        for distance in tl.static_range(1 - RADIUS, RADIUS + 1):
            best = tl.maximum(best, tl.load(ordered + distance))
        total += best
        tl.debug_barrier()
    covered = (lanes >= RADIUS) & (lanes < TOKENS - RADIUS) & (tokens < count)
    tl.store(pooled_ptr + seq * count + tokens, tl.where(slot >= 0, total, 0.0), covered)


@triton.jit(do_not_specialize=["count", "group_size"])
def _sum_groups_kernel(
    out,  # a Table [seqs, groups] float32, overwritten
    pooled_ptr,  # [seqs, count]
    count,
    group_size,
    GROUPS: tl.constexpr,
):
    """One program covers GROUPS groups of one sequence."""
    tiles = tl.cdiv(out.width, GROUPS)
    seq = (tl.program_id(0) // tiles).to(tl.int64)
    numbers = tl.program_id(0) % tiles * GROUPS + tl.arange(0, GROUPS)
    scores = tl.zeros((GROUPS,), tl.float32)
    for first in range(0, group_size, 8):
        members = first + tl.arange(0, 8)[None, :]
        tokens = numbers[:, None] * group_size + members
        mask = (members < group_size) & (tokens < count)
        scores += tl.sum(tl.load(pooled_ptr + seq * count + tokens, mask, 0.0), 1)
    at = seq * out.row_stride + numbers.to(tl.int64) * out.step
    tl.store(out.ptr + at, scores, numbers < out.width)


def pooled_scores(
    target: Target,
    scores: TensorSpec,
    mass: TensorSpec,
    order: TensorSpec,
    radius: int,
    group_size: int,
) -> Launches:
    seqs, heads, slots = mass.expect(torch.float32, "sequences", "heads", "slots")
    _, count = order.expect(INDICES, seqs, "tokens")
    if not 0 <= radius <= 15:
        raise expected("radius", "0 to 15", radius)
    if group_size < 1:
        raise expected("group_size", "a positive size", group_size)
    _, groups = scores.expect(torch.float32, seqs, ceil_div(count, group_size))
    yield from require_below(target, order, slots, padded=True)
    pooled = Scratch(torch.float32, (seqs, count))
    programs = seqs * ceil_div(count, _TOKENS - 2 * radius)
    yield Launch(
        _pool_kernel,
        (programs,),
        work=order.numel * heads * 8,
        pooled=pooled,
        ordered=Scratch(torch.float32, (programs, _TOKENS + 2 * radius)),
        mass=Scores(mass, *mass.strides),
        order=as_table(order),
        slots=slots,
        heads=heads,
        RADIUS=radius,
        TOKENS=_TOKENS,
    )
    yield Launch(
        _sum_groups_kernel,
        (seqs * ceil_div(groups, _GROUPS),),
        work=order.numel,
        out=as_table(scores),
        pooled=pooled,
        count=count,
        group_size=min(group_size, count),
        GROUPS=_GROUPS,
    )


def pooled_scores_ref(
    scores: torch.Tensor, mass: torch.Tensor, order: torch.Tensor, radius: int, group_size: int
) -> None:
    if not scores.numel():
        return
    real = (order >= 0)[:, None]
    ordered = mass.gather(2, order.clamp(min=0).long()[:, None].expand(-1, mass.shape[1], -1))
    ordered = torch.where(real, ordered, -torch.inf)
    pooled = torch.nn.functional.max_pool1d(ordered, 2 * radius + 1, 1, radius)
    tokens = torch.where(real, pooled, 0).sum(1)
    tokens = torch.nn.functional.pad(tokens, (0, -order.shape[1] % group_size))
    scores.copy_(tokens.unflatten(1, (-1, group_size)).sum(2))
