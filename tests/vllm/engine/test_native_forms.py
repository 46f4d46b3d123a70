"""Ops whose kernels vLLM has only for GPUs, against its own PyTorch forms."""

import ast
import itertools
from pathlib import Path

import pytest
import torch
import vllm
from vllm import _custom_ops
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe.router import cpu_router, grouped_topk_router
from vllm.model_executor.layers.quantization.utils.quant_utils import get_fp8_min_max
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

import flagops
from flagops import ops
from flagops.bench.ops.accuracy import Expectation, duplicate
from flagops.cases import Inputs
from flagops.registry import OPS

FUSED = ("rms_norm_dynamic_per_token_quant", "rms_norm_per_block_quant")
FUSED += ("silu_and_mul_per_block_quant",)


@pytest.fixture(autouse=True)
def unpatched_afterwards():
    yield
    flagops.disable()


def served(name, function, *arguments):
    before = flagops.status()[name]
    with flagops.enabled(name):
        result = function(*arguments)
    after = flagops.status()[name]
    assert (after.calls, after.fallbacks) == (before.calls + 1, before.fallbacks)
    return result


def by_id(weights, ids):
    ids, order = ids.sort()
    return weights.gather(1, order), ids


@pytest.mark.parametrize(
    ("scoring", "biased", "groups", "kept"),
    [
        ("sigmoid", True, 8, 3),
        ("softmax", True, 8, 3),
        ("softmax", False, 8, 3),
        ("sigmoid", True, 1, 1),
    ],
)
def test_grouped_routing(scoring, biased, groups, kept):
    inputs = Inputs(torch.float32)
    logits, bias = inputs.normal(33, 160), inputs.normal(160, std=0.1) if biased else None
    settings = 6, biased, groups, kept, scoring, 2.5, bias
    with torch.compiler.set_stance("force_eager"):
        for route in (
            lambda: cpu_router._grouped_topk(logits, *settings),
            lambda: grouped_topk_router.grouped_topk(logits, logits, *settings),
        ):
            torch.testing.assert_close(by_id(*served("grouped_topk", route)), by_id(*route()))


@pytest.mark.parametrize("biased", [False, True])
def test_sigmoid_routing(biased):
    inputs = Inputs(torch.float32)
    logits, bias = inputs.normal(33, 160), inputs.normal(160, std=0.1) if biased else None
    weights, (ids, sources) = torch.empty(33, 6), torch.empty(2, 33, 6, dtype=torch.int32)
    arguments = weights, ids, sources, logits, biased, bias, 2.5
    served("topk_sigmoid", _custom_ops.topk_sigmoid, *arguments)
    wanted = cpu_router._grouped_topk(logits, 6, biased, 1, 1, "sigmoid", 2.5, bias)
    torch.testing.assert_close(by_id(weights, ids), by_id(*wanted))


def baseline(name):
    """What vLLM checks its Helion kernel against. Importing that module would need Helion."""
    folder = Path(vllm.__file__).parent / "kernels/helion"
    scope = {"torch": torch, "SiluAndMul": SiluAndMul, "get_fp8_min_max": get_fp8_min_max}
    for path in (folder / "utils.py", folder / f"ops/{name}.py"):
        for node in ast.parse(path.read_text()).body:
            if getattr(node, "name", "").startswith(("baseline", "get_int8_")):
                exec(ast.unparse(node), scope)
    return scope["baseline"]


@pytest.mark.parametrize("name", FUSED)
def test_fused_quantisation(name):
    op, theirs = OPS[name], baseline(name)
    for dtype, shape in itertools.product((torch.float32, torch.bfloat16), op.cases.accuracy):
        arguments = op.cases.make(Inputs(dtype), **shape)
        arguments[1][0] = 0  # this row gets the least scale, unless it has a residual
        expectation = Expectation(op, arguments)
        assert expectation.compare(getattr(ops, name)).passed
        # In float32 vLLM rounds no more than we do, so our own bounds hold.
        miss = expectation.compare(theirs, foreign=dtype != torch.float32)
        assert miss.passed, miss


def test_vllms_wrappers_reach_the_fused_ops():
    inputs = Inputs(torch.bfloat16)
    x, weight, fp8 = inputs.normal(3, 1152), inputs.normal(1152), torch.float8_e4m3fn
    for name, arguments, direct in (
        (FUSED[0], (x, weight, 1e-5, fp8), lambda out, scales: (out, x, weight, scales, 1e-5)),
        (FUSED[2], (x, 64, fp8, None, True), lambda out, scales: (out, x, scales, 64)),
    ):
        got = served(name, getattr(_custom_ops, name), *arguments)
        wanted = [torch.zeros_like(tensor) for tensor in got]
        baseline(name)(*direct(*wanted))
        torch.testing.assert_close(got[1], wanted[1], rtol=2**-6, atol=0)
        torch.testing.assert_close(got[0].float(), wanted[0].float(), rtol=2**-3, atol=2**-9)


@pytest.mark.parametrize(
    ("rotary_dim", "sections", "interleaved", "neox"),
    [
        (128, [16, 24, 24], False, True),
        (128, [24, 20, 20], True, True),
        (64, [11, 11, 10], True, True),
        (64, [8, 12, 12], False, False),
    ],
    ids=["Qwen2-VL", "Qwen3-VL", "partial and interleaved", "partial, with neighbours paired"],
)
def test_mrope(rotary_dim, sections, interleaved, neox):
    with set_current_vllm_config(VllmConfig()):
        sizes = 128, rotary_dim, 64, 1e4
        layer = MRotaryEmbedding(*sizes, neox, torch.float32, sections, interleaved)
    inputs = Inputs(torch.float32)
    spatial, qkv = inputs.integers(0, 256, 3, 9)[:, :7], inputs.normal(7, 8 * 128)
    for positions in (spatial, spatial[0]):
        arguments = positions, qkv[:, :512], qkv[:, 512:768]
        got = served("mrope", layer, *duplicate(arguments))
        torch.testing.assert_close(got, layer.forward_native(*arguments))
