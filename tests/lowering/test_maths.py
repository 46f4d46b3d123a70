"""Every maths function over its whole range: float32 against float64, and that against mpmath."""

import functools
import math
from fractions import Fraction

import mpmath
import pytest
import torch
import triton
import triton.language as tl
from lowered import run
from triton.language.extra.cuda import libdevice

INF, NAN = math.inf, math.nan
F32, F64 = torch.float32, torch.float64
special = torch.special


def half_turns(function):
    return lambda x: x.clone().apply_(lambda x: float(function(x)) if math.isfinite(x) else NAN)


def by_math(function, failed):
    def one(x):
        try:
            return function(x)
        except (ValueError, OverflowError):
            return failed(x)

    return lambda x: x.clone().apply_(one)


def inverse_erfc(y):
    guess = -special.ndtri(torch.tensor(max(float(y), 1e-320) / 2, dtype=F64)).item() / 2**0.5
    return mpmath.findroot(lambda x: mpmath.log(mpmath.erfc(x) / y), guess) if y != 1 else 0


def alike(names, bound):
    return {name: (getattr(torch, name), getattr(mpmath, name), bound) for name in names.split()}


cube_root = by_math(math.cbrt, None)
gamma = by_math(math.gamma, lambda x: math.copysign(INF, x) if x > -1 else NAN)
# A function's float64 form and its exact one, and the most ulps that it may be off in float32.
UNARY = {
    **alike("acos acosh asin asinh atan atanh cosh erfc erfinv expm1 log10 log1p sinh tan", 0.51),
    **alike("ceil floor", 0),
    **alike("exp log sin cos erf tanh", 2),
    "exp2": (torch.exp2, lambda x: 2**x, 2),
    "log2": (torch.log2, lambda x: mpmath.log(x, 2), 2),
    "sqrt": (torch.sqrt, mpmath.sqrt, 0.5),
    "rsqrt": (torch.rsqrt, lambda x: x**-0.5, 2),
    "abs": (torch.abs, abs, 0),
    "trunc": (torch.trunc, int, 0),
    "rint": (torch.round, mpmath.nint, 0),
    "exp10": (lambda x: 10**x, lambda x: 10**x, 0.51),
    "cbrt": (cube_root, lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)), 0.51),
    "rcbrt": (lambda x: 1 / cube_root(x), lambda x: mpmath.sign(x) / mpmath.cbrt(abs(x)), 0.51),
    "sinpi": (half_turns(mpmath.sinpi), mpmath.sinpi, 0.51),
    "cospi": (half_turns(mpmath.cospi), mpmath.cospi, 0.51),
    "lgamma": (torch.lgamma, lambda x: mpmath.loggamma(x).real, 0.51),
    "tgamma": (gamma, mpmath.gamma, 0.51),
    "normcdf": (lambda x: torch.erfc(x / -(2**0.5)) / 2, mpmath.ncdf, 0.51),
    "normcdfinv": (special.ndtri, lambda y: -mpmath.sqrt(2) * inverse_erfc(2 * y), 0.51),
    "erfcinv": (lambda y: special.ndtri(y / 2) / -(2**0.5), inverse_erfc, 0.51),
}
OWN = tuple("exp exp2 log log2 sqrt rsqrt sin cos erf floor ceil abs".split())
BESSEL = {
    f"{kind}{order}": functools.partial(getattr(mpmath, f"bessel{kind}"), order)
    for kind in "jy"
    for order in (0, 1)
}
BINARY = {
    **{name: getattr(torch, name) for name in ("atan2", "hypot", "pow", "fmod", "copysign")},
    "rhypot": lambda a, b: 1 / torch.hypot(a, b),
    "fdim": lambda a, b: torch.where(a <= b, 0, a - b),
}
SIGNLESS_ZEROS = ("sinpi", "cospi", "erfcinv", "normcdfinv")
FLOAT64_ULPS = 3


@triton.jit
def _apply(x_ptr, z_ptr, y_ptr, count, NAMES: tl.constexpr, IS_OWN: tl.constexpr):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    x = tl.load(x_ptr + i, i < count)
    for n in tl.static_range(len(NAMES)):
        if z_ptr is not None:
            y = getattr(libdevice, NAMES[n])(x, tl.load(z_ptr + i, i < count))
        elif IS_OWN:
            y = getattr(tl, NAMES[n])(x)
        else:
            y = getattr(libdevice, NAMES[n])(x)
        tl.store(y_ptr + n * count + i, y, i < count)


def applied(names, x, z=None, is_own=False):
    y = x.new_empty(len(names), len(x))
    run(_apply, (triton.cdiv(len(x), 16),), x, z, y, len(x), tuple(names), is_own)
    return dict(zip(names, y, strict=True))


def sweep(dtype, count):
    """Any bits, the range that is used most, each side of where functions turn, and the edges."""
    generator, info = torch.Generator().manual_seed(0), torch.finfo(dtype)
    bits = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    turns = torch.tensor([0.5, 0.6, 0.92, 1, 2, math.pi / 2, math.pi, 2**28], dtype=dtype)
    edges = [0, INF, NAN, info.max, info.tiny, 4 * info.tiny * info.eps, 88.72, 127.99, 149, 103.9]
    parts = [
        bits.view(dtype),
        *(torch.rand(count, dtype=dtype, generator=generator) * end for end in (2, 9, 160)),
        torch.tensor(edges, dtype=dtype),
        *(turns * (1 + steps * info.eps) for steps in (-1, 0, 1)),
    ]
    return torch.cat([*parts, *(-part for part in parts)])


