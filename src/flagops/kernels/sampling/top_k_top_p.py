"""Top-k and top-p masking without a sort.

Both keep the logits above a threshold, which bisection finds: each pass weighs the values above a
pivot, by count for top-k and by probability for top-p. Once few candidates remain they are copied
aside, so that later passes are short. Ties at the threshold go to the lower index. NaN is dropped,
and a row with nothing above -inf is left alone. Where it can, the search covers only a list of the
row's top: a GPU's comes from `shortlist`, and a CPU's from `_list_top`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flagops.kernels.common import INF, as_vector, row_programs
from flagops.kernels.sampling.shortlist import filters, shortlist
from flagops.runtime.plan import Launch, Launches, Scratch, Target
from flagops.runtime.spec import FLOATS, INDICES, TensorSpec

# Top-k's first pivot: a logit this far below the best has under a thousandth of its probability.
TOP_K_DEPTH = tl.constexpr(7.0)
# Top-p's first list stops this far short of the safe depth, at which every dropped logit would lie
# right at the cut. Most lie far below it.
TOP_P_DARE = tl.constexpr(2.0)
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def _tile(values, start, BLOCK: tl.constexpr):
    """BLOCK of the (pointer, stride, count) values, as float32."""
    places = (start + tl.arange(0, BLOCK)).to(tl.int64)
    return tl.load(values[0] + places * values[1], places < values[2], -INF).to(tl.float32)


@triton.jit
def _weight(x, best):
    return tl.where(x == best, 1.0, tl.exp(x - best))  # the best may be +inf


@triton.jit
def _pack(values, low, high, to_ptr, BLOCK: tl.constexpr):
    """Copy the values from `low` to `high` aside, in order, and count them."""
    kept = 0
    for start in range(0, values[2], BLOCK):
        x = _tile(values, start, BLOCK)
        inside = x >= low
        if high is not None:
            inside &= x <= high
        count = tl.sum(inside.to(tl.int32))
        tl.store(to_ptr + (kept + tl.cumsum(inside.to(tl.int32)) - 1), x, inside)
        kept += count
    tl.debug_barrier()
    return kept


@triton.jit
def _mass(values, best, BLOCK: tl.constexpr):
    total = 0.0
    for start in range(0, values[2], BLOCK):
        total += tl.sum(tl.exp(_tile(values, start, BLOCK) - best))
    return total


@triton.jit
def _list_top(row, k, p, list_ptr, BLOCK: tl.constexpr):
    """List the row's top, down to where it holds all that the filters keep.

    Returns the list's length, and the row's mass if top-p is to be taken of that.
    """
    best, whole, depth = -INF, 0.0, TOP_K_DEPTH
    by_mass = k >= row[2]
    for start in range(0, row[2], BLOCK):
        x = _tile(row, start, BLOCK)
        earlier, best = best, tl.maximum(best, tl.max(x))
        if by_mass & (best > -INF):
            whole = whole * _weight(earlier, best) + tl.sum(tl.exp(x - best))
    if by_mass:
        # What lies deeper than this and TOP_P_DARE together is too light to matter.
        depth = tl.maximum(tl.log(row[2] / ((1 - p) * whole)) - TOP_P_DARE, 1.0)
    length, short = 0, True
    tries = tl.where((tl.abs(best) < INF) & (whole < INF), 2, 0)  # a NaN makes the mass NaN
    while short & (tries > 0):
        length = _pack(row, best - depth, None, list_ptr, BLOCK)
        short = length < k
        if by_mass:
            short = _mass((list_ptr, 1, length), best, BLOCK) < p * whole
        depth += tl.where(by_mass, TOP_P_DARE, depth)
        tries -= 1
    if short:
        length, whole = _pack(row, LOWEST, None, list_ptr, BLOCK), 0.0
    return length, whole


@triton.jit
def _narrow(values, bracket, goal, best, enough, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """Shrink the bracket until it holds one distinct value, or at most `enough` values.

    `low` and `high` are values of the row with the threshold between them, `above` is the weight
    beyond `high`, and `candidates` is at least the number of values in the bracket. A pivot lies
    at most `depth` below `high`, a guess that doubles with each pass.
    """
    low, high, above, candidates, depth = bracket
    while (low < high) & (candidates > enough):
        pivot = tl.maximum(0.5 * low + 0.5 * high, high - depth)
        pivot = tl.where((pivot > low) & (pivot <= high), pivot, high)
        count, mass, next_up, next_down = 0, 0.0, high, low
        for start in range(0, values[2], BLOCK):
            x = _tile(values, start, BLOCK)
            upper = (x >= pivot) & (x <= high)
            count += tl.sum(upper.to(tl.int32))
            if BY_MASS:
                mass += tl.sum(tl.where(upper, _weight(x, best), 0.0))
            next_up = tl.minimum(next_up, tl.min(tl.where(x >= pivot, x, high)))
            next_down = tl.maximum(next_down, tl.max(tl.where(x < pivot, x, low)))
        weight = above + (mass if BY_MASS else count.to(tl.float32))
        if weight >= goal:
            low, candidates = next_up, count
        else:
            high, above, candidates = next_down, weight, candidates - count
        depth *= 2
    return low, high, above


@triton.jit
def _threshold(
    row,
    bracket,
    goal,
    best,
    spare_ptr,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPARE: tl.constexpr,
    SPARE_BLOCK: tl.constexpr,
):
    """The value at which the weight from the top reaches `goal`, and the weight above it."""
    enough = SPARE if SPARE_BLOCK == SPARE else tl.minimum(row[2] // 4, SPARE)
    low, high, above = _narrow(row, bracket, goal, best, enough, BY_MASS, BLOCK)
    if low < high:
        kept = _pack(row, low, high, spare_ptr, BLOCK)
        low, high, above = _narrow(
            (spare_ptr, 1, kept), (low, high, above, kept, INF), goal, best, 0, BY_MASS, SPARE_BLOCK
        )
        tl.debug_barrier()
    return low, above


@triton.jit
def _drop_below(row, threshold, ties_left, BLOCK: tl.constexpr):
    for start in range(0, row[2], BLOCK):
        x = _tile(row, start, BLOCK)
        places = (start + tl.arange(0, BLOCK)).to(tl.int64)
        ties = tl.sum((x == threshold).to(tl.int32))
        if ties <= ties_left:
            tl.store(row[0] + places * row[1], tl.where(x >= threshold, x, -INF), places < row[2])
        else:
            x = _tile(row, start, BLOCK)  # again, or a CPU would set every tile aside
            early = tl.cumsum((x == threshold).to(tl.int32)) <= ties_left
            keep = (x > threshold) | ((x == threshold) & early)
            tl.store(row[0] + places * row[1], tl.where(keep, x, -INF), places < row[2])
        ties_left = tl.maximum(ties_left - ties, 0)


@triton.jit
def _mask_row(
    masked,
    row,  # `masked`, or its top
    k,
    p,
    whole,  # 0, or the mass of the row that `row` is the top of
    spare_ptr,
    BLOCK: tl.constexpr,
    SPARE: tl.constexpr,
    SPARE_BLOCK: tl.constexpr,
):
    vocab = row[2]
    best, threshold = -INF, INF
    for start in range(0, vocab, BLOCK):
        x = _tile(row, start, BLOCK)
        best = tl.maximum(best, tl.max(tl.where(x > -INF, x, -INF)))
        threshold = tl.minimum(threshold, tl.min(tl.where(x > -INF, x, INF)))
    if best > -INF:
        ties_kept = tl.cast(vocab, tl.float32)
        if k < vocab:
            bracket = (threshold, best, 0.0, tl.cast(vocab, tl.int32), TOP_K_DEPTH)
            threshold, above = _threshold(
                row, bracket, k.to(tl.float32), best, spare_ptr, False, BLOCK, SPARE, SPARE_BLOCK
            )
            ties_kept = k - above
        if p < 1.0:
            total, square_gap, ties, candidates = 0.0, 0.0, 0, 0
            for start in range(0, vocab, BLOCK):
                x = _tile(row, start, BLOCK)
                weight = tl.where(x > threshold, _weight(x, best), 0.0)
                total += tl.sum(weight)
                square_gap += tl.sum(tl.where(weight > 0, weight * (best - x) * (best - x), 0.0))
                ties += tl.sum((x == threshold).to(tl.int32))
                candidates += tl.sum((x >= threshold).to(tl.int32))
            ties_kept = tl.minimum(ties_kept, ties.to(tl.float32))
            goal = p * tl.maximum(total + ties_kept * _weight(threshold, best), whole)
            # Where the cut would be, were the gap to the best logit half-normal under the softmax.
            depth = tl.sqrt(square_gap / total * -1.2 * tl.log(1 - p))
            depth = tl.where(depth > 1, depth, 1.0)
            cut, mass_above = _threshold(
                row, (threshold, best, 0.0, candidates, depth), goal, best, spare_ptr, True,
                BLOCK, SPARE, SPARE_BLOCK,
            )  # fmt: skip
            needed = tl.maximum(tl.ceil(tl.math.div_rn(goal - mass_above, _weight(cut, best))), 1.0)
            ties_kept = tl.minimum(needed, tl.where(cut == threshold, ties_kept, vocab))
            threshold = cut
        _drop_below(masked, threshold, ties_kept.to(tl.int32), BLOCK)


@triton.jit(do_not_specialize=["batch"])
def _apply_top_k_top_p_kernel(
    logits_ptr,  # [batch, vocab], overwritten
    ks,  # a Vector [batch], or None; outside [1, vocab) means off
    ps,  # likewise; 1 or more means off
    spare_ptr,  # [programs, SPARE] scratch
    tops_ptr,  # [programs, vocab] scratch, or None if there are shortlists
    lists,  # the shortlists, or None
    batch,
    vocab,
    logits_strides,
    ALIGNMENT: tl.constexpr,  # of rows, in bytes
    BLOCK: tl.constexpr,
    SPARE: tl.constexpr,
    SPARE_BLOCK: tl.constexpr,
):
    """One program covers whole rows, in turn."""
    spare_ptr += tl.program_id(0) * SPARE
    for index in range(tl.program_id(0).to(tl.int64), batch, tl.num_programs(0)):
        k, p = filters(ks, ps, index, vocab)
        if (k < vocab) | (p < 1.0):
            row = (logits_ptr + index * logits_strides[0], logits_strides[1], vocab)
            searched, whole = row, 0.0
            if lists is not None:
                length = tl.load(lists.lengths_ptr + index) // 16 * 16  # says loads may be wide
                listed, whole = length > 0, tl.load(lists.totals_ptr + index, length > 0, 0.0)
                # Chosen as integers: Triton 3.6 cannot compile a choice of pointers for AMD.
                own_list = lists.values_ptr + index * lists.CAPACITY
                first = tl.where(listed, own_list.to(tl.int64), row[0].to(tl.int64))
                first = tl.multiple_of(first.to(logits_ptr.dtype), ALIGNMENT)
                searched = (first, tl.where(listed, 1, row[1]), tl.where(listed, length, vocab))
                masked = searched
            else:
                top_ptr = tops_ptr + tl.program_id(0).to(tl.int64) * vocab
                length, whole = _list_top(row, k, p, top_ptr, BLOCK)
                masked, searched = row, (top_ptr, 1, length)
            _mask_row(masked, searched, k, p, whole, spare_ptr, BLOCK, SPARE, SPARE_BLOCK)
            if lists is not None:
                tl.debug_barrier()
                for start in range(0, length, BLOCK):
                    places = start + tl.arange(0, BLOCK)
                    own_tokens = lists.tokens_ptr + index * lists.CAPACITY
                    tokens = tl.load(own_tokens + places, places < length, -1)
                    dropped = (_tile(searched, start, BLOCK) == -INF) & (tokens >= 0)
                    tl.store(row[0] + tokens.to(tl.int64) * row[1], -INF, dropped)


def apply_top_k_top_p(
    target: Target, logits: TensorSpec, k: TensorSpec | None, p: TensorSpec | None
) -> Launches:
    batch, vocab = logits.expect(FLOATS, "batch", "vocab")
    if k:
        k.expect(INDICES, batch)
    if p:
        p.expect((torch.float32, logits.dtype), batch)
    if not (k or p) or vocab < 2:
        return
    programs = row_programs(target, batch, per_worker=4)
    spare = target.tile("SPARE", cpu=(16384, 4096), gpu=(1024, 2048))
    wide = target.gpu_tiles and logits.aligned and logits.strides[0] % 16 == 0
    ks, ps = as_vector(k), as_vector(p)
    lists = (yield from shortlist(target, logits, ks, ps)) if target.gpu_tiles else None
    yield Launch(
        _apply_top_k_top_p_kernel,
        (programs,),
        work=16 * logits.numel,
        uneven=True,
        num_warps=8,
        logits=logits,
        ks=ks,
        ps=ps,
        lists=lists,
        spare=Scratch(torch.float32, (programs, spare)),
        tops=None if target.gpu_tiles else Scratch(torch.float32, (programs, vocab)),
        batch=batch,
        vocab=vocab,
        BLOCK=target.tile("BLOCK", cpu=(2048, 1024, 4096), gpu=(4096, 2048)),
        SPARE=spare,
        SPARE_BLOCK=spare if target.gpu_tiles else 256,
        ALIGNMENT=16 if wide else logits.dtype.itemsize,
    )


def ranked_ref(logits: Tensor, k: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Logits from best to worst with top-k applied, their ids, and the probability before each."""
    x = logits.float()
    ranked, ids = torch.where(x.isnan(), -torch.inf, x).sort(dim=1, descending=True, stable=True)
    if k is not None:
        ranks = torch.arange(logits.shape[1], device=logits.device)
        ranked = ranked.masked_fill((ranks >= k[:, None]) & (k[:, None] > 0), -torch.inf)
    weights = torch.where(ranked == ranked[:, :1], 1, (ranked - ranked[:, :1]).exp()).double()
    return ranked, ids, (weights.cumsum(1) - weights) / weights.sum(1, keepdim=True)


def apply_top_k_top_p_ref(logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    ranked, ids, before = ranked_ref(logits, k)
    if p is not None:
        beyond = (before >= p[:, None]) & (before > 0) & (p[:, None] < 1)
        ranked = ranked.masked_fill(beyond, -torch.inf)
    logits.scatter_(1, ids, ranked.to(logits.dtype))
