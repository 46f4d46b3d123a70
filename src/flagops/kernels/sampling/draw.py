"""The sampler's last steps: min-p masking, and drawing a token."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from flagops.kernels.common import INF, as_vector, element, require_below
from flagops.kernels.rows import load_tile, own_tile, store_tile
from flagops.runtime.plan import Launch, Launches, Scratch, Target, ceil_div, power_of_two
from flagops.runtime.spec import FLOATS, INDICES, TensorSpec

# SplitMix64's increment and multipliers, as signed numbers.
_GAMMA, _MIX_1, _MIX_2 = (
    tl.constexpr(x - 2**64) for x in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


@triton.jit
def _best(row, BLOCK: tl.constexpr):
    """The largest logit. NaN is passed over."""
    best = -INF
    for start in range(0, row[2], BLOCK):
        best = tl.maximum(best, tl.max(load_tile(row, start, BLOCK, -INF)))
    return best


@triton.jit
def _weights(x, best, sharpness):
    """The best may be +inf, and so may the sharpness. NaN and -inf get nothing."""
    best = tl.maximum(best, -3.4028234e38)
    return tl.where(x < best, tl.exp((x - best) * sharpness), tl.where(x == best, 1.0, 0.0))


@triton.jit
def _sharpness(temperatures, index):
    """The reciprocal of a row's temperature, and whether the row is drawn from at all."""
    sharpness, drawn = 1.0, True
    if temperatures is not None:
        temperature = tl.load(element(temperatures, index)).to(tl.float32)
        drawn = temperature > 0
        # Never zero, which times -inf is NaN.
        sharpness = tl.where(drawn, tl.maximum(tl.math.div_rn(1.0, temperature), 2.0**-126), INF)
    return sharpness, drawn


@triton.jit
def _survey_kernel(
    bests_ptr,  # [batch, tiles] scratch
    masses_ptr,  # likewise or None: the tile's weight, where its best logit weighs 1
    logits_ptr,  # [batch, vocab]
    temperatures,  # a Vector [batch], or None
    vocab,
    logits_strides,
    BLOCK: tl.constexpr,
):
    """One program covers one tile of a row."""
    index, row, start = own_tile(logits_ptr, logits_strides, vocab, BLOCK)
    x = load_tile(row, start, BLOCK, -INF)
    best = tl.maximum(tl.max(x), -INF)
    tl.store(bests_ptr + tl.program_id(0), best)
    if masses_ptr is not None:
        sharpness, _ = _sharpness(temperatures, index)
        tl.store(masses_ptr + tl.program_id(0), tl.sum(_weights(x, best, sharpness)))


@triton.jit(do_not_specialize=["num_requests"])
def _apply_min_p_kernel(
    logits_ptr,  # [batch, vocab], overwritten
    min_ps,  # a Vector [num_requests]
    requests,  # a Vector [batch], or None if row i is request i; negative skips the row
    bests_ptr,  # [batch, tiles] or None
    vocab,
    num_requests,
    logits_strides,
    BLOCK: tl.constexpr,
    TILES: tl.constexpr,
):
    """One program covers one tile if the tiles' best logits are given, and otherwise one row."""
    index, row, start = own_tile(logits_ptr, logits_strides, vocab, BLOCK if TILES else vocab)
    request = index
    if requests is not None:
        request = tl.load(element(requests, index)).to(tl.int64)
    known = (request >= 0) & (request < num_requests)
    min_p = tl.load(element(min_ps, request), known, 0.0).to(tl.float32)
    if min_p > 0:
        depth = tl.log(tl.minimum(min_p, 1.0))
        if bests_ptr is None:
            threshold = _best(row, BLOCK) + depth
            for first in range(0, vocab, BLOCK):
                x = load_tile(row, first, BLOCK)
                store_tile(row, first, tl.where(x >= threshold, x, -INF))
        else:
            x, tiles = load_tile(row, start, BLOCK), tl.cdiv(vocab, BLOCK)
            best = tl.max(load_tile((bests_ptr + index * tiles, 1, tiles), 0, TILES, -INF))
            store_tile(row, start, tl.where(x >= best + depth, x, -INF))


