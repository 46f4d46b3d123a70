"""Reductions, scans and what takes indices: on each axis, with NaN, masks and narrow types."""

import pytest
import torch
import triton
import triton.language as tl
from lowered import run

INF, NAN = float("inf"), float("nan")
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.uint32, torch.int64, torch.bool]


@triton.jit
def _grid(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _lines(x_ptr, count, other, LINES: tl.constexpr, LENGTH: tl.constexpr, AXIS: tl.constexpr):
    """The rows of x along this axis of a tile, masked from `count` on."""
    x = tl.load(x_ptr + _grid(LINES, LENGTH), tl.arange(0, LENGTH)[None, :] < count, other)
    return x if AXIS else tl.trans(x)


@triton.jit
def _extremes(y_ptr, x_ptr, ends_ptr, count, LENGTH: tl.constexpr):
    for axis in tl.static_range(2):
        low = _lines(x_ptr, count, tl.load(ends_ptr), 8, LENGTH, axis)
        high = _lines(x_ptr, count, tl.load(ends_ptr + 1), 8, LENGTH, axis)
        results = (
            tl.max(low, axis), tl.max(low, axis, return_indices=True)[0],
            tl.argmax(low, axis), tl.argmax(low, axis, tie_break_left=False),
            tl.min(high, axis), tl.min(high, axis, return_indices=True)[0],
            tl.argmin(high, axis), tl.argmin(high, axis, tie_break_left=False),
        )  # fmt: skip
        for n in tl.static_range(8):
            tl.store(y_ptr + (axis * 8 + n) * 8 + tl.arange(0, 8), results[n].to(tl.float64))


def ends_of(dtype):
    if dtype.is_floating_point or dtype == torch.bool:
        return (-INF, INF) if dtype.is_floating_point else (0, 1)
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


@pytest.mark.parametrize(
    ("dtype", "length"), [*((x, 64) for x in FLOATS + INTEGERS), (torch.float32, 4)], ids=str
)
def test_extremes_pass_over_nan_and_never_name_a_masked_lane(dtype, length):
    torch.manual_seed(0)
    ends = torch.tensor(ends_of(dtype), dtype=dtype)
    x = torch.randint(-4, 4, (8, length)).to(dtype)
    x[0], x[1] = ends
    if dtype.is_floating_point:
        x[2], x[3, ::2], x[4, 1::2], x[5, 1:] = NAN, NAN, NAN, NAN
    for count in (length, length - 1):
        y, wanted = torch.empty(2, 8, 8, dtype=torch.float64), []
        run(_extremes, (1,), y, x, ends, count, length)
        for sign, end in zip((1, -1), ends.double(), strict=True):
            seen = sign * torch.where(torch.arange(length) < count, x.double(), end)
            best, index = seen.nan_to_num(-INF, INF, -INF).max(1)
            best = sign * best.masked_fill(seen.isnan().all(1), NAN)
            wanted += [best, best, index, index]
        wanted = torch.stack(wanted).expand_as(y)
        torch.testing.assert_close(y, wanted, rtol=0, atol=0, equal_nan=True)


@triton.jit
def _sum_and_count(a, n, b, m):
    return tl.where(m > 0, a + b, a), n + m


@triton.jit
def _totals(sums_ptr, scans_ptr, x_ptr, count, LENGTH: tl.constexpr):
    for axis in tl.static_range(2):
        x = _lines(x_ptr, count, 0, 4, LENGTH, axis)
        sums = (
            tl.sum(x, axis),
            tl.reduce((x, tl.full(x.shape, 1, tl.int32)), axis, _sum_and_count)[0],
        )
        scans = tl.cumsum(x, axis), tl.cumsum(x, axis, reverse=True), tl.cumprod(x, axis)
        for n in tl.static_range(2):
            tl.store(sums_ptr + (axis * 2 + n) * 4 + tl.arange(0, 4), sums[n].to(tl.float64))
        for n in tl.static_range(3):
            lines = scans[n] if axis else tl.trans(scans[n])
            tl.store(
                scans_ptr + (axis * 3 + n) * 4 * LENGTH + _grid(4, LENGTH), lines.to(tl.float64)
            )


def totals(x, count):
    sums, scans = torch.empty(2, 2, 4).double(), torch.empty(2, 3, *x.shape).double()
    run(_totals, (1,), sums, scans, x, count, x.shape[1])
    return sums, scans


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_float_totals_round_once(dtype):
    torch.manual_seed(0)
    x = (1 + torch.randn(4, 4096) / 64).to(dtype)
    x[0], x[1, 7], x[2, 4095] = 1, NAN, NAN
    sums, scans = totals(x, 4000)
    x = x.double().index_fill(1, torch.arange(4000, 4096), 0)
    close = {"rtol": max(torch.finfo(dtype).eps * 0.51, 1e-5), "atol": 0, "equal_nan": True}
    torch.testing.assert_close(sums, x.sum(1).expand_as(sums), **close)
    wanted = torch.stack([x.cumsum(1), x.flip(1).cumsum(1).flip(1), x.cumprod(1)])
    torch.testing.assert_close(scans, wanted.expand_as(scans), **close)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.bool], ids=str)
