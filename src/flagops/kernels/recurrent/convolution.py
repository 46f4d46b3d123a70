"""The causal depthwise convolution. A state holds each channel's last inputs, oldest first."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flagops.errors import UnsupportedError
from flagops.kernels.activation.activations import times_sigmoid
from flagops.kernels.common import as_vector, warps_for
from flagops.kernels.recurrent.batch import (
    Addressing,
    accepted,
    destination,
    locate,
    plan_batch,
    runs,
)
from flagops.kernels.rows import load_tile, store_tile
from flagops.runtime.plan import Launch, Launches, Target, ceil_div, power_of_two
from flagops.runtime.spec import FLOATS, TensorSpec

_WIDEST = 8  # the kernel's code grows with the width's square


@triton.jit
def _taps(weight_ptr, strides, channels, start, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """A tile of weights for each of the WIDTH inputs."""
    if strides is None:  # dense and four wide, where shuffles beat loads of single lanes
        dense = load_tile((weight_ptr, 1, 4 * channels), 4 * start, 4 * BLOCK)
        even, odd = tl.split(tl.reshape(dense, (2 * BLOCK, 2)))
        first, third = tl.split(tl.reshape(even, (BLOCK, 2)))
        second, fourth = tl.split(tl.reshape(odd, (BLOCK, 2)))
        # The sums make a CPU shuffle once, and not for each token.
        taps = (first + 0.0, second + 0.0, third + 0.0, fourth + 0.0)
    else:
        taps = ()  # type: ignore[assignment]
        for tap in tl.static_range(WIDTH):
            row = (weight_ptr + tl.cast(tap, tl.int64) * strides[1], strides[0], channels)
            taps += (load_tile(row, start, BLOCK),)  # type: ignore[assignment]
    return taps


@triton.jit
def _row(rows, place):
    """Of a (pointer, row stride, channel stride, channels) matrix."""
    return rows[0] + tl.cast(place, tl.int64) * rows[1], rows[2], rows[3]


@triton.jit
def _convolve(out, inputs, taps, offset, start, SILU: tl.constexpr):
    total = offset
    for tap in tl.static_range(len(taps)):
        total = tl.fma(taps[tap], inputs[tap], total)
    store_tile(out, start, times_sigmoid(total, total) if SILU else total)


@triton.jit
def _convolution_kernel(
    out_ptr,  # [tokens, channels], overwritten
    x_ptr,  # [tokens, channels]
    weight_ptr,  # [channels, WIDTH]
    states_ptr,  # [slots, channels, at least WIDTH - 1], updated
    bias,  # a Vector or None
    batch,
    channels,
    out_strides,
    x_strides,
    weight_strides,
    states_strides,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program covers BLOCK channels of a share of some sequences. The first has the states."""
    KEPT: tl.constexpr = WIDTH - 1
    start = tl.program_id(0) * BLOCK
    taps = _taps(weight_ptr, weight_strides, channels, start, WIDTH, BLOCK)
    offset = tl.zeros((BLOCK,), tl.float32)
    if bias is not None:
        offset = load_tile((bias.ptr, bias.stride, channels), start, BLOCK)
    for seq in range(tl.program_id(1).to(tl.int64), batch.sources.size, tl.num_programs(1)):
        first, count, source, resumes = locate(batch, seq)
        x = (x_ptr + first * x_strides[0], x_strides[0], x_strides[1], channels)
        out = (out_ptr + first * out_strides[0], out_strides[0], out_strides[1], channels)
        share = tl.maximum(tl.cdiv(count, tl.num_programs(2)), KEPT)
        begin = tl.program_id(2) * share
        end = tl.minimum(begin + share, count)
        if source < 0:
            for token in range(begin, end):
                store_tile(_row(out, token), start, tl.zeros((BLOCK,), tl.float32))
        else:
            for token in range(tl.maximum(begin, KEPT), end):
                inputs = ()
                for tap in tl.static_range(WIDTH):
                    inputs += (load_tile(_row(x, token - KEPT + tap), start, BLOCK),)  # type: ignore[assignment]
                _convolve(_row(out, token), inputs, taps, offset, start, SILU)
        if (source >= 0) & (tl.program_id(2) == 0):
            # A state without channels reads as zeros, and takes no writes.
            at = source * states_strides[0] + (accepted(batch, seq) - 1) * states_strides[2]
            past = (states_ptr + at, states_strides[2], states_strides[1], channels * resumes)
            for early in tl.static_range(KEPT):
                if early < count:
                    window = ()
                    for place in tl.static_range(early, early + WIDTH):
                        if place < KEPT:
                            window += (load_tile(_row(past, place), start, BLOCK),)  # type: ignore[assignment]
                        else:
                            window += (load_tile(_row(x, place - KEPT), start, BLOCK),)  # type: ignore[assignment]
                    _convolve(_row(out, early), window, taps, offset, start, SILU)
            slot = destination(batch, seq, 0)
            at = slot * states_strides[0]
            state = (states_ptr + at, states_strides[2], states_strides[1], channels * (slot >= 0))
            dropped = tl.where(batch.accepted.size > 0, 1, count)  # any draft may be the last
            for old in range(dropped, KEPT + count):
                tl.debug_barrier()
                if old < KEPT:
                    kept = load_tile(_row(past, old), start, BLOCK)
                    store_tile(_row(state, old - dropped), start, kept)
                else:
                    new = load_tile(_row(x, old - KEPT), start, BLOCK)
                    store_tile(_row(state, old - dropped), start, new)


