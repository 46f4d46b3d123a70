"""The parts of Triton's language that our own kernels do not use, against torch."""

import inspect

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

import flagops
from flagops.errors import UnsupportedError


@pytest.fixture(autouse=True)
def native():
    with flagops.on_cpu():
        yield


UNARY = {
    **{name: getattr(torch, name) for name in "tanh rsqrt exp2 log1p expm1 atan sinh".split()},
    **{name: getattr(torch, name) for name in "erfinv erfc lgamma trunc isnan isinf".split()},
    **{"rint": torch.round, "normcdf": torch.special.ndtr, "normcdfinv": torch.special.ndtri},
    "abs": torch.abs,
}


@triton.jit
def _library(out, x, count):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    v = tl.load(x + i, i < count)
    results = (
        libdevice.tanh(v), libdevice.rsqrt(v), libdevice.exp2(v), libdevice.log1p(v),
        libdevice.expm1(v), libdevice.atan(v), libdevice.sinh(v), libdevice.erfinv(v),
        libdevice.erfc(v), libdevice.lgamma(v), libdevice.trunc(v), libdevice.isnan(v),
        libdevice.isinf(v), libdevice.rint(v), libdevice.normcdf(v), libdevice.normcdfinv(v),
        libdevice.abs(v),
        libdevice.pow(tl.abs(v), v), v % 0.75, tl.exp(v), tl.sqrt(v), tl.clamp(v, -1, 2),
    )  # fmt: skip
    for n in tl.static_range(len(results)):
        tl.store(out + n * count + i, results[n], i < count)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-6), (torch.float64, 1e-13)])
def test_libdevice_and_float64(dtype, error):
    special = torch.tensor([0, 1, -1, 1e-20, 1e-4, 0.999999, 30, torch.inf, -torch.inf])
    x = torch.cat([special, torch.linspace(-3, 3, 601)]).to(dtype)
    out, v = torch.zeros(len(UNARY) + 5, len(x), dtype=dtype), x.double()
    _library[(10,)](out, x, len(x))
    wanted = {name: function(v) for name, function in UNARY.items()}
    wanted |= {"pow": v.abs() ** v, "%": v.fmod(0.75), "exp": v.exp(), "sqrt": v.sqrt()}
    wanted["clamp"] = v.clamp(-1, 2)
    got, wanted = dict(zip(wanted, out, strict=True)), {k: y.to(dtype) for k, y in wanted.items()}
    torch.testing.assert_close(got, wanted, rtol=error, atol=error / 1000, equal_nan=True)


@triton.jit
def _bits(out, x):
    i = tl.arange(0, 4)
    v = tl.load(x + i)
    high = tl.umulhi(v.to(tl.uint64), v.to(tl.uint64))
    results = (libdevice.popc(v), libdevice.clz(v), libdevice.brev(v), high)
    for n in tl.static_range(4):
        tl.store(out + 4 * n + i, results[n])


def test_integer_functions():
    numbers, out = [0, 1, 2**62 + 6, 2**64 - 2], torch.zeros(4, 4, dtype=torch.uint64)
    _bits[(1,)](out, torch.tensor(numbers, dtype=torch.uint64).view(torch.int64))
    wanted = [
        (n.bit_count(), 64 - n.bit_length(), int(f"{n:064b}"[::-1], 2), n * n >> 64)
        for n in numbers
    ]
    assert list(map(tuple, out.T.tolist())) == wanted


@triton.jit
def _first_above(x, limit):
    total = tl.sum(x)
    if total > limit:
        return x * 2, 1
    return x - 1, 0


@triton.jit(noinline=True)
def _note(out, value):
    if value == 0:
        return
    tl.store(out, tl.load(out) + value)


@triton.jit
def _calls(out, x):
    gdc_wait()
    i = tl.arange(0, 32)
    once, first = _first_above(tl.load(x + i), 40)
    twice, second = _first_above(once, 100)
    tl.store(out + i, twice)
    _note(out + 32, first)
    _note(out + 32, second * 10)
    gdc_launch_dependents()


