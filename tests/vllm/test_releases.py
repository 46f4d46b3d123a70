"""Patching and undoing, against mocks of two vLLM releases."""

import importlib
import os
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from calling import TOP_TWO, arguments_of, is_served, patched, resolve, top_two
from mock_vllm import SCHEMAS

import flagops
from flagops import patch, registry
from flagops.patch import functions
from flagops.registry.load import load
from flagops.vllm import plugin

pytestmark = pytest.mark.usefixtures("pristine")

each_release = pytest.mark.parametrize("release", SCHEMAS)
ROTARY = "_C::rotary_embedding"


def samplers():
    return importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler")


def rotate(*extras):
    torch.ops._C.rotary_embedding(*arguments_of("rotary_embedding"), *extras)


@each_release
@pytest.mark.parametrize("imported_first", [False, True])
def test_every_target_of_a_release_runs_our_kernel(install, release, imported_first):
    vllm = install(release)
    if imported_first:
        importlib.import_module("vllm._custom_ops")
    flagops.enable()
    from vllm import _custom_ops
    from vllm.model_executor.layers.utils import apply_penalties

    cache_ops = torch.ops._C_cache_ops
    callers = [
        ("apply_repetition_penalties", _custom_ops.apply_repetition_penalties),
        ("apply_repetition_penalties", torch.ops._C.apply_repetition_penalties_),
        ("apply_penalties", apply_penalties),
        ("apply_top_k_top_p", samplers().apply_top_k_top_p),
        ("rotary_embedding", torch.ops._C.rotary_embedding),
        ("reshape_and_cache", cache_ops.reshape_and_cache),
        ("reshape_and_cache_flash", cache_ops.reshape_and_cache_flash),
        ("copy_blocks", cache_ops.copy_blocks),
        ("swap_blocks", lambda a, b, pairs: cache_ops.swap_blocks(a, b, a[0].nbytes, pairs)),
    ]
    assert [name for name, function in callers if not is_served(name, function)] == []
    assert not vllm.ran


def test_the_sampler_of_0_36(install):
    install("0.36")
    flagops.enable("sampling")
    from vllm.v1.worker.gpu.sample.min_p import apply_min_p
    from vllm.v1.worker.gpu.sample.penalties import apply_penalties

    assert is_served("apply_packed_penalties", apply_penalties)
    assert is_served(
        "apply_min_p", lambda x, p, _: apply_min_p(x, torch.arange(len(x)).flip(0), p.flip(0))
    )


@pytest.mark.parametrize("verify", [False, True])
def test_ops_that_share_a_function_pass_on_each_others_calls(install, caplog, verify):
    vllm = install()
    flagops.enable("quantisation", "dynamic_scaled_fp8_quant", verify=verify)
    from vllm._custom_ops import scaled_fp8_quant

    x = torch.tensor([[1.0, -2.0, 3.0, 4.0]])
    result, _ = scaled_fp8_quant(x, torch.tensor([0.5]), num_token_padding=3)
    assert result.shape == (3, 4) and result[0].tolist() == [2, -4, 6, 8]
    scaled_fp8_quant(x)
    assert vllm.ran["scaled_fp8_quant"] == 1 + verify
    used = {name: (op.calls, op.fallbacks) for name, op in flagops.status().items()}
    assert {name: n for name, n in used.items() if any(n)} == {"static_scaled_fp8_quant": (1, 0)}
    assert "static_scaled_fp8_quant" in patched() and not caplog.messages


def test_keywords_and_the_extra_argument_of_0_36(install):
    install("0.36")
    flagops.enable()
    mask = samplers().apply_top_k_top_p
    assert top_two(lambda x, k: mask(logits=x, p=None, k=k, has_topp_only_rows=False)) == TOP_TWO
    assert flagops.status()["apply_top_k_top_p"].calls == 1


@each_release
def test_a_sampler_built_earlier_is_reached(install, release):
    vllm = install(release)
    sampler = samplers().Sampler()
    with flagops.enabled():
        assert top_two(sampler) == TOP_TWO and not vllm.ran
    assert top_two(sampler) == TOP_TWO and vllm.ran["apply_top_k_top_p"] == 1