def test_narrow_integers_sum_in_32_bits(dtype):
    x = torch.randint(-128, 128, (4, 64), generator=torch.Generator().manual_seed(0)).to(dtype)
    sums, scans = totals(x, 60)
    x = x.double().index_fill(1, torch.arange(60, 64), 0)
    assert (sums[:, 0] == x.sum(1)).all() and (scans[:, 0] == x.cumsum(1)).all()


@triton.jit
def _compose(a, b, c, d):
    return a * c, b * c + d


@triton.jit
def _in_order(y_ptr, x_ptr, LENGTH: tl.constexpr):
    for axis in tl.static_range(2):
        x = _lines(x_ptr, LENGTH, 0, 4, LENGTH, axis)
        _, number = tl.reduce((tl.full(x.shape, 3, x.dtype), x), axis, _compose)
        tl.store(y_ptr + axis * 8 + tl.arange(0, 4), number)
        tl.store(y_ptr + axis * 8 + 4 + tl.arange(0, 4), tl.xor_sum(x, axis))


@pytest.mark.parametrize(
    ("dtype", "length"), [(torch.uint8, 8), (torch.int16, 32), (torch.int64, 256)], ids=str
)
def test_a_combiner_need_not_commute(dtype, length):
    x = torch.randint(256, (4, length), generator=torch.Generator().manual_seed(0)).to(dtype)
    y, wanted = x.new_empty(2, 2, 4), x.new_zeros(2, 4)
    run(_in_order, (1,), y, x, length)
    for column in x.T:
        wanted = torch.stack([wanted[0] * 3 + column, wanted[1] ^ column])
    assert (y == wanted).all()


@triton.jit
def _ordered(y_ptr, top_ptr, x_ptr):
    x = tl.load(x_ptr + _grid(2, 8))
    tl.store(y_ptr + _grid(2, 8), tl.sort(x))
    tl.store(top_ptr + _grid(2, 2), tl.topk(x, 2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8], ids=str)
def test_sorting(dtype):
    x = torch.randint(-99, 99, (2, 8), generator=torch.Generator().manual_seed(0)).to(dtype)
    x[0, 2], x[0, 5] = ends_of(dtype)
    y, top = torch.empty_like(x), x.new_empty(2, 2)
    run(_ordered, (1,), y, top, x)
    assert torch.equal(y, x.sort().values) and torch.equal(top, x.topk(2).values)


@triton.jit
def _indexed(y_ptr, table_ptr, indices_ptr, SIZE: tl.constexpr):
    i = tl.arange(0, 16)
    indices = tl.load(indices_ptr + i)
    tl.store(y_ptr + i, tl.gather(tl.load(table_ptr + tl.arange(0, SIZE)), indices, 0))
    tl.store(y_ptr + 16 + i, tl.load(table_ptr + indices))
    tl.store(y_ptr + 32 + i, tl.histogram(indices.to(tl.uint32) - 2, 16, i > 0))


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.bool, 4), (torch.int8, 128), (torch.uint8, 512), (torch.uint16, 1 << 17)],
    ids=str,
)
def test_narrow_indices(dtype, size):
    indices = torch.tensor(
        [2, 0, 1, 2, 3, 3, 17, 18, *range(ends_of(dtype)[1] - 7, ends_of(dtype)[1] + 1)]
    )
    indices, table, y = indices.to(dtype), torch.arange(float(size)), torch.empty(3, 16)
    run(_indexed, (1,), y, table, indices, size)
    assert (y[:2] == indices.long()).all()
    assert (y[2] == indices[1:].long().bincount(minlength=18)[2:18]).all()
