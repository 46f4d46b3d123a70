"""Linear layers outside an engine: who gets a weight, and what becomes of it."""

import gc
import weakref

import pytest
import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

import flagops
from flagops import registry
from flagops.patch import verification
from flagops.vllm.linear import plain

OUTPUTS, INPUTS = 70, 48
WEIGHT, BIAS = torch.randn(OUTPUTS, INPUTS), torch.randn(OUTPUTS)
X = torch.randn(2, 3, INPUTS)


@pytest.fixture(autouse=True)
def eagerly(monkeypatch):
    monkeypatch.setattr(plain.installed, "is_eager", lambda config: True)
    with torch.no_grad():
        yield
    flagops.disable()


def load(layer=None, weight=WEIGHT, **attributes):
    layer = layer or torch.nn.Module()
    vars(layer).update(attributes)
    layer.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
    UnquantizedLinearMethod().process_weights_after_loading(layer)
    return layer


def counts(layer, weight=WEIGHT, run=None):
    """Our calls and fallbacks in one product, which must be right."""
    before = flagops.status()["linear"]
    result = (run or UnquantizedLinearMethod().apply)(layer, X, BIAS)
    torch.testing.assert_close(result, (X.double() @ weight.double().T + BIAS).float())
    after = flagops.status()["linear"]
    return after.calls - before.calls, after.fallbacks - before.fallbacks


def test_a_weight_is_held_once():
    flagops.enable("linear")
    layer = torch.nn.Module()
    layer.weight = torch.nn.Parameter(WEIGHT.clone(), requires_grad=False)
    plain = weakref.ref(layer.weight.untyped_storage())
    utils.dispatch_cpu_unquantized_gemm(layer, remove_weight=True)
    assert plain() is None and counts(layer) == (1, 0)


def test_a_head_keeps_its_table():
    flagops.enable("linear")
    layer = torch.nn.Module()
    table = layer.weight = torch.nn.Parameter(WEIGHT.clone(), requires_grad=False)
    utils.dispatch_cpu_unquantized_gemm(layer, remove_weight=False)
    assert counts(layer) == (1, 0)
    table.neg_()
    assert counts(layer, -WEIGHT) == (1, 0)
    table.data.neg_()  # as a reload writes
    utils.dispatch_cpu_unquantized_gemm(layer, remove_weight=False)
    assert counts(layer) == (1, 0)
    flagops.disable()
    assert counts(layer) == (0, 0)
    assert layer.weight is table and torch.equal(table, WEIGHT)


def test_the_original_keeps_what_it_must():
    flagops.enable("linear")
    assert counts(load(_cpu_skip_gemm_dispatch=True)) == (0, 0)
    assert load(weight=WEIGHT.to("meta")).cpu_linear is torch.nn.functional.linear
    assert torch.equal(load(weight=WEIGHT[None]).weight, WEIGHT[None])


def test_a_layer_outlives_another_enable_and_goes_back_after_disable():
    flagops.enable("linear")
    layer = load()
    flagops.enable("linear", verify=True)
    assert counts(layer) == (1, 0) and verification.checked and not verification.retired
    flagops.disable()
    assert counts(layer) == counts(layer) == (0, 0)
    assert layer.weight.shape == load().weight.shape


def test_a_reload_keeps_each_layer_where_it_is():
    """vLLM copies the newly processed weight into the old one."""
    theirs = load()
    flagops.enable("linear")
    ours = load()
    shapes = ours.weight.shape, theirs.weight.shape
    UnquantizedLinearMethod().process_weights_after_loading(ours)
    assert counts(ours) == (1, 0)
    assert counts(load(ours, -WEIGHT), -WEIGHT) == (1, 0)
    assert counts(load(theirs, -WEIGHT), -WEIGHT) == (0, 0)
    flagops.disable()
    assert (load(ours).weight.shape, theirs.weight.shape) == shapes
    assert counts(ours) == (0, 0)


def test_a_declined_call_is_counted(monkeypatch):
    def decline(*_):
        raise flagops.errors.UnsupportedError("no")

    flagops.enable("linear")
    monkeypatch.setattr(registry.OPS["linear"].runner, "call", decline)
    assert counts(load()) == (0, 1)


def test_the_cache_key_follows_the_choices(monkeypatch):
    config, keys = VllmConfig(), set()
    for verdict in (True, False):
        monkeypatch.setattr(plain, "original_is_faster", lambda *_, to=verdict: to)
        gc.collect()
        flagops.enable()
        keys.add(config.compute_hash())
        layer = load()
        assert counts(layer) == (int(not verdict), 0)
        keys.add(config.compute_hash())
        flagops.disable()
    assert len(keys) == 3 and config.compute_hash() not in keys


@pytest.mark.parametrize(
    ("features", "layers", "heads"),
    [
        ({}, "", "float32"),
        ({"avx512_bf16": True}, "", "float32 bfloat16"),
        ({"amx_bf16": True}, "bfloat16", "float32 bfloat16"),
        ({"amx_bf16": True, "amx_fp16": True}, "bfloat16 float16", "float32 bfloat16 float16"),
        ({"architecture": "arm64"}, "float32 bfloat16 float16", "float32 bfloat16 float16"),
    ],
)
def test_the_cpus_features_choose_what_stays_with_the_original(
    monkeypatch, features, layers, heads
):
    def left(**attributes):
        dtypes, found = ("float32", "bfloat16", "float16"), []
        for name in dtypes:
            layer = load(weight=WEIGHT.to(getattr(torch, name)), **attributes)
            before = flagops.status()["linear"].calls
            UnquantizedLinearMethod().apply(layer, X.to(getattr(torch, name)))
            found += [name] * (flagops.status()["linear"].calls == before)
        return " ".join(found)

    flagops.enable()
    monkeypatch.setattr(
        torch.cpu, "get_capabilities", lambda: {"architecture": "x86_64"} | features
    )
    assert left() == left(embedding_dim=INPUTS) == layers
    monkeypatch.setattr(plain.installed, "is_eager", lambda config: False)
    assert (left(), left(embedding_dim=INPUTS)) == (layers, heads)
    flagops.enable("linear")
    assert left() == left(embedding_dim=INPUTS) == ""


def test_a_head_that_is_left_to_the_original_keeps_its_weight(monkeypatch):
    """A float32 head reads it. A checkpoint that ignores its head gives it a linear method."""
    monkeypatch.setattr(plain, "original_is_faster", lambda _: True)
    flagops.enable()
    head = load(embedding_dim=INPUTS)
    assert counts(head) == (0, 0) and head.weight.equal(WEIGHT)
