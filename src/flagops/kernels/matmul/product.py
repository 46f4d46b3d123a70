"""The one kernel behind every matrix product: some rows of an input, by a panel of weights."""

import triton
import triton.language as tl

from flagops.kernels.matmul import packing

PANEL, STRIP, GROUP = map(tl.constexpr, (packing.PANEL, packing.STRIP, packing.GROUP))


@triton.jit
def _strips(weight, start, DEPTH: tl.constexpr):
    """The pointers to some depth of a panel of the packed (pointer, strides) weight."""
    strips = weight[0] + tl.arange(0, PANEL // STRIP).to(tl.int64)[:, None] * weight[1][0]
    return strips + start * STRIP + tl.arange(0, DEPTH * STRIP)[None, :]


@triton.jit
def _unpacked(strips, STEPS: tl.constexpr):
    """[depth, PANEL] from its packed order. The CPU's lowering multiplies it as it lies."""
    DEPTH: tl.constexpr = strips.shape[1] // STRIP
    split = tl.reshape(strips, (PANEL // STRIP, DEPTH // STEPS, STRIP, STEPS))
    return tl.reshape(tl.permute(split, (1, 3, 0, 2)), (DEPTH, PANEL))


@triton.jit
def _dense(
    x, rows, weight, columns, outputs, inputs,
    STEPS: tl.constexpr, DEPTH: tl.constexpr, SUMS: tl.constexpr,
):  # fmt: skip
    """`x` and `weight` are (pointer, strides). STEPS is 0 for a weight that is not packed."""
    sums = tl.zeros((rows.shape[0], PANEL), SUMS)
    for start in range(0, inputs, DEPTH):
        depth = start + tl.arange(0, DEPTH)[None, :]
        at = rows[:, None] * x[1][0] + depth.to(tl.int64) * x[1][1]
        left = tl.load(x[0] + at, depth < inputs, 0.0)
        if STEPS:
            places = tl.arange(0, DEPTH * STRIP)[None, :]
            stored = places < (tl.cdiv(inputs, STEPS) * STEPS - start) * STRIP
            right = _unpacked(tl.load(_strips(weight, start, DEPTH), stored, 0.0), STEPS)
        else:
            own = tl.minimum(columns, outputs - 1).to(tl.int64)[:, None]
            at = own * weight[1][0] + depth.to(tl.int64) * weight[1][1]
            right = tl.trans(tl.load(weight[0] + at, depth < inputs, 0.0))
        if SUMS == tl.int64:
            sums += tl.dot(left, right, out_dtype=tl.int32)
        else:
            sums = tl.dot(left, right, sums, input_precision="ieee", out_dtype=SUMS)
    return sums


@triton.jit
def _grouped(x, rows, weight, scales_ptr, zeros_ptr, inputs, group_size, TERMS: tl.constexpr):
    """`x` is the (codes, scales, sums) of the input's runs of GROUP. Each token has TERMS rows."""
    HALVES: tl.constexpr = 2 if weight[0].dtype.element_ty == tl.uint8 else 1
    total = tl.zeros((rows.shape[0], PANEL), tl.float32)
    runs, last = tl.cdiv(inputs, 2 * GROUP) * 2, (inputs - 1) // group_size
    group, used = 0, 0
    for first in range(0, tl.cdiv(inputs, GROUP), HALVES):
        stored = tl.load(_strips(weight, first * (GROUP // HALVES), GROUP))
        for half in tl.static_range(HALVES):
            codes = stored if HALVES == 1 else ((stored >> 4 * half) & 15).to(tl.int8)
            at = rows * runs + first + half
            left = tl.load(x[0] + at[:, None] * GROUP + tl.arange(0, GROUP)[None, :])
            sums = tl.dot(left, _unpacked(codes, 4), out_dtype=tl.int32).to(tl.float32)
            columns = tl.minimum(group, last) * PANEL + tl.arange(0, PANEL)
            if zeros_ptr is not None:
                zeros = tl.load(zeros_ptr + columns).to(tl.float32)
                sums -= tl.load(x[2] + at)[:, None] * zeros[None, :]
            elif HALVES == 2:
                sums -= tl.load(x[2] + at)[:, None] * 8.0
            scales = tl.load(scales_ptr + columns).to(tl.float32)
            total += sums * tl.load(x[1] + at)[:, None] * scales[None, :]
            is_done = used + GROUP == group_size
            group, used = group + is_done.to(tl.int32), tl.where(is_done, 0, used + GROUP)
    if TERMS > 1:
        total = tl.sum(tl.reshape(total, (rows.shape[0] // TERMS, TERMS, PANEL)), 1)
    return total


@triton.jit
def _listed(lists_ptr, places, count):
    """The rows at these places. Those past the end repeat the last, which costs a CPU nothing."""
    rows = tl.minimum(places, count - 1).to(tl.int64)
    return rows if lists_ptr is None else tl.load(lists_ptr + rows).to(tl.int64)


@triton.jit
def _along(pointer, step, places, end):
    """With a step of 0, one value stands for all."""
    return tl.load(pointer + places.to(tl.int64) * step, places < end, 0)


@triton.jit
def _tile(
    out, x, weight, row_scales_ptr, row_sums_ptr, scales_ptr, zeros_ptr, bias_ptr, lists_ptr,
    steps, span, panel, sizes,
    STEPS: tl.constexpr, TERMS: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr,
    SUMS: tl.constexpr,
):  # fmt: skip
    """The arguments are the kernel's. `out`, `x` and `weight` are (pointer, strides)."""
    first, count, fan = span
    outputs, inputs, group_size = sizes
    places, columns = first + tl.arange(0, ROWS), panel * PANEL + tl.arange(0, PANEL)
    rows = _listed(lists_ptr, places, count)
    if TERMS:
        terms = tl.arange(0, ROWS * TERMS)
        sources = _listed(lists_ptr, first + terms // TERMS, count) // fan * TERMS
        sources += tl.where(first + terms // TERMS < count, terms % TERMS, TERMS - 1)
        split = (x[0], row_scales_ptr, row_sums_ptr)
        sums = _grouped(split, sources, weight, scales_ptr, zeros_ptr, inputs, group_size, TERMS)
    else:
        sums = _dense(x, rows // fan, weight, columns, outputs, inputs, STEPS, DEPTH, SUMS)
        if zeros_ptr is not None:
            # A row of little spread has a zero point of 2^20, which a column's sum multiplies.
            offsets = _along(zeros_ptr, steps[3], columns, outputs).to(tl.int64)[None, :]
            if row_sums_ptr is not None:
                offsets *= _along(row_sums_ptr, steps[1], places, count)[:, None]
            sums = sums - offsets
        if scales_ptr is not None:
            sums = sums.to(tl.float32) * _along(row_scales_ptr, steps[0], places, count)[:, None]
            sums *= _along(scales_ptr, steps[2], columns, outputs)[None, :]
    if bias_ptr is not None:
        sums += _along(bias_ptr, steps[4], columns, outputs).to(tl.float32)[None, :]
    at = rows[:, None] * out[1][0] + columns.to(tl.int64)[None, :] * out[1][1]
    tl.store(out[0] + at, sums, (places < count)[:, None] & (columns < outputs)[None, :])


@triton.jit
def _moved(pointer, strides, expert, panel):
    """To one expert's panel, by the last two strides."""
    return pointer + expert * strides[-2] + panel.to(tl.int64) * strides[-1]


@triton.jit(
    do_not_specialize=["count", "panels_each", "group_size", "row_scales_step", "row_sums_step"],
    do_not_specialize_on_alignment=[
        "row_scales_ptr",
        "row_sums_ptr",
        "scales_ptr",
        "zeros_ptr",
        "bias_ptr",
    ],
)
def product_kernel(
    out_ptr,  # [count, outputs], overwritten
    input_ptr,  # [count / fan, inputs]; with TERMS, as `split_kernel` leaves it
    weight_ptr,  # packed, or with STEPS of 0 [outputs, inputs]; or one for each expert
    row_scales_ptr,  # None, or a value for each row; with TERMS, for each of its runs
    row_sums_ptr,  # likewise: what the zero points multiply
    scales_ptr,  # None, or a value for each output; with TERMS, for each of its groups
    zeros_ptr,  # likewise
    bias_ptr,  # None or [outputs]
    lists_ptr,  # None or [experts, 1 + count]: how many rows each has, and then those rows
    count,
    outputs,
    inputs,
    group_size,
    fan,  # rows of `out` for each of the input
    panels_each,
    row_scales_step,  # without TERMS, the strides of those vectors
    row_sums_step,
    steps,  # of `scales`, `zeros` and `bias`
    out_strides,
    input_strides,
    weight_strides,  # of strips and nothing, or of outputs and inputs; then of experts and panels
    scales_strides,  # of experts and panels
    zeros_strides,
    STEPS: tl.constexpr,
    TERMS: tl.constexpr,  # 0, or how many int8 stand for each input of a quantised weight
    SUMS: tl.constexpr,  # their dtype, without TERMS
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    SIZES: tl.constexpr,  # of tiles, each a quarter of the last: the smallest that fits serves
):
    """One program covers some panels of one expert, for every so many tiles of its rows."""
    expert = tl.program_id(2).to(tl.int64)
    if lists_ptr is not None:
        lists_ptr += expert * (count + 1) + 1
        count = tl.load(lists_ptr - 1)
    start = tl.program_id(1) * panels_each
    for panel in range(start, tl.minimum(start + panels_each, tl.cdiv(outputs, PANEL))):
        weight = (_moved(weight_ptr, weight_strides, expert, panel), weight_strides)
        scales = None if scales_ptr is None else _moved(scales_ptr, scales_strides, expert, panel)
        zeros = None if zeros_ptr is None else _moved(zeros_ptr, zeros_strides, expert, panel)
        for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
            left = tl.minimum(count - first, ROWS)
            for i in tl.static_range(SIZES):
                if (left <= ROWS >> 2 * i) & (left > (ROWS >> 2 * i + 2) * (i + 1 < SIZES)):
                    _tile(
                        (out_ptr, out_strides), (input_ptr, input_strides), weight,
                        row_scales_ptr, row_sums_ptr, scales, zeros, bias_ptr, lists_ptr,
                        (row_scales_step, row_sums_step, steps[0], steps[1], steps[2]),
                        (first, count, fan), panel, (outputs, inputs, group_size),
                        STEPS, TERMS, DEPTH, ROWS >> 2 * i, SUMS,
                    )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["scales_ptr", "sums_ptr"])
def split_kernel(
    codes_ptr,  # [tokens, TERMS, runs, GROUP] int8, overwritten; `runs` is even
    scales_ptr,  # [tokens, TERMS, runs] float32, overwritten
    sums_ptr,  # likewise: the sum of each run's codes
    input_ptr,  # [tokens, inputs]
    inputs,
    input_strides,
    TERMS: tl.constexpr,
    RUNS: tl.constexpr,
):
    """One program rounds RUNS runs of one token to int8. Each further term takes what is left."""
    token, runs = tl.program_id(0).to(tl.int64), tl.cdiv(inputs, 2 * GROUP) * 2
    own = tl.program_id(1) * RUNS + tl.arange(0, RUNS)
    columns = own[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    at = token * input_strides[0] + columns.to(tl.int64) * input_strides[1]
    x = tl.load(input_ptr + at, columns < inputs, 0.0).to(tl.float32)
    # As integers, so that NaN is the largest, and reaches the result through the scale.
    largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)
    x = tl.where(largest[:, None] > 0, tl.math.div_rn(x, largest[:, None]), 0.0) * 127.0
    scales = largest * (1 / 127)
    for term in tl.static_range(TERMS):
        codes = tl.floor(x + 0.5)
        row = (token * TERMS + term) * runs
        tl.store(codes_ptr + row * GROUP + columns, codes.to(tl.int8), columns < runs * GROUP)
        tl.store(scales_ptr + row + own, scales, own < runs)
        tl.store(sums_ptr + row + own, tl.sum(codes, 1), own < runs)
        x, scales = (x - codes) * 254.0, scales * (1 / 254)