@pytest.mark.parametrize(("value", "wanted", "flags"), [(1, -1, 0), (1.5, 2, 1), (2, 8, 11)])
def test_functions_that_return_early(value, wanted, flags):
    out = torch.zeros(33)
    _calls[(1,)](out, torch.full((32,), float(value)))
    assert out.tolist() == [wanted] * 32 + [flags]


@triton.jit
def _dot(out, a, b, BATCH: tl.constexpr):
    n, i, k = tl.arange(0, BATCH)[:, None, None], tl.arange(0, 16), tl.arange(0, 32)
    left = tl.load(a + n * 512 + i[None, :, None] * 32 + k[None, None, :])
    right = tl.load(b + n * 512 + k[None, :, None] * 16 + i[None, None, :])
    if BATCH == 1:
        left, right = left.reshape(16, 32), right.reshape(32, 16)
    product = tl.dot(left, right, out_dtype=out.dtype.element_ty).reshape(BATCH, 16, 16)
    tl.store(out + n * 256 + i[None, :, None] * 16 + i[None, None, :], product)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("dtype", "result", "largest"),
    [
        (torch.int8, torch.int32, 127),
        (torch.float64, torch.float64, 2**20),
        (torch.float16, torch.float16, 7),
        (torch.bfloat16, torch.float32, 100),
    ],
)
def test_dots(batch, dtype, result, largest):
    a, b = (torch.randint(-largest, largest, (batch, *x)) for x in ((16, 32), (32, 16)))
    out = torch.zeros(batch, 16, 16, dtype=result)
    _dot[(1,)](out, a.to(dtype), b.to(dtype), batch)
    assert torch.equal(out.long(), a @ b)


@triton.jit
def _scaled_dot(out, a, a_scale, b, b_scale):
    i, k, half, group = tl.arange(0, 16), tl.arange(0, 64), tl.arange(0, 32), tl.arange(0, 2)
    left, right = tl.load(a + i[:, None] * 64 + k), tl.load(b + half[:, None] * 16 + i)
    scales = i[:, None] * 2 + group
    product = tl.dot_scaled(
        left, tl.load(a_scale + scales), "e4m3", right, tl.load(b_scale + scales), "e2m1"
    )
    tl.store(out + i[:, None] * 16 + i, product)