def causal_conv1d_fn(
    target: Target,
    out: TensorSpec,
    x: TensorSpec,
    weight: TensorSpec,
    bias: TensorSpec | None,
    silu: bool,
    states: TensorSpec,
    state_indices: TensorSpec,
    query_starts: TensorSpec | None,
    has_initial_state: TensorSpec | None,
    dst_indices: TensorSpec | None,
    null_index: int,
    num_accepted: TensorSpec | None,
) -> Launches:
    tokens, channels = x.expect(FLOATS, "tokens", "channels")
    out.expect(x.dtype, tokens, channels)
    _, width = weight.expect(FLOATS, channels, "width")
    if not width:
        raise weight.error("a width of 1 or more", width)
    if width > _WIDEST:
        raise UnsupportedError(f"weight: expected a width of at most {_WIDEST}, got {width}")
    if bias:
        bias.expect(FLOATS, channels)
    slots, _, length = states.expect(FLOATS, "slots", channels, "length")
    if length < width - 1:
        raise states.error(f"room for {width - 1} inputs of each channel", length)
    given = Addressing(
        state_indices, query_starts, has_initial_state, dst_indices, null_index, num_accepted
    )
    batch = yield from plan_batch(target, given, tokens, slots, drafts=length - width + 2)
    seqs = batch.sources.size
    block = min(
        target.tile("BLOCK", cpu=(1024, 512, 2048), gpu=(512, 1024)), power_of_two(channels)
    )
    block = max(block, 32)
    shares = min(ceil_div(tokens, (16 if target.gpu_tiles else 256) * max(seqs, 1)), 64)
    yield Launch(
        _convolution_kernel,
        (ceil_div(channels, block), seqs if target.gpu_tiles else min(seqs, 1), max(shares, 1)),
        work=(tokens + seqs * 2 * width) * channels,
        uneven=tokens > seqs,
        num_warps=warps_for(target, block * 2),
        out=out,
        x=x,
        weight=weight,
        weight_strides=None if (width, *weight.strides) == (4, 4, 1) else weight.strides,
        states=states,
        bias=as_vector(bias),
        batch=batch,
        channels=channels,
        WIDTH=width,
        SILU=silu,
        BLOCK=block,
    )


def causal_conv1d_fn_ref(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    states: Tensor,
    state_indices: Tensor,
    query_starts: Tensor | None,
    has_initial_state: Tensor | None = None,
    dst_indices: Tensor | None = None,
    null_index: int = -1,
    num_accepted: Tensor | None = None,
) -> None:
    given = Addressing(
        state_indices, query_starts, has_initial_state, dst_indices, null_index, num_accepted
    )
    kept = weight.shape[1] - 1
    for run in runs(given):
        rows, count = slice(run.tokens.start, run.tokens.stop), len(run.tokens)
        if run.source < 0:
            out[rows] = 0
            continue
        past = states[run.source, :, run.accepted - 1 :][:, :kept].T.float()
        inputs = torch.cat([past if run.resumes else torch.zeros_like(past), x[rows].float()])
        total = torch.zeros_like(inputs[kept:]) + (0 if bias is None else bias.float())
        for tap in range(kept + 1):
            total += weight[:, tap].float() * inputs[tap : tap + count]
        out[rows] = torch.nn.functional.silu(total) if silu else total
        if (slot := run.destinations[0]) >= 0:
            last = inputs[count if num_accepted is None else 1 :]
            states[slot, :, : len(last)] = last.T


def causal_conv1d_update(
    target: Target,
    out: TensorSpec,
    x: TensorSpec,
    weight: TensorSpec,
    bias: TensorSpec | None,
    silu: bool,
    states: TensorSpec,
    state_indices: TensorSpec,
    has_initial_state: TensorSpec | None,
    dst_indices: TensorSpec | None,
    null_index: int,
) -> Launches:
    yield from causal_conv1d_fn(
        target, out, x, weight, bias, silu, states,
        state_indices, None, has_initial_state, dst_indices, null_index, None,
    )  # fmt: skip


def causal_conv1d_update_ref(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    states: Tensor,
    state_indices: Tensor,
    has_initial_state: Tensor | None = None,
    dst_indices: Tensor | None = None,
    null_index: int = -1,
) -> None:
    causal_conv1d_fn_ref(
        out, x, weight, bias, silu, states,
        state_indices, None, has_initial_state, dst_indices, null_index,
    )  # fmt: skip
