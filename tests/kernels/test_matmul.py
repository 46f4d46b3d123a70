"""The products against float64 on the weights as they were before packing."""

import math

import pytest
import torch

from flagops import ops, registry, weights
from flagops.cases import Inputs
from flagops.errors import ArgumentError
from flagops.kernels.matmul import experts
from flagops.runtime.plan import Target

OUTPUTS, INPUTS = 150, 603


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def close(out, wanted, tolerance):
    assert (out.cpu().double() - wanted).abs().max() <= tolerance * wanted.abs().max()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int8])
def test_packing_loses_nothing(dtype):
    weight = (torch.randn(3, OUTPUTS, INPUTS) * 40).to(dtype)
    assert torch.equal(weights.unpack(weights.pack(weight), OUTPUTS, INPUTS), weight)


@pytest.mark.parametrize("prepare", [weights.pack, torch.clone])
def test_every_count_of_rows_and_a_rows_bits_do_not_depend_on_it(prepare, device):
    x, weight = torch.randn(70, INPUTS).bfloat16(), torch.randn(OUTPUTS, INPUTS).bfloat16()
    bias, whole = (
        torch.randn(OUTPUTS).bfloat16(),
        torch.empty(70, OUTPUTS, device=device).bfloat16(),
    )
    given = prepare(weight).to(device), bias.to(device)
    ops.linear(whole, x.to(device), *given)
    close(whole, x.double() @ weight.double().T + bias, 2**-8)
    for rows in range(1, 70):
        out = torch.full_like(whole, 7)
        ops.linear(out[:rows], x[:rows].to(device), *given)
        assert (out[rows:] == 7).all()
        assert torch.equal(out[:rows], whole[:rows]) or device.type != "cpu"


@pytest.mark.parametrize("round_input", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_every_count_of_rows_has_the_same_bits_with_codes(bits, round_input):
    x, packed = (
        torch.randn(70, INPUTS).bfloat16(),
        weights.quantise(torch.randn(OUTPUTS, INPUTS), bits),
    )
    ops.weight_only_linear(whole := x.new_empty(70, OUTPUTS), x, *packed, None, round_input)
    close(whole, x.double() @ weights.dequantise(packed, OUTPUTS, INPUTS).double().T, 2**-6)
    for rows in range(1, 70):
        out = torch.full_like(whole, 7)
        ops.weight_only_linear(out[:rows], x[-rows:], *packed, None, round_input)
        assert torch.equal(out[:rows], whole[-rows:]) and (out[rows:] == 7).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_a_weight_may_start_anywhere_in_its_buffer(dtype):
    flat = torch.randint(-128, 128, (3 + 64 * 64,)).to(dtype)
    for weight in (flat[start:][: 64 * 64].view(64, 64) for start in range(4)):
        assert torch.equal(weights.unpack(weights.pack(weight), 64, 64), weight)
        if dtype == torch.int8:
            packed = weights.pack_codes(weight, torch.ones(64, 1), None, 8, -1)
            assert torch.equal(weights.dequantise(packed, 64, 64), weight.float())


def product_of(form, dtype):
    """A function of `out` and `x`, and the square weight that it multiplies by."""
    weight, one = torch.randn(INPUTS, INPUTS).to(dtype), torch.ones(1)
    if form == 4:
        packed = weights.quantise(weight, form)
        return (
            lambda out, x: ops.weight_only_linear(out, x, *packed),
            weights.dequantise(packed, INPUTS, INPUTS),
        )
    held = weights.pack(weight) if form == "packed" else weight
    if dtype.itemsize > 1:
        return lambda out, x: ops.linear(out, x, held), weight
    return lambda out, x: ops.scaled_mm(
        out, x, held.T if form == "plain" else held, one, one
    ), weight


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        *((form, torch.float16) for form in ("plain", "packed", 4)),
        *(("plain", dtype) for dtype in (torch.float32, torch.float8_e4m3fn)),
    ],
    ids=str,
)
def test_rows_are_independent_in_every_form_and_in_place(form, dtype):
    (product, weight), x = product_of(form, dtype), torch.randn(140, INPUTS).to(dtype)
    whole = torch.empty(140, INPUTS, dtype=dtype if dtype.itemsize > 1 else torch.float32)
    product(whole, x)
    close(whole, x.double() @ weight.double().T, 2**-10)
    for rows in (1, 3, 8, 9, 33):
        product(out := whole.new_empty(rows, INPUTS), x[-rows:])
        assert torch.equal(out, whole[-rows:])
    if dtype == whole.dtype:
        product(x, x)
        assert torch.equal(x, whole)


