"""Named cases of quantisation."""

import pytest
import torch

from flagops import ops
from flagops.registry import OPS

FP8 = torch.float8_e4m3fn


def quantise(name, x, dtype, scales, *rest):
    result = torch.empty_like(x, dtype=dtype)
    getattr(ops, name)(result, x, scales, *rest)
    return result.float()


@pytest.mark.parametrize(("dtype", "largest"), [(FP8, 448), (torch.float8_e5m2, 57344)])
@pytest.mark.parametrize("scale", [1.0, 1e-45, 0.0])
def test_fp8_saturates(device, dtype, largest, scale):
    x = torch.tensor([[1e5, -3e38, 0]], device=device)
    result = quantise("static_scaled_fp8_quant", x, dtype, torch.tensor(scale, device=device))
    assert result.tolist() == [[largest, -largest, 0]]


@pytest.mark.parametrize("value", [0.0, 1e-44, 3.3e38, -7.0])
@pytest.mark.parametrize(
    ("name", "dtype", "asymmetric"),
    [
        ("dynamic_scaled_fp8_quant", FP8, False),
        ("dynamic_per_token_scaled_fp8_quant", FP8, False),
        ("dynamic_scaled_int8_quant", torch.int8, False),
        ("dynamic_scaled_int8_quant", torch.int8, True),
    ],
)
def test_a_constant_row_gets_a_usable_scale(device, name, dtype, asymmetric, value):
    x, scale = torch.full((1, 576), value, device=device), torch.zeros(1, 1, device=device)
    zero_point = torch.zeros(1, 1, dtype=torch.int32, device=device)
    result = quantise(name, x, dtype, scale, *[zero_point] * asymmetric)
    assert 0 < scale.item() < torch.inf and scale.reciprocal().isfinite()
    torch.testing.assert_close((result - zero_point) * scale, x, rtol=1e-5, atol=1e-30)


def test_a_zero_group_gets_a_usable_scale(device):
    x, scales = torch.zeros(1, 256, device=device), torch.zeros(1, 2, device=device)
    x[0, 128:] = 3
    result = torch.empty_like(x, dtype=FP8)
    ops.per_token_group_fp8_quant(x, result, scales, 128, 0.0)
    assert (scales > 0).all()
    torch.testing.assert_close(result.float() * scales.repeat_interleave(128, 1), x)


@pytest.mark.parametrize("zero_point", [0, 3])
def test_int8_rounds_half_to_even_before_the_zero_point(device, zero_point):
    x = torch.tensor([[0.5, 1.5, 2.5, -0.5, -1.5, 1e30, -1e30]], device=device)
    azp = torch.tensor([zero_point], dtype=torch.int32, device=device)
    result = quantise("static_scaled_int8_quant", x, torch.int8, torch.ones(1, device=device), azp)
    assert result.tolist() == [[*(n + zero_point for n in (0, 2, 2, 0, -2)), 127, -128]]


def test_scales_by_channel_are_declined(refused):
    x = torch.ones(2, 8)
    arguments = torch.ones(2, 8, dtype=FP8), x, torch.ones(8)
    refused("static_scaled_fp8_quant", arguments, "expected one scale", NotImplementedError)


def test_a_group_size_that_does_not_divide_is_refused(refused):
    arguments = torch.ones(2, 100), torch.ones(2, 100, dtype=FP8), torch.ones(2, 1), 64
    refused("per_token_group_fp8_quant", arguments, "group_size: expected a divisor of 100, got 64")


@pytest.mark.parametrize("eps", [1e-10, 0.0])
def test_a_power_of_two_scale_has_vllms_floor(device, eps):
    """vLLM's CUDA takes 2 ** ceil(log2(max(scale, 1e-10))), and 1e-10 is just under 2 ** -33."""
    x = torch.tensor([[0.0], [2.0**-40], [448 * 2.0**-32], [3.0]], device=device).repeat(1, 128)
    for function in (ops.per_token_group_fp8_quant, OPS["per_token_group_fp8_quant"].reference):
        codes, scales = torch.empty_like(x, dtype=FP8), x.new_empty(4, 1)
        function(x, codes, scales, 128, eps, -448.0, 448.0, True)
        assert scales.log2().flatten().tolist() == [-33, -33, -32, -7]
        assert codes.float()[:, 0].tolist() == [0, 2.0**-7, 448, 384]


@pytest.mark.parametrize("zero", [2**22 + 1, -(2**23), 2**31 - 1, -(2**31)])
def test_a_huge_zero_point_is_added_exactly(device, zero):
    x = (torch.tensor([[0, -zero, 3 - zero, -100 - zero, 512 - zero]]).float()).to(device)
    given = torch.ones(1, device=device), torch.tensor([zero], dtype=torch.int32, device=device)
    result = quantise("static_scaled_int8_quant", x, torch.int8, *given)
    assert torch.equal(result, (x.double() + zero).clamp(-128, 127).float())
