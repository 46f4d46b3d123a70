"""Rotary position embedding. In MRoPE each frequency turns by a token's time, height or width."""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from flagops.checks import expected
from flagops.kernels.common import require_below, rounded, rows_for_wide_loads, warps_for
from flagops.runtime.plan import Launch, Launches, Target, ceil_div, power_of_two
from flagops.runtime.spec import FLOATS, INDICES, TensorSpec


@triton.jit
def load_pairs(
    head_ptrs,  # [heads, 1]
    stride,
    real,  # [heads, 1]
    NUM_PAIRS: tl.constexpr,
    PAIRS: tl.constexpr,  # a power of two that holds NUM_PAIRS
    IS_NEOX: tl.constexpr,
):
    """The first and the second members of each head's pairs, as float32."""
    if IS_NEOX:
        pairs = tl.arange(0, PAIRS).to(tl.int64)[None, :]
        mask = real & (pairs < NUM_PAIRS)
        x = tl.load(head_ptrs + pairs * stride, mask, 0.0).to(tl.float32)
        y = tl.load(head_ptrs + (pairs + NUM_PAIRS) * stride, mask, 0.0).to(tl.float32)
    else:
        # Neighbours are paired in registers, so that memory is still read in whole runs.
        dims = tl.arange(0, 2 * PAIRS).to(tl.int64)[None, :]
        both = tl.load(head_ptrs + dims * stride, real & (dims < 2 * NUM_PAIRS), 0.0)
        x, y = tl.split(tl.reshape(both.to(tl.float32), (real.shape[0], PAIRS, 2)))
    return x, y


@triton.jit
def _by_lot(x, lots, is_narrow, dtype: tl.constexpr):
    """Rounds to a neighbour in `dtype`. The nearer one is likelier, so that the mean is right."""
    lots = tl.where(is_narrow, (lots >> 1) + 0x40000000, lots)
    DROPPED: tl.constexpr = 23 - dtype.fp_mantissa_width
    bits = (x.to(tl.uint32, bitcast=True) + (lots >> 32 - DROPPED)) >> DROPPED << DROPPED
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def _turned(x, y, cos, sin, dtype: tl.constexpr, REPEATED: tl.constexpr):
    """Rounding to the nearest would undo a small turn, or err alike at each of many.

    So where turns are REPEATED, 16 bits are rounded by lots. They follow from the whole head,
    which its fast pairs change at every turn. In 8 bits, lots would only add noise.
    """
    first, second = x * cos - y * sin, y * cos + x * sin
    if REPEATED and dtype.primitive_bitwidth == 16:
        bits = first.to(tl.uint32, bitcast=True)
        lots = (
            tl.sum(bits, 1)[:, None] + tl.arange(0, x.shape[1]).to(tl.uint32)[None, :] * 0x3C6EF372
        )
        lots = (lots ^ lots >> 15) * 0x297A2D39
        is_stirred = tl.abs(sin * cos) > 0.125  # so narrower lots will do, which add less noise
        first = _by_lot(first, lots, is_stirred, dtype)
        second = _by_lot(second, lots << 16, is_stirred, dtype)
    return first, second


@triton.jit
def store_turned(
    head_ptrs,
    stride,
    real,
    x,
    y,
    cos,
    sin,
    NUM_PAIRS: tl.constexpr,
    IS_NEOX: tl.constexpr,
    REPEATED: tl.constexpr = False,
):
    """Puts back what `load_pairs` gave, turned by [pairs] angles."""
    dtype: tl.constexpr = head_ptrs.dtype.element_ty
    x, y = _turned(x, y, cos[None, :], sin[None, :], dtype, REPEATED)
    if IS_NEOX:
        pairs = tl.arange(0, x.shape[1]).to(tl.int64)[None, :]
        mask = real & (pairs < NUM_PAIRS)
        tl.store(head_ptrs + pairs * stride, rounded(x, dtype), mask)
        tl.store(head_ptrs + (pairs + NUM_PAIRS) * stride, rounded(y, dtype), mask)
    else:
        dims = tl.arange(0, 2 * x.shape[1]).to(tl.int64)[None, :]
        turned = tl.interleave(x, y)
        tl.store(head_ptrs + dims * stride, rounded(turned, dtype), real & (dims < 2 * NUM_PAIRS))


