"""Elementwise operations and conversions of the lowering, against torch."""

import pytest
import torch
import triton
import triton.language as tl
from lowered import run

INF, NAN = float("inf"), float("nan")
SPECIAL = [0.0, -0.0, 1.0, -1.0, INF, -INF, NAN, 1e-30, 3e38, -3e38, 88.5, -80.0, 0.5, -2.5]
NARROW = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]


@triton.jit
def _convert(x_ptr, y_ptr, count, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + i, tl.load(x_ptr + i, i < count).to(y_ptr.dtype.element_ty), i < count)


def convert(x, dtype, block=256):
    y = torch.empty(len(x), dtype=dtype)
    run(_convert, (triton.cdiv(len(x), block),), x, y, len(x), block)
    return y


def every_value(dtype):
    bits = torch.arange(256**dtype.itemsize)
    return bits.to(torch.int16 if dtype.itemsize == 2 else torch.int8).view(dtype)


def assert_same(actual, wanted):
    torch.testing.assert_close(actual.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)
    real = ~wanted.float().isnan()
    assert torch.equal(actual.float().signbit()[real], wanted.float().signbit()[real])


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_widening_is_exact_for_every_value(dtype):
    assert_same(convert(every_value(dtype), torch.float32), every_value(dtype))


@pytest.mark.parametrize("block", [16, 256])
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_narrowing_rounds_to_nearest_even(dtype, block):
    values = every_value(dtype).float()
    values = values[values.isfinite()].sort().values
    ties = values[:-1] / 2 + values[1:] / 2
    nans = torch.tensor([0x7FFFFFFF, 0x7F800001, -1], dtype=torch.int32).view(torch.float32)
    beside = [ties.nextafter(torch.tensor(edge)) for edge in (INF, -INF)]
    x = torch.cat([nans, torch.tensor(SPECIAL), values, ties, *beside])
    largest = torch.finfo(dtype).max if dtype.itemsize == 1 else INF  # fp8 saturates
    assert_same(convert(x, dtype, block), x.clamp(-largest, largest).to(dtype))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.int8, torch.float32),
        (torch.uint8, torch.int64),
        (torch.int64, torch.int16),
        (torch.int32, torch.int8),
        (torch.float32, torch.int8),
        (torch.bfloat16, torch.float16),
    ],
    ids=str,
)
def test_casts(source, target):
    x = (torch.arange(-500, 501) / 4).to(source if source != torch.uint8 else torch.int8).to(source)
    assert torch.equal(convert(x, target), x.to(target))


@pytest.mark.parametrize("dtype", NARROW[:2], ids=str)
def test_float64_narrows_in_one_rounding(dtype):
    values = every_value(dtype).double()
    values = values[values.isfinite()].unique()
    ties = values[:-1] / 2 + values[1:] / 2
    for edge, wanted in ((-INF, values[:-1]), (INF, values[1:])):
        assert torch.equal(convert(ties.nextafter(torch.tensor(edge)), dtype).double(), wanted)
    assert_same(convert(torch.tensor(SPECIAL).double(), dtype), torch.tensor(SPECIAL).to(dtype))


@triton.jit
def _pairs(a_ptr, b_ptr, y_ptr, COUNT: tl.constexpr):
    i = tl.arange(0, COUNT)
    a, b = tl.load(a_ptr + i), tl.load(b_ptr + i)
    common = (
        a + b,
        a - b,
        a * b,
        tl.minimum(a, b),
        tl.maximum(a, b),
        a < b,
        a >= b,
        a == b,
        a != b,
    )
    if a.dtype.is_floating():
        results = common + (a / b, tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL))  # noqa: RUF005
    else:
        results = common + (a // b, a % b, a & b, a ^ b, a >> (b & 3), a << (b & 3), tl.abs(a))  # noqa: RUF005
    for n in tl.static_range(len(results)):
        tl.store(y_ptr + n * COUNT + i, results[n].to(y_ptr.dtype.element_ty))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.int32, torch.int64], ids=str)
def test_binary_operators(dtype):
    floating = dtype.is_floating_point
    values = [*SPECIAL, 7, 9] if floating else [*range(-7, 0), *range(1, 8), 127, -127]
    a, b = torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).T.contiguous()
    wanted = [a + b, a - b, a * b, a.fmin(b), a.fmax(b), a < b, a >= b, a == b, a != b]
    if floating:
        wanted += [a / b, a.maximum(b)]
    else:
        wanted += [a.div(b, rounding_mode="trunc"), a.fmod(b), a & b, a ^ b]
        wanted += [a >> (b & 3), a << (b & 3), a.abs()]
    y = torch.empty(len(wanted), len(a), dtype=dtype)
    run(_pairs, (1,), a, b, y, len(a))
    wanted = torch.stack([w.to(dtype) for w in wanted])
    torch.testing.assert_close(y, wanted, rtol=0, atol=0, equal_nan=True)