def apply_min_p(
    target: Target, logits: TensorSpec, min_p: TensorSpec, requests: TensorSpec | None
) -> Launches:
    batch, vocab = logits.expect(FLOATS, "batch", "vocab")
    (count,) = min_p.expect((torch.float32, logits.dtype), "requests" if requests else batch)
    if requests:
        requests.expect(INDICES, batch)
        yield from require_below(target, requests, count, padded=True)
    block = target.tile("BLOCK", cpu=(4096, 16384), gpu=(2048, 4096))
    # A CPU keeps a row in its cache between the two readings. A GPU needs more programs than rows.
    tiles = ceil_div(vocab, block) if target.gpu_tiles else 1
    bests = Scratch(torch.float32, (batch, tiles)) if target.gpu_tiles else None
    shared: dict[str, Any] = {"logits": logits, "bests": bests, "vocab": vocab, "BLOCK": block}
    grid, work = (batch * tiles * bool(vocab),), logits.numel
    if bests:
        yield Launch(_survey_kernel, grid, work=work, masses=None, temperatures=None, **shared)
    yield Launch(
        _apply_min_p_kernel,
        grid,
        work=work,
        min_ps=as_vector(min_p),
        requests=as_vector(requests),
        num_requests=count,
        TILES=power_of_two(tiles) if bests else 0,
        **shared,
    )


def min_p_ref(min_p: Tensor, requests: Tensor | None) -> Tensor:
    """Each row's min-p, as a column."""
    if requests is not None:
        min_p = torch.where(requests >= 0, min_p[requests.clamp(min=0)], 0)
    return min_p.float().clamp(max=1)[:, None]


def apply_min_p_ref(logits: Tensor, min_p: Tensor, requests: Tensor | None = None) -> None:
    probabilities = logits.float().softmax(1)
    least = probabilities.amax(1, keepdim=True) * min_p_ref(min_p, requests)
    logits.masked_fill_(probabilities < least, -torch.inf)


@triton.jit
def _mixed(z):
    z = (z ^ (z >> 30) & (2**34 - 1)) * _MIX_1
    z = (z ^ (z >> 27) & (2**37 - 1)) * _MIX_2
    return z ^ (z >> 31) & (2**33 - 1)


@triton.jit
def _pick(weights, goal):
    """The first place where the running sum passes `goal`, and what is left of the goal there.

    Rounding may keep the sum short, but never leads to a place of no weight.
    """
    places, count = tl.arange(0, weights.shape[0]), weights.shape[0]
    passed = tl.min(tl.where((weights > 0) & (tl.cumsum(weights) > goal), places, count))
    place = tl.minimum(passed, tl.max(tl.where(weights > 0, places, 0)))
    return place, goal - tl.sum(tl.where(places < place, weights, 0.0))


@triton.jit
def _is_lost(row, best, BLOCK: tl.constexpr):
    """Whether a row has nothing to draw because of NaN. One of only -inf is padding."""
    count = 0
    if not best > -INF:
        for start in range(0, row[2], BLOCK):
            x = load_tile(row, start, BLOCK)
            count += tl.sum((x != x).to(tl.int32))
    return count > 0


@triton.jit(do_not_specialize=["batch"])
def _none_lost_kernel(logits_ptr, bests_ptr, batch, vocab, logits_strides, BLOCK: tl.constexpr):
    """One program covers every row. It runs on the host only."""
    tiles = tl.cdiv(vocab, BLOCK)
    for index in range(batch.to(tl.int64)):
        row = (logits_ptr + index * logits_strides[0], logits_strides[1], vocab)
        best = _best((bests_ptr + index * tiles, 1, tiles), 32)
        tl.device_assert(not _is_lost(row, best, BLOCK), "a row of NaN")