@triton.jit
def rotate_heads(
    token_ptr,  # [num_heads, head_size], overwritten
    strides,  # of heads and of dimensions, last
    num_heads,
    share,  # (this program's first tile of heads, how many programs take turns)
    cos,
    sin,
    NUM_PAIRS: tl.constexpr,
    IS_NEOX: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    later_ptr=None,  # a token whose turn comes soon
    REPEATED: tl.constexpr = False,
):
    for first in range(share[0] * BLOCK_HEADS, num_heads, share[1] * BLOCK_HEADS):
        heads = (first + tl.arange(0, BLOCK_HEADS)).to(tl.int64)[:, None]
        head_ptrs, real = token_ptr + heads * strides[-2], heads < num_heads
        if BLOCK_HEADS == 1:
            real = tl.full((1, 1), True, tl.int1)  # with no mask, a CPU keeps the head in registers
        if later_ptr is not None:  # on a CPU, a volatile load that nothing uses is a prefetch
            dims = tl.arange(0, 2 * cos.shape[0]).to(tl.int64)[None, :]
            later_ptrs = later_ptr + heads * strides[-2] + dims * strides[-1]
            tl.load(later_ptrs, real & (dims < 2 * NUM_PAIRS), volatile=True)
        x, y = load_pairs(head_ptrs, strides[-1], real, NUM_PAIRS, cos.shape[0], IS_NEOX)
        store_turned(head_ptrs, strides[-1], real, x, y, cos, sin, NUM_PAIRS, IS_NEOX, REPEATED)


@triton.jit
def shares(PARTS: tl.constexpr):
    """A program's token, and its shares of the query and key heads, taken from opposite ends."""
    token, part = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS
    return token, (part, PARTS), (PARTS - 1 - part, PARTS)


def parts_for(target: Target, query_heads: int, key_heads: int, tile_heads: int) -> int:
    """On a GPU each tile has a program, since one load after another takes too long."""
    tiles = ceil_div(query_heads, tile_heads) + ceil_div(key_heads, tile_heads)
    return max(min(tiles, target.tile("PARTS", cpu=(1,), gpu=(64, 1))), 1)


@triton.jit
def table_row(table_ptr, strides, position, NUM_PAIRS: tl.constexpr, BLOCK_PAIRS: tl.constexpr):
    """A position's cosines and sines."""
    pairs = tl.arange(0, BLOCK_PAIRS).to(tl.int64)
    cos_ptrs = table_ptr + position * strides[0] + pairs * strides[1]
    cos = tl.load(cos_ptrs, pairs < NUM_PAIRS).to(tl.float32)
    return cos, tl.load(cos_ptrs + NUM_PAIRS * strides[1], pairs < NUM_PAIRS).to(tl.float32)


def head_tiles(
    target: Target, num_heads: int, num_pairs: int, itemsize: int, cpu_heads: int | None = None
) -> dict[str, Any]:
    """A kernel's constants and warps. With `cpu_heads`, a CPU's tile is not tuned."""
    pairs, heads = power_of_two(num_pairs), cpu_heads
    if heads is None or target.gpu_tiles:
        most = target.tile("PAIRS", cpu=(32, 64, 256, 1024), gpu=(1024, 512)) // pairs
        heads = min(power_of_two(num_heads), max(most, 1))
        heads = rows_for_wide_loads(target, heads, pairs * itemsize)
    warps = warps_for(target, heads * pairs * itemsize)
    return {"NUM_PAIRS": num_pairs, "BLOCK_PAIRS": pairs, "BLOCK_HEADS": heads, "num_warps": warps}


def check_table(table: TensorSpec, dtype: torch.dtype, head_size: int) -> tuple[int, int]:
    """The positions and the pairs of a table of cosines and sines."""
    num_positions, width = table.expect((dtype, torch.float32), "positions", "rotary_dim")
    if width % 2 or not 0 < width <= head_size:
        raise table.error(f"an even width from 2 to {head_size}", width)
    return num_positions, width // 2


def rotate_ref(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, is_neox: bool
) -> torch.Tensor:
    """The rotary part of `x` [tokens, heads, head_size], turned by [tokens, pairs] angles."""
    cos, sin = cos.float()[:, None], sin.float()[:, None]
    part = x[..., : 2 * cos.shape[-1]].float()
    a, b = part.chunk(2, -1) if is_neox else (part[..., 0::2], part[..., 1::2])
    turned = (a * cos - b * sin, b * cos + a * sin)
    return torch.cat(turned, -1) if is_neox else torch.stack(turned, -1).flatten(-2)


