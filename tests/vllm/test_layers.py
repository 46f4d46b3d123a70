"""Layer targets, patches under torch.compile, and the defaults of single targets."""

import importlib
import os
from dataclasses import replace

import pytest
import torch
from calling import patched

import flagops
from flagops import patch, registry
from flagops.registry.load import load
from flagops.vllm import plugin

pytestmark = pytest.mark.usefixtures("pristine")

SILU = "vllm.model_executor.layers.activation:SiluAndMul"
X = torch.linspace(-3, 3, 3 * 128).view(3, 128)


@pytest.fixture(autouse=True)
def vllm(install):
    torch.compiler.reset()
    return install()


@pytest.fixture
def layers():
    return importlib.import_module(SILU.partition(":")[0])


def counts(name="silu_and_mul"):
    return flagops.status()[name].calls, flagops.status()[name].fallbacks


def check(layer, x=X):
    gate, up = x.chunk(2, -1)
    torch.testing.assert_close(layer(x), gate * gate.sigmoid() * up, rtol=1e-5, atol=1e-5)


def traced(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def change(monkeypatch, kind, **changes):
    op = registry.OPS["silu_and_mul"]
    targets = tuple(replace(t, **changes) if t.kind == kind else t for t in op.targets)
    monkeypatch.setattr(op, "targets", targets)


def test_layers_built_before_and_during_are_reached_and_given_back(vllm, layers):
    stock, built = dict(vars(layers.SiluAndMul)), [layers.SiluAndMul()]
    with flagops.enabled():
        built.append(layers.SiluAndMul())
        kept = built[0].forward
        check(built[0])
        check(lambda x: built[1](x=x))
    assert counts() == (2, 0) and not vllm.ran
    for layer in (*built, kept):
        check(layer)
    assert counts() == (2, 0) and dict(vars(layers.SiluAndMul)) == stock


@pytest.mark.parametrize("run", [lambda layer: layer, traced], ids=["eager", "traced"])
def test_only_subclasses_that_compute_the_same_are_served(layers, run):
    class Same(layers.SiluAndMul):
        pass

    class Other(layers.SiluAndMul):
        def forward_native(self, x):
            return -x

    flagops.enable("silu_and_mul")
    check(run(Same()))
    assert torch.equal(run(Other())(X), -X) and counts() == (1, 0)


@pytest.mark.parametrize("run", [lambda layer: layer, traced], ids=["eager", "traced"])
def test_unsupported_input_falls_back(layers, run):
    flagops.enable("silu_and_mul")
    check(run(layers.SiluAndMul()), X.double())
    assert counts() == (0, 1)


@pytest.mark.parametrize("run", [lambda layer: layer, traced], ids=["eager", "traced"])
def test_verify_retires_a_wrong_kernel(layers, monkeypatch, run):
    monkeypatch.setattr(registry.OPS["silu_and_mul"].runner, "call", lambda out, _: out.zero_())
    flagops.enable("silu_and_mul", verify=True)
    check(run(layers.SiluAndMul()))
    assert "retired by verify" in flagops.status()["silu_and_mul"].skipped[SILU]


def test_a_layer_of_two_ops_picks_one(layers):
    flagops.enable()
    layer = layers.GeluAndMul()
    torch.testing.assert_close(layer(X), layer.forward_native(X))
    assert (counts("gelu_tanh_and_mul"), counts("gelu_and_mul")) == ((1, 0), (0, 0))


def test_a_layer_with_another_signature_is_skipped():
    flagops.enable()
    assert "unknown signature (self, x, bias)" in flagops.status()["mul_and_silu"].skipped.values()


@pytest.mark.parametrize(
    ("how", "enters"),
    [("default", False), ("measured", True), ("named", True), ("listed", True), ("tuned", False)],
)
def test_when_a_layer_enters_graphs(layers, monkeypatch, tmp_path, how, enters):
    from vllm.config import VllmConfig

    stock, path = VllmConfig().compile_factors(), tmp_path / "flagops.yaml"
    path.write_text("Include: silu_and_mul\n" + "device: Abacus" * (how == "tuned"))
    if how == "measured":
        change(monkeypatch, "layer", compiled=frozenset({"cpu"}))
    config = path if how in ("listed", "tuned") else None
    flagops.enable("silu_and_mul" if how == "named" else None, config=config)
    inherited = os.environ[patch.INHERITED]
    flagops.disable()
    os.environ[patch.INHERITED] = inherited
    plugin.load()  # as a worker would
    check(traced(layers.SiluAndMul()))
    assert counts() == (enters, 0) and (VllmConfig().compile_factors() != stock) == enters
    flagops.disable()
    assert VllmConfig().compile_factors() == stock


def test_a_graph_outlives_disable_without_our_kernel(layers):
    with flagops.enabled("silu_and_mul"):
        graph = torch.export.export(layers.SiluAndMul(), (X,), strict=True).module()
        check(graph)
    check(graph)
    assert counts() == (1, 0)


@pytest.mark.parametrize("verify", [False, True])
def test_a_trace_gets_a_functions_original(verify):
    flagops.enable("apply_top_k_top_p", verify=verify)
    from vllm.v1.sample.ops.topk_topp_sampler import Sampler

    assert traced(Sampler())(X, torch.tensor([1, 2, 3])).isfinite().sum() == 6
    assert counts("apply_top_k_top_p") == (0, 0)


@pytest.mark.parametrize("target_is_on", [False, True])
def test_a_targets_default_overrides_the_ops(monkeypatch, target_is_on):
    change(monkeypatch, "layer", default={"cpu": target_is_on})
    if target_is_on:
        monkeypatch.setattr(registry.OPS["silu_and_mul"], "default", frozenset())
    flagops.enable()
    assert (SILU in flagops.status()["silu_and_mul"].patched) == target_is_on
    flagops.enable("silu_and_mul")
    assert SILU in flagops.status()["silu_and_mul"].patched and patched() == {"silu_and_mul"}


def test_the_keys_of_a_layer_target(tmp_path):
    path = tmp_path / "ops.yaml"
    entry = (
        "version: 1\nops:\n  mine: {family: f, schema: (Tensor(a!) x) -> (), implementation: a:b, "
        "reference: a:b, cases: a:b, targets: [{layer: a:B, adapter: a:b, %s}]}"
    )
    path.write_text(entry % "Default: {GPU: false}, compiled: {cpu: true, gpu: false}")
    (target,) = load(path)["mine"].targets
    assert (target.default, target.compiled) == ({"cuda": False}, {"cpu"})
    path.write_text(entry % "compiled: {tpu: true}")
    with pytest.raises(ValueError, match=r"mine: targets\[0\]: compiled: unknown key 'tpu'"):
        load(path)