@each_release
def test_undo_after_enabling_twice_and_building_a_layer(install, release):
    vllm = install(release)
    original, environment = samplers().apply_top_k_top_p, dict(os.environ)
    flagops.enable()
    flagops.enable()
    flagops.enable(exclude="copy_blocks")
    from vllm.v1.sample import rejection_sampler

    sampler, kept = samplers().Sampler(), rejection_sampler.apply_top_k_top_p
    top_two(sampler)
    flagops.disable()
    flagops.disable()

    assert not patched() and dict(os.environ) == environment
    for holder in (samplers(), rejection_sampler, sampler):
        assert holder.apply_top_k_top_p is original
    assert top_two(lambda logits, k: kept(logits, k, None)) == TOP_TWO
    rotate()
    assert vllm.ran == {"apply_top_k_top_p": 1, ROTARY: 1}
    assert flagops.status()["apply_top_k_top_p"].calls == 1
    assert hasattr(torch.ops._C_cache_ops, "swap_blocks") == (release != "0.32")


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_failure_midway_leaves_nothing_patched(install, monkeypatch, failure):
    vllm = install("0.32")
    original, real = samplers().apply_top_k_top_p, patch._PATCHERS["dispatcher"]

    def fail_after_rotary(request, undo):
        real(request, undo)
        if request.op.name == "rotary_embedding":
            raise failure

    monkeypatch.setitem(patch._PATCHERS, "dispatcher", fail_after_rotary)
    with pytest.raises(failure):
        flagops.enable()
    rotate()
    assert vllm.ran[ROTARY] == 1 and samplers().apply_top_k_top_p is original
    assert not patched() and patch.INHERITED not in os.environ
    assert not hasattr(torch.ops._C, "apply_repetition_penalties_")


def test_enabled_restores_what_was_patched_before(install):
    install()
    flagops.enable("apply_penalties")
    with pytest.raises(ZeroDivisionError), flagops.enabled("rotary_embedding"):
        assert patched() == {"rotary_embedding"}
        raise ZeroDivisionError
    assert patched() == {"apply_penalties"}


def test_unsupported_input_goes_to_the_original_counted_and_logged_once(install, caplog):
    vllm = install()
    vllm.kernels[ROTARY] = lambda *arguments: received.append(arguments[6:])
    received = []
    flagops.enable()
    rotate(0, False)
    rotate(8)
    rotate(0, True)
    status = flagops.status()["rotary_embedding"]
    assert (status.calls, status.fallbacks, received) == (1, 2, [(8,), (0, True)])
    (message,) = [text for text in caplog.messages if "went to the original" in text]
    assert "rope_dim_offset: expected 0, got 8" in message


def test_a_python_target_falls_back_too(install):
    vllm = install()
    flagops.enable()
    assert top_two(lambda logits, k: samplers().Sampler()(logits.double(), k)) == TOP_TWO
    assert vllm.ran["apply_top_k_top_p"] == flagops.status()["apply_top_k_top_p"].fallbacks == 1


def test_version_drift_skips_only_what_has_drifted(install, tmp_path):
    extra = SCHEMAS["0.36"][ROTARY].replace(") ->", ", float gain=1.) ->")
    stub = {"_C_cache_ops::reshape_and_cache": "() -> ()"}
    vllm = install(
        schemas=SCHEMAS["0.36"] | {ROTARY: extra} | stub, top_k_parameters="logits, k, p, min_p"
    )
    (tmp_path / "vllm/model_executor/layers/utils.py").unlink()
    flagops.enable()
    reasons = {name: " ".join(op.skipped.values()) for name, op in flagops.status().items()}
    assert (
        "unknown signature" in reasons["rotary_embedding"] and "gain" in reasons["rotary_embedding"]
    )
    assert "a stub" in reasons["reshape_and_cache"]
    assert "unknown signature (logits, k, p, min_p)" in reasons["apply_top_k_top_p"]
    assert "not in this release" in reasons["apply_penalties"]
    assert "build lacks this op" in reasons["fused_qk_norm_rope"]
    rotate()
    assert vllm.ran[ROTARY] == 1
    assert is_served("reshape_and_cache_flash", resolve("_C_cache_ops::reshape_and_cache_flash"))


@each_release
def test_a_moved_target_is_named_once_unless_the_release_never_had_it(install, caplog, release):
    install(release)
    for _ in range(2):
        flagops.enable("apply_min_p")
        flagops.disable()
    assert caplog.text.count("apply_min_p at vllm.v1.sample.logits_") == (release == "0.32")
    assert len(caplog.messages) == (release == "0.32")