def test_a_scaled_dot():
    a, codes = torch.randint(-8, 8, (16, 64)).float(), torch.randint(16, (64, 16))
    scales, out = torch.randint(125, 130, (2, 16, 2)), torch.zeros(16, 16)
    packed = (codes[::2] | codes[1::2] << 4).byte()
    _scaled_dot[(1,)](out, a.to(torch.float8_e4m3fn), scales[0].byte(), packed, scales[1].byte())
    b = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * (1 - codes // 8 * 2)
    left, right = (2.0 ** (scales - 127)).repeat_interleave(32, 2)
    assert torch.equal(out, (a * left) @ (b * right.T))


@triton.jit
def _narrow(out, x):
    i = tl.arange(0, 64)
    tl.store(out + i, tl.load(x + i).to(out.dtype.element_ty, fp_downcast_rounding="rtz"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_toward_zero(dtype):
    x, out = (
        torch.cat([torch.randn(62), torch.tensor([3.4e38, -0.5])]),
        torch.zeros(64, dtype=dtype),
    )
    _narrow[(1,)](out, x)
    beyond = (out.view(torch.int16) + 1).view(dtype).float()
    assert (out.float().abs() <= x.abs()).all() and (beyond.abs() > x.abs()).all()
    assert torch.equal(out.signbit(), x.signbit())


@triton.jit
def _count(totals):
    tl.atomic_add(totals + tl.arange(0, 4) // 2, 0.5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_atomics_on_narrow_floats(dtype):
    totals = torch.zeros(2, dtype=dtype)
    _count[(100,)](totals)
    assert totals.tolist() == [100, 100]


@triton.jit
def _arrange(out, x, picks):
    rows, i = tl.arange(0, 4)[:, None], tl.arange(0, 64)
    v = tl.load(x + rows * 64 + i)
    tl.store(out + rows * 64 + i, tl.gather(v, tl.load(picks + rows * 64 + i), 1))
    tl.store(out + 256 + rows * 64 + i, tl.sort(v, descending=True))
    tl.store(out + 512 + rows, tl.argmax(v, 1)[:, None])


def test_gather_sort_and_argmax_with_ties():
    x, picks, out = torch.randint(9, (4, 64)).float(), torch.randint(64, (4, 64)), torch.zeros(516)
    _arrange[(1,)](out, x, picks)
    wanted = x.gather(1, picks), x.sort(descending=True).values, x.argmax(1)
    assert torch.equal(out, torch.cat([part.flatten() for part in wanted]))


@triton.jit
def _matmul(c, a, b, M, N, K, b_rows, b_columns):
    m, n = (tl.program_id(0) * 16 + tl.arange(0, 16)), (tl.program_id(1) * 32 + tl.arange(0, 32))
    k, total = tl.arange(0, 16), tl.zeros((16, 32), tl.float32)
    left = a + (m % M)[:, None] * K + k[None, :]
    right = b + k[:, None] * b_rows + (n % N)[None, :] * b_columns
    for _ in range(tl.cdiv(K, 16)):
        total += tl.dot(tl.load(left, k[None, :] < K, 0), tl.load(right, k[:, None] < K, 0))
        left += 16
        right += 16 * b_rows
        k += 16
    tl.store(c + m[:, None] * N + n[None, :], total, (m[:, None] < M) & (n[None, :] < N))


@pytest.mark.parametrize("transposed", [False, True])
def test_advancing_pointers_and_wrapped_indices(on_cpu, transposed):
    a, b, c = (
        torch.randint(9, (21, 50)).float(),
        torch.randint(9, (50, 75)).float(),
        torch.zeros(21, 75),
    )
    b = b.T.contiguous().T if transposed else b
    _matmul[2, 3](c, a, b, 21, 75, 50, *b.stride())
    assert torch.equal(c, a @ b)


@triton.jit
def _prints(x):
    tl.device_print('100% "x" : %s\\', tl.load(x + tl.arange(0, 2)))
    tl.device_print("bits", tl.program_id(0) - 1, hex=True)
    tl.device_print("done")


def test_device_print(capfd):
    _prints[(1,)](torch.tensor([1.5, -2], dtype=torch.bfloat16))
    assert capfd.readouterr().out.splitlines() == [
        'pid (0, 0, 0) idx (0) 100% "x" : %s\\: 1.500000',
        'pid (0, 0, 0) idx (1) 100% "x" : %s\\: -2.000000',
        "pid (0, 0, 0) idx () bits: 0xffffffff",
        "pid (0, 0, 0) done",
    ]


@triton.jit
def _refused(x, ASSEMBLY: tl.constexpr):
    tl.store(x, 1.0)
    v = tl.load(x + tl.arange(0, 4))
    if ASSEMBLY:
        v = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [v], tl.float32, True, 1)
    else:
        v = libdevice.cyl_bessel_i0(v)
    tl.store(x + tl.arange(0, 4), v)


@pytest.mark.parametrize(("line", "words"), [(5, "inline assembly"), (7, "cyl_bessel_i0")])
def test_a_refusal_names_the_line_before_anything_runs(line, words):
    x, first = torch.zeros(4), inspect.getsourcelines(_refused.fn)[1]
    with pytest.raises(UnsupportedError, match=f"test_language.py:{first + line}: .*{words}"):
        _refused[(1,)](x, line == 5)
    assert not x.any()


@triton.jit
def _last_rows(out, x, BLOCKS: tl.constexpr):
    if BLOCKS:
        block = tl.advance(tl.make_block_ptr(x, (5, 8), (8, 1), (0, 0), (4, 8), (1, 0)), (2, 0))
        rows = tl.load(block, boundary_check=(0, 1), padding_option="zero")
    else:
        rows = tl.make_tensor_descriptor(x, (5, 8), (8, 1), (4, 8)).load([2, 0])
    sums = tl.sum(rows, 0)
    tl.store(out + tl.arange(0, 16), tl.cat(sums, -sums, can_reorder=True))


def test_cat_and_the_block_pointers_of_older_tritons():
    x, out = torch.arange(40.0).view(5, 8), torch.ones(16)
    _last_rows[(1,)](out, x, triton.__version__.startswith("3.6"))
    sums = x[2:].sum(0)
    assert torch.equal(out.sort().values, torch.cat([sums, -sums]).sort().values)