@triton.jit(do_not_specialize=["axis_step"], do_not_specialize_on_alignment=["positions_ptr"])
def _rotary_embedding_kernel(
    positions_ptr,  # [tokens]
    query_ptr,  # [tokens, query_heads, head_size], overwritten
    key_ptr,  # [tokens, key_heads, head_size] or None, overwritten
    table_ptr,  # [num_positions, 2 * NUM_PAIRS]: cosines, then sines
    query_heads,
    key_heads,
    NUM_PAIRS: tl.constexpr,
    num_positions,
    positions_strides,
    query_strides,
    key_strides,
    table_strides,
    IS_NEOX: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    PARTS: tl.constexpr,
    axis_step=None,  # in MRoPE, from a token's time to its height, and from there to its width
    HEIGHT_PAIRS: tl.constexpr = 0,
    WIDTH_PAIRS: tl.constexpr = 0,
    INTERLEAVED: tl.constexpr = False,
):
    """PARTS programs cover one token."""
    token, query_share, key_share = shares(PARTS)
    positions_ptr += token * positions_strides[0]
    position = tl.load(positions_ptr).to(tl.int64)
    in_table = (position >= 0) & (position < num_positions)
    if axis_step is not None:
        height = tl.load(positions_ptr + axis_step).to(tl.int64)
        width = tl.load(positions_ptr + axis_step + axis_step).to(tl.int64)
        in_table &= ((height | width) >= 0) & (max(height, width) < num_positions)
    if in_table:
        cos, sin = table_row(table_ptr, table_strides, position, NUM_PAIRS, BLOCK_PAIRS)
        if axis_step is not None:
            pairs = tl.arange(0, BLOCK_PAIRS)
            if INTERLEAVED:
                by_height = (pairs % 3 == 1) & (pairs < 3 * HEIGHT_PAIRS)
                by_width = (pairs % 3 == 2) & (pairs < 3 * WIDTH_PAIRS)
            else:
                by_height = pairs >= NUM_PAIRS - WIDTH_PAIRS - HEIGHT_PAIRS
                by_width = pairs >= NUM_PAIRS - WIDTH_PAIRS
            # Three whole rows, so that no load is a gather.
            cos_h, sin_h = table_row(table_ptr, table_strides, height, NUM_PAIRS, BLOCK_PAIRS)
            cos_w, sin_w = table_row(table_ptr, table_strides, width, NUM_PAIRS, BLOCK_PAIRS)
            cos = tl.where(by_width, cos_w, tl.where(by_height, cos_h, cos))
            sin = tl.where(by_width, sin_w, tl.where(by_height, sin_h, sin))
        rotate_heads(
            query_ptr + token * query_strides[0], query_strides, query_heads, query_share,
            cos, sin, NUM_PAIRS, IS_NEOX, BLOCK_HEADS,
        )  # fmt: skip
        if key_ptr is not None:
            rotate_heads(
                key_ptr + token * key_strides[0], key_strides, key_heads, key_share,
                cos, sin, NUM_PAIRS, IS_NEOX, BLOCK_HEADS,
            )  # fmt: skip


