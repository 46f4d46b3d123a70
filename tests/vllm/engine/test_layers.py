"""vLLM's own layers and functions, outside an engine."""

import pkgutil
from types import SimpleNamespace

import pytest
import torch
from vllm import _custom_ops
from vllm.config import VllmConfig, set_current_vllm_config

import flagops
from flagops import registry
from flagops.patch import verification

WIDTH = 576
NORM = {"hidden_size": WIDTH}
ROTARY = {"head_size": 64, "rotary_dim": 64, "max_position_embeddings": 32, "base": 1e4}
ROTARY |= {"is_neox_style": True, "dtype": torch.float32}
LAYERS = {
    op.name: target.name
    for op in registry.OPS.values()
    for target in op.targets
    if target.kind == "layer"
}
SETTINGS = {
    **dict.fromkeys(("rms_norm", "fused_add_rms_norm", "gemma_rms_norm"), NORM),
    "rms_norm_gated": NORM | {"group_size": 64},
    "gelu_tanh_and_mul": {"approximate": "tanh"},
    "fatrelu_and_mul": {"threshold": 0.3},
    "swigluoai_and_mul": {"alpha": 1.5, "limit": 1.0},
    "silu_and_mul_with_clamp": {"swiglu_limit": 1.0, "alpha": 1.5, "beta": 0.25},
    "rotary_embedding": ROTARY,
    "mrope": ROTARY | {"mrope_section": [8, 12, 12]},
}


@pytest.fixture(scope="module")
def config():
    config = VllmConfig()
    config.compilation_config.custom_ops = ["all"]
    return config


@pytest.fixture(autouse=True)
def as_in_an_engine(config):
    with set_current_vllm_config(config), torch.no_grad():
        yield
    flagops.disable()


def build(name, **settings):
    layer = pkgutil.resolve_name(LAYERS[name])(**SETTINGS.get(name, {}), **settings)
    for weight in layer.parameters():
        weight.normal_()
    return layer


def inputs(name):
    x, other = torch.randn(2, 5, WIDTH, generator=torch.Generator().manual_seed(0))
    if name == "rotary_embedding":
        return torch.tensor([3, 0, 31, 7, 7]), x[:, :384], x[:, 384:]
    if name == "mrope":
        return torch.arange(15).view(3, 5), x[:, :384], x[:, 384:]
    takes_two = name in ("fused_add_rms_norm", "gemma_rms_norm", "rms_norm_gated")
    return (x, other) if takes_two else (x,)


def counted(function, *arguments, **keywords):
    """The result, and the calls that our kernels served for it. None may fall back."""
    before = flagops.status()
    result = function(*arguments, **keywords)
    after = flagops.status()
    assert all(after[name].fallbacks == op.fallbacks for name, op in before.items())
    calls = {name: after[name].calls - op.calls for name, op in before.items()}
    return result, {name: count for name, count in calls.items() if count}


@pytest.mark.parametrize("mode", ["eager", "verified", "traced"])
@pytest.mark.parametrize("name", LAYERS)
def test_an_existing_layer_runs_our_kernel(name, mode):
    layer = build(name)
    wanted = layer.forward_native(*inputs(name))
    torch.compiler.reset()
    with flagops.enabled(LAYERS, verify=mode == "verified"):
        run = (
            torch.compile(layer, fullgraph=True, backend="aot_eager") if mode == "traced" else layer
        )
        result, calls = counted(run, *inputs(name))
        assert not verification.retired
    # To verify the rotation, vLLM's layer runs, and its dispatcher op is ours too.
    assert calls == {name: 2 if (name, mode) == ("rotary_embedding", "verified") else 1}
    torch.testing.assert_close(result, wanted)
    result, calls = counted(run, *inputs(name))
    torch.testing.assert_close(result, wanted)
    assert not calls


def test_gemmas_norm_changes_no_input():
    flagops.enable("gemma_rms_norm")
    arguments = inputs("gemma_rms_norm")
    build("gemma_rms_norm")(*arguments)
    assert all(map(torch.equal, arguments, inputs("gemma_rms_norm")))


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [({"has_weight": False}, {"rms_norm": 1}), ({"var_hidden_size": 64}, {})],
)
def test_other_forms_of_the_norm(settings, wanted):
    layer, (x,) = build("rms_norm", **settings), inputs("rms_norm")
    flagops.enable("norm")
    result, calls = counted(layer, x=x)
    torch.testing.assert_close(result, layer.forward_native(x))
    assert calls == wanted


def test_the_cache_key_follows_what_enters_graphs(config):
    stock, keys = config.compute_hash(), []
    for names in ("rms_norm", "silu_and_mul", "sampling"):
        with flagops.enabled(names):
            keys.append(config.compute_hash())
    assert len(set(keys)) == 3 and keys[-1] == stock == config.compute_hash()


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("padding", [None, 17])
@pytest.mark.parametrize("mode", ["static", "dynamic", "dynamic_per_token"])
def test_scaled_fp8_quant_works_in_spite_of_the_stubs(mode, padding, verify):
    (x,) = inputs("rms_norm")
    given = torch.tensor([0.02]) if mode == "static" else None
    per_token = mode == "dynamic_per_token"
    largest = x.abs().amax(1, keepdim=True) if per_token else x.abs().max().view(1)
    flagops.enable("quantisation", verify=verify)
    (result, scale), calls = counted(
        _custom_ops.scaled_fp8_quant, x, given, padding, use_per_token_if_dynamic=per_token
    )
    assert list(calls) == [f"{mode}_scaled_fp8_quant"]
    assert result.shape == (padding or len(x), WIDTH) and result.dtype == torch.float8_e4m3fn
    torch.testing.assert_close(scale[:5], largest / 448 if given is None else given)
    torch.testing.assert_close(result[:5].float() * scale[:5], x, rtol=2**-4, atol=1e-4)


@pytest.mark.parametrize(
    "caches_in",
    [
        lambda memory: [memory, memory],
        lambda memory: list(memory.unbind(1)),
        lambda memory: list(memory.view(2, 6, 2, 64)),
        lambda memory: list(memory.view(2, 12, 64)),
    ],
    ids=["repeated", "layers within blocks", "blocks within layers", "split blocks"],
)
def test_block_copies_equal_vllms(caches_in):
    from vllm.v1.worker import utils

    theirs = torch.randn(6, 2, 128)
    ours, copies = theirs.clone(), [(0, 4), (2, 1)]
    utils.copy_kv_cache_blocks_inplace(caches_in(theirs), 6, copies)
    flagops.enable("copy_blocks")
    _, calls = counted(utils.copy_kv_cache_blocks_inplace, caches_in(ours), 6, copies)
    assert calls == {"copy_blocks": 1} and torch.equal(ours, theirs)


@pytest.mark.parametrize("count", [0, 2])
def test_min_p_equals_vllms(count):
    from vllm.v1.sample.logits_processor.builtin import MinPLogitsProcessor

    state = SimpleNamespace(min_p_count=count, min_p=torch.tensor([[0.1], [0], [0.5], [0], [0]]))
    wanted = MinPLogitsProcessor.apply(state, *inputs("rms_norm"))
    flagops.enable("apply_min_p")
    result, calls = counted(MinPLogitsProcessor.apply, state, *inputs("rms_norm"))
    assert torch.equal(result, wanted) and bool(calls) == bool(count)