@pytest.mark.parametrize("inputs", [256, 2**17 + 64])
def test_integer_sums_and_zero_points_never_wrap(inputs, device):
    a, b = (
        torch.full((2, inputs), -128).char(),
        torch.tensor([[-128], [100]]).char().repeat(1, inputs),
    )
    azp, one = torch.tensor([[0], [-(2**20)]]).int(), torch.ones(1)
    given = a, b.T, one, one, one.expand(2), b.sum(1, dtype=torch.int32), azp
    ops.scaled_mm(out := torch.empty(2, 2, device=device), *(x.to(device) for x in given))
    wanted = (a.double() - azp) @ b.double().T + 1
    torch.testing.assert_close(out.cpu(), wanted.float())


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (4, 128), (4, -1), (8, 96)])
def test_codes_stand_for_their_weight_to_the_inputs_precision(bits, group, device):
    low, size = -128 * (bits == 8), INPUTS if group < 0 else group
    shape = OUTPUTS, -(-INPUTS // size)
    codes, zeros = (torch.randint(low, low + 2**bits, x) for x in ((OUTPUTS, INPUTS), shape))
    scales, x = torch.rand(shape).half(), torch.randn(5, INPUTS).bfloat16()
    x[:, ::50] *= 300  # as a model's outliers
    groups = torch.arange(INPUTS) // size
    weight = (codes - zeros[:, groups]) * scales[:, groups].double()
    packed = weights.pack_codes(*(y.to(device) for y in (codes, scales, zeros)), bits, group)
    close(weights.dequantise(packed, OUTPUTS, INPUTS), weight, 1e-7)
    out = torch.empty(5, OUTPUTS, device=device)
    ops.weight_only_linear(out, x.to(device), *packed)
    close(out, x.double() @ weight.T, 2**-13)


def floats_of(form, *shape):
    """A packed weight with every code, and its values by the format's definition."""
    size = {"fp8": 128, "mxfp4": 32, "nvfp4": 16}[form]
    groups = (*shape[:-1], -(-shape[-1] // size))
    codes = torch.randint(0, 256 if form == "fp8" else 16, shape)
    if form == "fp8":
        codes = codes.masked_fill(codes & 127 == 127, 0).byte().view(torch.float8_e4m3fn)
        values, scales = codes.double(), torch.rand(groups) / 1000
    else:
        exponents, halves = codes >> 1 & 3, (codes & 1) / 2
        sizes = torch.where(exponents > 0, (1 + halves) * 2.0 ** (exponents - 1), halves)
        values, codes = (
            sizes.double() * (1 - codes // 8 * 2),
            (codes[..., 0::2] + 16 * codes[..., 1::2]).byte(),
        )
        scales = torch.randint(119, 123, groups).byte()
        scales = scales if form == "mxfp4" else (torch.rand(groups) / 20).to(torch.float8_e4m3fn)
    factors = 2 ** (scales.double() - 127) if form == "mxfp4" else scales.double()
    wanted = values * factors[..., torch.arange(shape[-1]) // size]
    return weights.pack_floats(codes, scales, size), wanted


def moved(given, device):
    return [x.to(device) if torch.is_tensor(x) else x for x in given]


@pytest.mark.parametrize("form", ["fp8", "mxfp4", "nvfp4"])
def test_narrow_floats_stand_for_their_weight_in_any_batch(form, device):
    packed, weight = floats_of(form, OUTPUTS, 600)
    close(weights.dequantise(packed, OUTPUTS, 600), weight, 1e-7)
    x, after, bias = torch.randn(37, 600).bfloat16(), torch.rand(OUTPUTS), torch.randn(OUTPUTS)
    x[:, ::50] *= 300
    whole = torch.empty(37, OUTPUTS, device=device)
    given = moved((*packed, bias, False, None, after), device)
    ops.weight_only_linear(whole, x.to(device), *given)
    close(whole, x.double() @ weight.T * after + bias, 2**-13)
    for rows in 1, 2, 3, 5, 9:
        ops.weight_only_linear(out := torch.empty_like(whole[:rows]), x[-rows:].to(device), *given)
        assert torch.equal(out, whole[-rows:]) or device.type != "cpu"


@pytest.mark.parametrize("form", ["fp8", "nvfp4"])
def test_experts_in_narrow_floats(form):
    (up, w13), (down, w2) = floats_of(form, 5, 160, 144), floats_of(form, 5, 144, 80)
    after = {"w13_output_scales": torch.rand(5, 160), "w2_output_scales": torch.rand(5, 144)}
    w13, w2 = (w * scales[..., None] for w, scales in zip((w13, w2), after.values(), strict=True))
    x, shares, ids = (
        torch.randn(11, 144).bfloat16(),
        torch.rand(11, 3),
        torch.randint(-1, 5, (11, 3)),
    )
    gate, value = torch.einsum("tkoi,ti->tko", w13[ids], x.double()).chunk(2, 2)
    hidden = gate.sigmoid() * gate * value * (shares * (ids >= 0))[..., None]
    given = up.codes, down.codes, shares, ids, 80, up.scales, down.scales
    for op in ops.fused_moe, experts.fused_moe_ref:
        op(out := torch.empty_like(x), x, *given, group_size=up.group_size, **after)
        close(out, torch.einsum("tkoi,tki->to", w2[ids], hidden), 2**-7)


def test_inputs_are_scaled_before_they_are_rounded():
    weight, x, before = torch.randn(OUTPUTS, INPUTS), torch.randn(3, INPUTS), torch.rand(INPUTS)
    x[:, ::32], before[::32] = 1000, 0.001
    packed, out = weights.quantise(weight, 8), torch.empty(3, OUTPUTS)
    ops.weight_only_linear(out, x, *packed, None, True, before)
    close(out, (x * before).double() @ weight.double().T, 0.015)


@pytest.mark.parametrize(("bits", "error"), [(8, 0.01), (4, 0.1)])
def test_quantising_stays_near_and_keeps_nan_visible(bits, error, device):
    weight, x = torch.randn(1100, INPUTS), torch.randn(3, INPUTS).bfloat16()
    weight[5], x[1, 77], x[2] = 0, torch.nan, 0
    out = torch.empty(3, 1100, device=device).bfloat16()
    packed = weights.quantise(weight.to(device), bits)
    ops.weight_only_linear(out, x.to(device), *packed, None, True)
    wanted = x[0].float() @ weight.T
    assert (out[0].cpu() - wanted).norm() < error * wanted.norm() and out[0, 5] == 0
    assert out[1].isnan().all() and not out[2].any()


def test_experts_against_a_token_at_a_time(device):
    x, shares = torch.randn(11, 100).bfloat16(), torch.rand(11, 3)
    w13, w2 = (torch.randn(5, *shape).div(10).bfloat16() for shape in ((144, 100), (100, 72)))
    ids = torch.randint(-1, 4, (11, 3))  # some twice, some padding, and one expert idle
    wanted = torch.zeros(11, 100).double()
    for token, choice in (ids >= 0).nonzero().tolist():
        gate, value = (w13[ids[token, choice]].double() @ x[token].double()).chunk(2)
        hidden = gate.sigmoid() * gate * value
        wanted[token] += shares[token, choice] * (w2[ids[token, choice]].double() @ hidden)
    for both in ((w13, w2), map(weights.pack, (w13, w2))):
        out = torch.empty_like(x, device=device)
        ops.fused_moe(out, *(y.to(device) for y in (x, *both, shares, ids)), 72)
        close(out, wanted, 2**-7)
    up, down = (weights.quantise(y.to(device), 8) for y in (w13, w2))
    routed = x.to(device), up.codes, down.codes, shares.to(device), ids.to(device)
    ops.fused_moe(out, *routed, 72, up.scales, down.scales, group_size=32, round_input=True)
    assert (out.cpu() - wanted).norm() < 0.02 * wanted.norm()  # four roundings to 8 bits


def _clamped(gate, value):
    gate = gate.clamp(max=1)
    return gate * (1.7 * gate).sigmoid() * (value.clamp(-1, 1) + 0.5)


@pytest.mark.parametrize(
    ("settings", "between"),
    [
        (
            {"gating": "interleaved", "limit": 1.0, "alpha": 1.7, "beta": 0.5},
            lambda y: _clamped(y[0::2], y[1::2]),
        ),
        ({"activation": "gelu"}, lambda y: y[:80] * torch.special.ndtr(y[:80]) * y[80:]),
        (
            {"activation": "gelu_tanh", "weigh_input": True},
            lambda y: torch.nn.functional.gelu(y[:80], approximate="tanh") * y[80:],
        ),
        (
            {"activation": "swiglustep", "limit": 1.0},
            lambda y: (y[:80] * y[:80].sigmoid()).clamp(max=1) * y[80:].clamp(-1, 1),
        ),
        ({"activation": "relu2", "gating": "none"}, lambda y: y.relu() ** 2),
    ],
)
def test_kinds_of_experts_in_one_pass_and_in_many(settings, between, monkeypatch):
    wide = 80 if settings.get("gating") == "none" else 160
    w13, w2 = torch.randn(5, wide, 112) / 10, torch.randn(5, 112, 80) / 10
    more = {"w13_bias": torch.randn(5, wide), "w2_bias": torch.randn(5, 112)}
    more["expert_map"] = places = torch.tensor([3, -1, 0, 4, 1, -1, 2])
    packed = weights.pack(w13), weights.pack(w2)
    monkeypatch.setattr(experts, "_PASS_BYTES", dict.fromkeys((False, True), 50_000))
    for ids in torch.tensor([[2, 1, 2, -1]]), torch.randint(-1, 7, (70, 4)):
        x, shares = torch.randn(len(ids), 112), torch.rand(ids.shape)
        wanted = torch.zeros_like(x).double()
        for token, choice in ((ids >= 0) & (places[ids] >= 0)).nonzero().tolist():
            own, share = places[ids[token, choice]], shares[token, choice].double()
            before, after = (share, 1) if "weigh_input" in settings else (1, share)
            hidden = between(
                w13[own].double() @ (before * x[token].double()) + more["w13_bias"][own]
            )
            wanted[token] += after * (w2[own].double() @ hidden + more["w2_bias"][own])
        for op in ops.fused_moe, experts.fused_moe_ref:
            out = x.clone()
            op(out, out, *packed, shares, ids, 80, **settings, **more)
            torch.testing.assert_close(out.double(), wanted, atol=2e-5, rtol=1e-5)


def test_experts_refuse_what_they_would_misread():
    x, shares, ids = torch.ones(1, 8), torch.ones(1, 2), torch.tensor([[0, 2]])
    given = x, x, torch.ones(3, 8, 8), torch.ones(3, 8, 4), shares, ids, 4
    for settings, words in [
        ({"activation": "swish"}, "activation: expected one of silu"),
        ({"gating": "odd"}, "gating: expected one of halves"),
        ({"gating": "none"}, r"w13: expected shape \(3, 4, 8\)"),
        ({"limit": -1.0}, "limit: expected 0 or more"),
        ({"activation": "gelu", "alpha": 2.0}, "alpha: expected 1"),
        ({"gating": "none", "beta": 1.0}, "beta: expected 0"),
        ({"w13_bias": torch.ones(3, 4)}, r"w13_bias: expected shape \(3, 8\)"),
        ({"w2_bias": torch.ones(8)}, r"w2_bias: expected shape \(3, 8\)"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            ops.fused_moe(*given, **settings)
    assert (x == 1).all()


def test_what_would_be_misread_is_refused():
    codes, scales = torch.zeros(4, 64, dtype=torch.int32), torch.ones(4, 2)
    out, x = torch.empty(1, 200), torch.ones(1, 64)
    nan, pairs = (codes + torch.nan).to(torch.float8_e4m3fn), codes[:, :32].byte()
    fp8 = weights.pack_floats(codes.to(nan.dtype), scales, 32)
    turned = torch.ones(4, 4, 16, 64, 1).transpose(2, 3)
    for call, words in [
        (lambda: weights.pack_codes(codes + 16, scales, None, 4, 32), "codes: expected 0 to 15"),
        (
            lambda: weights.pack_codes(codes, scales, codes[:, :2] - 1, 4, 32),
            "zeros: expected 0 to",
        ),
        (lambda: weights.pack_codes(codes, scales, None, 4, 16), "group_size: expected a multiple"),
        (lambda: weights.pack_codes(codes, scales, None, 4, -1), r"scales: expected shape \(4, 1"),
        (lambda: weights.pack_floats(nan, scales, 32), "codes: expected numbers, got NaN"),
        (lambda: weights.pack_floats(pairs, nan[:, :4], 16), "scales: expected finite"),
        (lambda: weights.pack_floats(pairs, pairs[:, :2] + 255, 32), "scales: expected finite"),
        (lambda: weights.pack_floats(pairs, scales, 32), "scales: expected uint8 or float8"),
        (lambda: weights.pack_floats(pairs, pairs[:, :4], 16), "group_size: expected 32"),
        (lambda: weights.pack_floats(pairs, pairs[:, :1], 32), r"scales: expected shape \(4, 2"),
        (lambda: ops.weight_only_linear(out[:, :4], x, *fp8, None, True), "round_input: expected"),
        (lambda: weights.quantise(scales, 3), "bits: expected 4 or 8"),
        (lambda: weights.quantise(scales / 0, 4), "weight: expected finite"),
        (lambda: weights.pack(scales.double()), "pack: weight: expected float32"),
        (lambda: ops.linear(out, x, weights.pack(torch.ones(70, 64))), "weight: expected shape"),
        (lambda: ops.linear(out, x, turned), "contiguous panels"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            call()


def heavy_tailed(*shape):
    """A weight and inputs as a model has them: large inputs meet columns with a few outliers."""
    weight, x = torch.randn(shape), torch.randn(64, shape[-1])
    weight[..., ::50, 7::40] *= 8
    x[:, 7::40] *= 10
    return weight, x


def test_input_scales_halve_the_error_where_columns_have_outliers(device):
    weight, x = (y.to(device) for y in heavy_tailed(1100, INPUTS))
    weight[5], weight[:, 3] = 0, 0
    errors = []
    for scales in None, weights.input_scales(weight):
        packed, out = weights.quantise(weight, 4, input_scales=scales), x.new_empty(64, 1100)
        ops.weight_only_linear(out, x, *packed, None, True, scales)
        errors.append((out - x @ weight.T).square().sum())
        assert not out[:, 5].any()
    assert errors[1] < errors[0] / 2


def test_rounding_is_the_same_for_any_threads_and_for_each_expert():
    (weight, _), before, found = heavy_tailed(2, 700, 1000), torch.get_num_threads(), []
    try:
        for threads, given in (1, weight[1]), (3, weight):
            torch.set_num_threads(threads)
            scales = weights.input_scales(given)
            found.append([scales, *weights.quantise(given, 4, input_scales=scales)[:3]])
    finally:
        torch.set_num_threads(before)
    assert all(alone.equal(both[1]) for alone, both in zip(*found, strict=True))


@pytest.mark.parametrize("scales", [torch.ones(63), torch.ones(64).half(), torch.zeros(64), 2.0])
def test_bad_input_scales_are_refused(scales):
    with pytest.raises(ArgumentError, match="quantise: input_scales: expected"):
        weights.quantise(torch.ones(8, 64), 4, input_scales=scales)


@pytest.mark.parametrize("bits", [None, 4])
def test_a_decode_step_of_a_small_model_has_work_for_64_threads(bits):
    """Qwen2.5-1.5B's layers. A thread's share is whole programs, so the last round may be short."""
    op = registry.OPS["weight_only_linear" if bits else "linear"]
    shape, done, spent = {"bits": bits, "round_input": True} if bits else {}, 0, 0
    for outputs, inputs in (2048, 1536), (1536, 1536), (17920, 1536), (1536, 8960):
        given = op.cases.make(Inputs(torch.bfloat16, "meta"), 1, outputs, inputs, **shape)
        programs = math.prod(op.runner.launches(given, Target("cpu", False, 64))[0][-1].grid)
        assert programs >= 64
        done, spent = done + outputs * inputs, spent + outputs * inputs / busy_share(programs)
    assert done / spent > 0.8


def busy_share(programs):
    return programs / (64 * math.ceil(programs / 64))