def _by_head(x: TensorSpec, positions: TensorSpec, head_size: int) -> TensorSpec:
    """`x` as [tokens, heads, head_size]. It may come with its heads flattened."""
    rest = x.shape[positions.ndim :]
    flat = len(rest) == 1 and rest[0] % head_size == 0
    if x.shape[: positions.ndim] != positions.shape or not (flat or rest[1:] == (head_size,)):
        tokens = ", ".join(map(str, positions.shape))
        wanted = f"shape ({tokens}, heads * {head_size}) or ({tokens}, heads, {head_size})"
        raise x.error(wanted, x.shape)
    return x.view(positions.numel, rest[0] // head_size if flat else rest[0], head_size)


def _embed(
    target: Target,
    positions: TensorSpec,  # one for each token
    query: TensorSpec,
    key: TensorSpec | None,
    head_size: int,
    table: TensorSpec,
    **constants: Any,
) -> Launch:
    query.expect(FLOATS)
    query = _by_head(query, positions, head_size)
    if key:
        key.expect(query.dtype)
        key = _by_head(key, positions, head_size)
    num_positions, num_pairs = check_table(table, query.dtype, head_size)
    query_heads, key_heads = query.shape[1], key.shape[1] if key else 0
    tiles = head_tiles(target, query_heads, num_pairs, query.dtype.itemsize)
    parts = parts_for(target, query_heads, key_heads, tiles["BLOCK_HEADS"])
    return Launch(
        _rotary_embedding_kernel,
        (positions.numel * parts,),
        work=(query.numel + (key.numel if key else 0)) // 2,
        positions=positions.view(positions.numel),
        query=query,
        key=key,
        table=table,
        query_heads=query_heads,
        key_heads=key_heads,
        num_positions=num_positions,
        PARTS=parts,
        **tiles,
        **constants,
    )


def rotary_embedding(
    target: Target,
    positions: TensorSpec,
    query: TensorSpec,
    key: TensorSpec | None,
    head_size: int,
    cos_sin_cache: TensorSpec,
    is_neox: bool,
) -> Launches:
    positions.expect(INDICES)
    if positions.ndim not in (1, 2):
        raise positions.error("shape (tokens,) or (batch, tokens)", positions.shape)
    if head_size <= 0:
        raise expected("head_size", "a positive size", head_size)
    launch = _embed(target, positions, query, key, head_size, cos_sin_cache, IS_NEOX=is_neox)
    yield from require_below(target, positions, cos_sin_cache.shape[0])
    yield launch


def rotary_embedding_ref(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
) -> None:
    cos, sin = cos_sin_cache[positions.flatten()].chunk(2, -1)
    for x in (query, key):
        if x is not None and x.numel():
            heads = x.view(positions.numel(), -1, head_size)
            heads[..., : cos_sin_cache.shape[1]] = rotate_ref(heads, cos, sin, is_neox)


def mrope(
    target: Target,
    positions: TensorSpec,
    query: TensorSpec,
    key: TensorSpec,
    cos_sin_cache: TensorSpec,
    head_size: int,
    rotary_dim: int,
    mrope_section_t: int,
    mrope_section_h: int,
    mrope_section_w: int,
    mrope_interleaved: bool,
    is_neox_style: bool,
) -> Launches:
    _, tokens = positions.expect(INDICES, 3, "tokens")
    if head_size <= 0:
        raise expected("head_size", "a positive size", head_size)
    if rotary_dim % 2 or not 0 < rotary_dim <= head_size:
        raise expected("rotary_dim", f"an even size from 2 to {head_size}", rotary_dim)
    sections, pairs = (mrope_section_t, mrope_section_h, mrope_section_w), rotary_dim // 2
    if min(sections) < 0 or sum(sections) != pairs:
        names = "mrope_section_t, mrope_section_h, mrope_section_w"
        raise expected(names, f"counts that add up to {pairs}", sections)
    num_positions, _ = cos_sin_cache.expect(cos_sin_cache.dtype, "positions", rotary_dim)
    step, token_step = positions.strides
    times = replace(positions, shape=(tokens,), strides=(token_step,))
    constants = {"HEIGHT_PAIRS": mrope_section_h, "WIDTH_PAIRS": mrope_section_w}
    constants |= {"INTERLEAVED": mrope_interleaved, "IS_NEOX": is_neox_style}
    yield from require_below(target, positions, num_positions)
    yield _embed(target, times, query, key, head_size, cos_sin_cache, axis_step=step, **constants)


def mrope_ref(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    head_size: int,
    rotary_dim: int,
    mrope_section_t: int,
    mrope_section_h: int,
    mrope_section_w: int,
    mrope_interleaved: bool,
    is_neox_style: bool,
) -> None:
    time, height, width = cos_sin_cache[positions].unflatten(2, (2, rotary_dim // 2))
    if mrope_interleaved:
        by_height, by_width = slice(1, 3 * mrope_section_h, 3), slice(2, 3 * mrope_section_w, 3)
    else:
        end = mrope_section_t + mrope_section_h
        by_height, by_width = slice(mrope_section_t, end), slice(end, None)
    mixed = time.clone()
    mixed[..., by_height], mixed[..., by_width] = height[..., by_height], width[..., by_width]
    tokens = torch.arange(len(mixed), device=mixed.device)  # each has its own row of `mixed`
    rotary_embedding_ref(tokens, query, key, head_size, mixed.flatten(1), is_neox_style)
