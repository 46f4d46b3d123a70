"""Named cases of the norms and activations, against transformers' layers."""

import pytest
import torch
from transformers.activations import ACT2FN
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from flagops import ops


@pytest.mark.parametrize(
    ("name", "layer"), [("rms_norm", LlamaRMSNorm), ("gemma_rms_norm", GemmaRMSNorm)]
)
def test_a_norm_equals_the_models_and_rows_stay_apart(device, name, layer):
    norm = layer(576, eps=1e-5).to(device).requires_grad_(False)
    norm.weight.normal_()
    x = torch.randn(2, 3, 576, device=device)
    x[0, 0], x[0, 1, 5] = 0, torch.nan
    result = torch.empty_like(x)
    getattr(ops, name)(result, x, norm.weight, 1e-5)
    torch.testing.assert_close(result, norm(x), equal_nan=True)


@pytest.mark.parametrize("shape", [(3, 64), (3, 5, 2, 64)])
def test_a_weight_for_each_index_of_the_first_axis(device, shape):
    x, weight = torch.randn(shape, device=device), torch.randn(3, 64, device=device)
    result = torch.empty_like(x)
    ops.rms_norm(result, x, weight, 1e-5)
    for ours, rows, own in zip(result, x, weight, strict=True):
        torch.testing.assert_close(ours, torch.nn.functional.rms_norm(rows, (64,), own, 1e-5))


def test_a_float16_norm_does_not_overflow_in_its_squares(device):
    x = torch.full((1, 576), 6e4, dtype=torch.float16, device=device)
    ops.rms_norm(x, x, torch.ones_like(x[0]), 1e-6)
    assert (x == 1).all()


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("gelu_new", "gelu_new"),
        ("gelu_fast", "gelu_fast"),
        ("gelu_quick", "quick_gelu"),
        ("relu_squared", "relu2"),
        ("gelu_and_mul", "gelu"),
        ("gelu_tanh_and_mul", "gelu_pytorch_tanh"),
        ("silu_and_mul", "silu"),
    ],
)
def test_an_activation_over_its_whole_range(device, name, function):
    x = torch.cat([torch.linspace(-120, 120, 2001), torch.tensor([-1e30, 1e30, torch.nan])]).to(
        device
    )
    result = torch.empty_like(x)
    getattr(ops, name)(result, torch.cat([x, torch.ones_like(x)]) if "mul" in name else x)
    torch.testing.assert_close(result, ACT2FN[function](x.double()).float(), equal_nan=True)


def test_the_fused_op_equals_a_norm_and_then_a_rotation(device):
    qkv, weights = torch.randn(3, 15 * 64, device=device), torch.randn(2, 64, device=device)
    table, positions = torch.randn(9, 32, device=device), torch.tensor([8, 0, 3], device=device)
    wanted = qkv.clone()
    query, key, _ = wanted.view(3, 15, 64).split([9, 3, 3], 1)
    for heads, weight in zip((query, key), weights, strict=True):
        heads.copy_(torch.nn.functional.rms_norm(heads, (64,), weight, 1e-6))
    ops.rotary_embedding(positions, query, key, 64, table, True)
    ops.fused_qk_norm_rope(qkv, 9, 3, 3, 64, 1e-6, *weights, table, True, positions)
    torch.testing.assert_close(qkv, wanted)


def test_guards(refused):
    x = torch.ones(2, 7)
    refused(
        "silu_and_mul",
        (torch.ones(2, 3), x),
        "input: expected an even size of the last axis, got 7",
    )
    refused(
        "rms_norm", (x.clone(), x, torch.ones(8), 0.1), r"weight: expected shape \(7,\), got \(8,\)"
    )
    refused("rms_norm", (x.clone(), x, None, -1.0), "epsilon: expected 0 or more")
    rope = (
        1,
        1,
        0,
        4,
        0.1,
        torch.ones(4),
        torch.ones(4),
        torch.ones(5, 4),
        True,
        torch.tensor([5]),
    )
    refused("fused_qk_norm_rope", (torch.ones(1, 8), *rope), r"position_ids: .*\[0, 5\), got 5")


def test_a_negative_clamp_is_refused(refused):
    arguments = torch.ones(1, 2), torch.ones(1, 4), -1.0
    refused("silu_and_mul_with_clamp", arguments, "limit: expected 0 or more, got -1.0")