@pytest.mark.parametrize("failure", [AttributeError, ImportError])
def test_a_hook_that_breaks_midway_is_undone_and_takes_no_other(install, caplog, failure):
    install()
    from vllm.config import VllmConfig

    def break_midway(request, undo):
        functions.replace(VllmConfig, "half", print, undo)
        raise failure("no LinearKernel")

    with mock.patch.dict(patch._PATCHERS, hook=break_midway):
        flagops.enable(["scaled_mm", "rotary_embedding", "apply_min_p"])
    assert patched() == {"rotary_embedding", "apply_min_p"} and not hasattr(VllmConfig, "half")
    assert re.search("scaled_mm at vllm.* is off: .*no LinearKernel", caplog.text)


def test_a_moved_method_of_the_workers_takes_no_other_hook(install, caplog):
    install()
    from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase

    del WorkerBase.compile_or_warm_up_model
    flagops.enable("apply_penalties")
    (message,) = caplog.messages
    assert "WorkerBase.compile_or_warm_up_model" in message
    assert {"shutdown", "flagops_counts"} <= vars(WorkerWrapperBase).keys()


def test_an_engine_that_does_not_evict_refuses_a_request_to(install):
    install()
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.engine.input_processor import InputProcessor

    def ask(**keys):
        request = SimpleNamespace(sampling_params=SimpleNamespace(extra_args=keys or None))
        assert InputProcessor().process_inputs(request) is request

    with flagops.enabled([]):
        ask()
        ask(other=1, flagops_policy=" None", flagops_budget=64)
        for key in ("flagops_budget", "FLAGOPS_Policy", "flagops_bugdet"):
            with pytest.raises(VLLMValidationError, match=f"^{key.lower()}: expected an engine"):
                ask(**{key: "shift"})
    ask(flagops_budget=64)


def test_nothing_is_defined_while_the_extension_may_yet_load(install, caplog):
    vllm = install()

    def renamed():
        raise ImportError("No module named 'vllm._C'")

    load, vllm.load_extension = vllm.load_extension, renamed
    flagops.enable()
    assert "extension did not load" in caplog.text
    assert "may yet define" in flagops.status()["rotary_embedding"].skipped[ROTARY]
    assert top_two(samplers().Sampler()) == TOP_TWO and not vllm.ran
    load()  # a real extension would abort the process here if a name were taken
    rotate()
    assert vllm.ran[ROTARY] == 1


def test_a_vllm_without_a_device_is_told_of_the_cpu(install, caplog):
    install()
    importlib.import_module("vllm.platforms").current_platform.device_type = ""
    flagops.enable([])
    assert "start with FLAGOPS_TRITON=1" in caplog.text


def test_status_covers_the_registry():
    assert list(flagops.status()) == list(registry.OPS)


def test_batch_invariance_leaves_the_other_ops_to_vllm(install, monkeypatch):
    install()
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "0")
    flagops.enable()
    usual = patched()
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    plugin.load()  # as in a forked worker, which has its parent's patches
    left = {"dynamic_scaled_fp8_quant", "topk_softmax", "topk_sigmoid", "moe_align_block_size"}
    assert usual - patched() == left | {"gather_and_maybe_dequant_cache"}
    flagops.enable(left)
    assert not patched()
    assert (
        "VLLM_BATCH_INVARIANT" in flagops.status()["topk_softmax"].skipped["_moe_C::topk_softmax"]
    )


def test_another_implementation_does_not_inherit_batch_invariance(tmp_path):
    entry = "{extends: rms_norm, implementation: 'mine:norm'}"
    (tmp_path / "ops.yaml").write_text(f"version: 1\nops:\n  mine: {entry}\n")
    (mine,) = load(tmp_path / "ops.yaml", registry.OPS).values()
    assert registry.OPS["rms_norm"].batch_invariant and not mine.batch_invariant


def test_a_cap_on_the_fused_activation_is_left_to_vllm(install):
    name = "silu_and_mul_per_block_quant"
    vllm = install("0.36", schemas={f"_C::{name}": registry.OPS[name].schema.text})
    flagops.enable(name)
    for cap, originals in ((None, 0), (torch.ones(()), 1)):
        torch.ops._C.silu_and_mul_per_block_quant(*arguments_of(name)[:4], cap)
        assert vllm.ran[f"_C::{name}"] == originals