def ulps(actual, exact):
    """How far off each value is. An infinity or a NaN is right, or infinitely wrong."""
    info, nearest = torch.finfo(actual.dtype), exact.to(actual.dtype)
    unit = torch.ldexp(torch.ones_like(exact), exact.abs().clamp(min=info.tiny).frexp()[1] - 1)
    off = ((actual.double() - exact) / unit / info.eps).abs().nan_to_num(INF, INF)
    is_edge = (actual == nearest) & nearest.isinf() | actual.isnan() & exact.isnan()
    return off.masked_fill(is_edge, 0)


def assert_within(bound, actual, exact, x, signed=True):
    off = ulps(actual, exact)
    worst = off.argmax()
    assert off[worst] <= bound, f"{actual[worst]!r} for {x[worst]!r} is {off[worst]} ulps off"
    zeros = (exact == 0) & signed
    assert torch.equal(actual[zeros].signbit(), exact[zeros].signbit())


@functools.cache
def results(dtype, is_own):
    x = sweep(dtype, 1500 if dtype == F32 else 12)
    if dtype == F32:
        x = torch.cat([x, 2.0 ** torch.arange(-149, 128)])
    return x, applied(OWN if is_own else [*UNARY, *BESSEL], x, is_own=is_own)


EVERY = [*((name, True) for name in OWN), *((name, False) for name in UNARY)]


@pytest.mark.parametrize(("name", "is_own"), EVERY)
def test_float32(name, is_own):
    (x, actual), (reference, _, bound) = results(F32, is_own), UNARY[name]
    assert_within(bound, actual[name], reference(x.double()), x, name not in SIGNLESS_ZEROS)


@pytest.mark.parametrize(("name", "is_own"), EVERY)
def test_float64(name, is_own):
    (x, actual), (reference, exactly, _) = results(F64, is_own), UNARY[name]
    wanted = reference(x)
    with mpmath.workprec(120):
        for place in torch.where(wanted.isfinite() & (wanted != 0) & x.isfinite())[0].tolist():
            if name not in ("erfc", "normcdf") or abs(x[place]) < 99:  # mpmath overflows
                wanted[place] = float(exactly(mpmath.mpf(x[place].item())))
    assert_within(FLOAT64_ULPS, actual[name], wanted, x, name not in SIGNLESS_ZEROS)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("name", BESSEL)
def test_bessel_functions(name, dtype):
    x, actual = results(dtype, False)
    places = torch.where(x.isfinite() & (x > 0))[0][:: 100 if dtype == F32 else 2]
    wanted = x[places].double().apply_(lambda x: float(BESSEL[name](x)))
    assert_within(0.51 if dtype == F32 else FLOAT64_ULPS, actual[name][places], wanted, x[places])


def test_functions_of_two_arguments():
    x, z = torch.cartesian_prod(*[sweep(F32, 10)] * 2).T.contiguous()
    for name, actual in applied(BINARY, x, z).items():
        assert_within(0.51, actual, BINARY[name](x.double(), z.double()), torch.stack([x, z], 1))


def test_powers_of_two_are_exact():
    powers = torch.arange(-149.0, 128)
    assert torch.equal(applied(OWN, powers, is_own=True)["exp2"], 2**powers)
    assert torch.equal(applied(OWN, 2**powers, is_own=True)["log2"], powers)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_conversions_of_the_library_saturate(dtype):
    x = torch.tensor([2.5, -2.5, 3e9, -3e9, INF, NAN], dtype=dtype)
    kind = "float" if dtype == F32 else "double"
    signed, unsigned = applied([f"{kind}2int_rn", f"{kind}2uint_rd"], x).values()
    for actual, wanted in (
        (signed, [2, -2, 2**31 - 1, -(2**31), 2**31 - 1, 0]),
        (unsigned.long().int(), [2, 0, x[2].long().int(), 0, -1, 0]),
    ):
        torch.testing.assert_close(
            actual.double(), torch.tensor(wanted, dtype=F64), rtol=1e-7, atol=0
        )


@triton.jit
def _multiply_add(y_ptr, x_ptr, COUNT: tl.constexpr):
    i = tl.arange(0, COUNT)
    a, b, c = tl.load(x_ptr + i), tl.load(x_ptr + COUNT + i), tl.load(x_ptr + 2 * COUNT + i)
    tl.store(y_ptr + i, tl.fma(a, b, c))
    if a.dtype.primitive_bitwidth >= 32:
        tl.store(y_ptr + COUNT + i, libdevice.add_rn(libdevice.mul_rn(a, b), c))


@pytest.mark.parametrize("dtype", [F32, F64, torch.float16, torch.bfloat16], ids=str)
def test_fma_rounds_once_and_named_roundings_never_fuse(dtype):
    info = torch.finfo(dtype)
    a, b, c = x = torch.randn(3, 256, dtype=F64, generator=torch.Generator().manual_seed(0)).to(
        dtype
    )
    c[:64] = -a[:64] * b[:64]
    # These products are ties, which a tiny addend must decide.
    a[64:128], b[64:128] = 64 + 64 * info.eps * torch.arange(1, 128, 2, dtype=F64), 1.5
    c[64:128] = c[64:128].sign() * info.tiny * info.eps
    y = torch.empty(2, 256, dtype=dtype)
    run(_multiply_add, (1,), y, x, 256)
    around = [y[0].nextafter(torch.full_like(a, edge)).tolist() for edge in (INF, -INF)]
    for *terms, got, up, down in zip(*x.tolist(), y[0].tolist(), *around, strict=True):
        exact = Fraction(terms[0]) * Fraction(terms[1]) + Fraction(terms[2])
        assert abs(Fraction(got) - exact) <= min(abs(Fraction(z) - exact) for z in (up, down))
    if dtype.itemsize >= 4:
        assert torch.equal(y[1], a * b + c)