@triton.jit
def _sample_tokens_kernel(
    tokens,  # a Vector [batch], overwritten
    logits_ptr,  # [batch, vocab]
    seeds,  # a Vector [batch]
    steps,  # likewise, or None
    temperatures,  # likewise, or None
    bests_ptr,  # [batch, tiles]
    masses_ptr,  # [batch, tiles]
    vocab,
    logits_strides,
    BLOCK: tl.constexpr,
    TILES: tl.constexpr,
):
    """One program covers one row. It inverts the distribution, so it needs one random number."""
    index = tl.program_id(0).to(tl.int64)
    row = (logits_ptr + index * logits_strides[0], logits_strides[1], vocab)
    state = _mixed(tl.load(element(seeds, index)).to(tl.int64)) + _GAMMA
    if steps is not None:
        state += tl.load(element(steps, index)).to(tl.int64) * _GAMMA
    sharpness, drawn = _sharpness(temperatures, index)
    uniform = tl.where(drawn, ((_mixed(state) >> 40) & (2**24 - 1)).to(tl.float32) * 2.0**-24, 0.0)
    tiles = tl.cdiv(vocab, BLOCK)
    bests = load_tile((bests_ptr + index * tiles, 1, tiles), 0, TILES, -INF)
    best = tl.max(bests)
    sums = load_tile((masses_ptr + index * tiles, 1, tiles), 0, TILES)
    sums *= _weights(bests, best, sharpness)
    tile, left = _pick(sums, uniform * tl.sum(sums))
    place, _ = _pick(_weights(load_tile(row, tile * BLOCK, BLOCK, -INF), best, sharpness), left)
    token = tl.where(_is_lost(row, best, BLOCK), -1, tile * BLOCK + place)
    tl.store(element(tokens, index), token)


def sample_tokens(
    target: Target,
    tokens: TensorSpec,
    logits: TensorSpec,
    seeds: TensorSpec,
    steps: TensorSpec | None,
    temperature: TensorSpec | None,
) -> Launches:
    batch, vocab = logits.expect(FLOATS, "batch", "vocab")
    if not vocab:
        raise logits.error("at least one token", f"shape {logits.shape}")
    for integers in filter(None, (tokens, seeds, steps)):
        integers.expect(INDICES, batch)
    if temperature:
        temperature.expect((torch.float32, logits.dtype), batch)

    def explain(tensors: Sequence[Tensor]) -> Exception:
        x = tensors[logits.slot]
        row = int((x.isnan().any(1) & ~(x > -torch.inf).any(1)).nonzero()[0])
        return logits.error("a token to draw in each row", f"only NaN or -inf in row {row}")

    block = target.tile("BLOCK", cpu=(2048, 4096), gpu=(2048, 1024))
    tiles = ceil_div(vocab, block)
    bests, masses = (Scratch(torch.float32, (batch, tiles)) for _ in range(2))
    shared: dict[str, Any] = {"logits": logits, "bests": bests, "vocab": vocab, "BLOCK": block}
    weighed: dict[str, Any] = shared | {"masses": masses, "temperatures": as_vector(temperature)}
    yield Launch(_survey_kernel, (batch * tiles,), work=logits.numel, **weighed)
    if target.is_host:
        yield Launch(_none_lost_kernel, (min(batch, 1),), explain=explain, batch=batch, **shared)
    yield Launch(
        _sample_tokens_kernel,
        (batch,),
        work=batch * min(block, vocab),
        tokens=as_vector(tokens),
        seeds=as_vector(seeds),
        steps=as_vector(steps),
        TILES=max(power_of_two(tiles), 32),
        **weighed,
    )


def draw_ref(
    logits: Tensor, seeds: Tensor, steps: Tensor | None, temperature: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each row's cumulative distribution, and its uniform number."""

    def mixed(z: Tensor) -> Tensor:
        for shift, factor in ((30, _MIX_1.value), (27, _MIX_2.value), (31, 1)):
            z = (z ^ (z >> shift) & (2 ** (64 - shift) - 1)) * factor
        return z

    state = mixed(seeds.long()) + _GAMMA.value * (1 if steps is None else steps.long() + 1)
    uniform = ((mixed(state) >> 40) & (2**24 - 1)).double()[:, None] / 2**24
    x = logits.float()
    if temperature is not None:
        heat = temperature.float()[:, None]
        greedy = torch.where(x == x.amax(1, keepdim=True), 0, -torch.inf)
        x, uniform = torch.where(heat > 0, x / heat, greedy), uniform * (heat > 0)
    sums = x.softmax(1).cumsum(1, dtype=torch.float64)
    return sums / sums[:, -1:], uniform


def sample_tokens_ref(
    tokens: Tensor,
    logits: Tensor,
    seeds: Tensor,
    steps: Tensor | None = None,
    temperature: Tensor | None = None,
) -> None:
    cumulative, uniform = draw_ref(logits, seeds, steps, temperature)
    tokens.copy_(torch.searchsorted(cumulative, uniform, right=True)[:, 0])
