"""Linear layers outside an engine: who gets a weight, and what becomes of it."""

import gc
import logging
import time
import weakref
from types import SimpleNamespace

import pytest
import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

import flagops
from flagops import registry
from flagops.lowering import build
from flagops.patch import verification
from flagops.vllm import linear, linear_choice

OUTPUTS, INPUTS = 70, 48
WEIGHT, BIAS = torch.randn(OUTPUTS, INPUTS), torch.randn(OUTPUTS)
X = torch.randn(2, 3, INPUTS)


@pytest.fixture(autouse=True)
def eagerly(monkeypatch):
    monkeypatch.setattr(linear, "_is_eager", lambda config: True)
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
        monkeypatch.setattr(linear_choice, "original_is_faster", lambda *_, to=verdict: to)
        gc.collect()
        flagops.enable()
        keys.add(config.compute_hash())
        layer = load()
        assert counts(layer) == (int(not verdict), 0)
        keys.add(config.compute_hash())
        flagops.disable()
    assert len(keys) == 3 and config.compute_hash() not in keys


def test_ranks_agree_on_a_replicated_layer(monkeypatch):
    config = SimpleNamespace(parallel_config=SimpleNamespace(tensor_parallel_size=2))
    monkeypatch.setattr(linear, "_config", lambda: config)
    monkeypatch.setattr(linear_choice, "original_is_faster", lambda *_: True)
    flagops.enable()
    assert counts(load(output_size=OUTPUTS, input_size=INPUTS)) == (1, 0)
    assert counts(load(output_size=2 * OUTPUTS, input_size=INPUTS)) == (0, 0)


def test_a_shape_that_cannot_be_timed_stays_with_the_original(monkeypatch, caplog):
    monkeypatch.setattr(linear_choice, "original_is_faster", lambda *_: 1 / 0)
    monkeypatch.setattr(linear, "logger", logging.getLogger(__name__))
    flagops.enable()
    assert counts(load()) == (0, 0) and "70 x 48 float32" in caplog.text


def test_a_verdict_is_timed_once_and_a_bad_file_is_harmless(monkeypatch, tmp_path):
    def ask(multiply):
        def original(layer, remove_weight):
            layer.cpu_linear = multiply

        op = registry.OPS["linear"]
        return linear_choice.original_is_faster(op, original, WEIGHT, True, True)

    def instant(*_):
        pass

    def slow(*_):
        time.sleep(0.002)

    with flagops.enabled("linear"):
        counts(load())  # so that the kernel is built in the usual folder
    calls = flagops.status()["linear"].calls
    folder = SimpleNamespace(cache_directory=lambda: tmp_path)
    folder.toolchain_digest = build.toolchain_digest
    monkeypatch.setattr(linear_choice, "build", folder)
    assert ask(instant) and ask(slow)
    (file,) = tmp_path.iterdir()
    file.write_bytes(b"orig\xff")
    assert not ask(slow) and not ask(instant)
    file.unlink()
    file.mkdir()
    assert ask(instant) and not ask(slow)
    assert flagops.status()["linear"].calls == calls
