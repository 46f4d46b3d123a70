"""What a worker does at its start and exit."""

import importlib
import logging
import os
import threading
from threading import get_ident
from types import SimpleNamespace

import pytest
import torch
from calling import arguments_of, binary_key
from local_vllm import wait_for

import flagops
from flagops import registry
from flagops.patch import verification
from flagops.runtime.cpu import program
from flagops.runtime.plan import Target
from flagops.runtime.runner import Runner
from flagops.vllm.worker import progress

pytestmark = pytest.mark.usefixtures("pristine")


class Worker:
    """Its own model runner too, with one layer of latent attention."""

    device = torch.device("cpu")

    def __init__(self, vocab=1000):
        self.model_runner = self
        self.steps = []
        self.kv_caches = [torch.randn(4, 16, 576), torch.randn(4, 16, 576)]
        self.kv_cache_config = SimpleNamespace(num_blocks=4)
        sizes = {"num_heads": 16, "head_size": 576, "v_head_dim": 128, "kv_lora_rank": 512}
        impl = SimpleNamespace(**sizes, kv_cache_dtype="auto")
        layers = {"attention": SimpleNamespace(impl=impl, kv_cache=self.kv_caches[0]), "moe": None}
        self.vllm_config = SimpleNamespace(
            model_config=SimpleNamespace(
                get_vocab_size=lambda: vocab, enforce_eager=True, dtype=torch.float32
            ),
            compilation_config=SimpleNamespace(static_forward_context=layers, mode=0),
        )

    def _dummy_run(self, tokens):
        self.steps.append(f"dummy run of {tokens}")

    def compile_or_warm_up_model(self):
        self.steps.append("warm-up")
        return "times"

    def shutdown(self):
        self.steps.append("shutdown")


def wrapper_class():
    return importlib.import_module("vllm.v1.worker.worker_base").WorkerWrapperBase


def test_a_worker_warms_up_and_logs(install, caplog, monkeypatch):
    install()
    caplog.set_level(logging.INFO, "vllm.flagops")
    stock = dict(vars(wrapper_class()))
    flagops.enable(["apply_penalties", "rotary_embedding"])
    runner, planned = registry.OPS["apply_penalties"].runner, []
    runner.forget()
    plan = runner._run_launcher
    monkeypatch.setattr(runner, "_run_launcher", lambda *call: planned.append(call) or plan(*call))

    wrapper = wrapper_class()(Worker())
    assert wrapper.compile_or_warm_up_model() == "times"
    assert planned
    positions, query, *rest = arguments_of("rotary_embedding")
    torch.ops._C.rotary_embedding(positions, query, *rest)
    torch.ops._C.rotary_embedding(positions, query.double(), *rest)
    wrapper.shutdown()

    assert wrapper.worker.steps == ["dummy run of 2", "dummy run of 1", "warm-up", "shutdown"]
    assert [r.message for r in caplog.records if r.name == "vllm.flagops"] == [
        f"flagops worker {os.getpid()} patched: apply_penalties, rotary_embedding",
        f"flagops worker {os.getpid()} called: rotary_embedding=1 (+1 to the original); "
        "patched but never called: apply_penalties",
    ]
    flagops.disable()
    assert dict(vars(wrapper_class())) == stock


def test_every_warm_up_runs(install, caplog):
    install()
    flagops.enable()
    wrapper = wrapper_class()(Worker())
    wrapper.compile_or_warm_up_model()
    wrapper.shutdown()
    assert flagops.status()["apply_packed_penalties"].patched and "failed" not in caplog.text


@pytest.fixture
def cold(monkeypatch):
    """As in a new process."""
    monkeypatch.setattr(program, "_kernels", {})
    monkeypatch.setattr(program, "_started", set())
    for op in registry.OPS.values():
        op.runner.forget()


def test_serving_compiles_nothing_on_a_cpu_or_a_gpu(install, cold, caplog, monkeypatch):
    install()
    flagops.enable()
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
    from vllm.v1.worker.gpu.sample.min_p import apply_min_p
    from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

    def normalise(tokens):
        heads = torch.randn(tokens, 3 * 4 * 64)[:, : 4 * 64].view(tokens, 4, 64)
        out = torch.zeros(tokens, 4, 64)
        torch.ops._C.rms_norm(out, heads, None, 1e-6)
        # The model goes on with each result, so it must be a real one.
        torch.testing.assert_close(out, torch.nn.functional.rms_norm(heads, (64,), eps=1e-6))

    planned = set()  # the binaries that an H100 would have needed

    def plan(self, described, specs, target=None, steps=Runner._run_launcher):
        launches, *_ = steps(self, described, specs, Target("sm_90", True, 132))
        planned.update(map(binary_key, launches))
        return steps(self, described, specs, target)

    monkeypatch.setattr(Runner, "_run_launcher", plan)
    worker = Worker(vocab=1001)
    worker._dummy_run, before = normalise, [cache.clone() for cache in worker.kv_caches]
    wrapper = wrapper_class()(worker)
    wrapper.compile_or_warm_up_model()
    assert all(map(torch.equal, worker.kv_caches, before))
    warm = program.compiled_kernels(), set(planned)

    for first, rows in ((0, 1), (1, 3), (3, 16)):
        normalise(rows)
        integers = torch.ones(first + rows, dtype=torch.int32)[first:]
        floats = torch.full((first + rows + 1,), 0.5)[first:]
        for width in (1001, 1024):
            logits = torch.randn(first + rows, width)[first:, :1001]
            apply_top_k_top_p(logits, integers, floats[:rows])
            apply_top_k_top_p(logits, None, floats[:rows])
            apply_min_p(logits, integers, floats)
        parts, lse = torch.zeros(3, rows, 16, 128), torch.zeros(3, 16, first + rows)[..., first:]
        torch.ops._C.merge_attn_states(parts[0], lse[0], parts[1], lse[1], parts[2], lse[2])
        spans = torch.tensor([0] * first + [0, rows], dtype=torch.int32)[first:]
        torch.ops._C_cache_ops.gather_and_maybe_dequant_cache(
            *(worker.kv_caches[0], torch.empty(rows, 576), integers[None], spans),
            *(1, "auto", floats[0], spans),
        )
    for copies in ([(0, 1)], [(0, 2), (1, 3)]):
        copy_kv_cache_blocks_inplace(worker.kv_caches, 4, copies)
    wrapper.shutdown()
    assert flagops.status()["copy_blocks"].calls == 2
    assert not any(op.fallbacks for op in flagops.status().values()) and "failed" not in caplog.text
    assert (program.compiled_kernels(), planned) == warm


def test_kernels_are_built_off_the_workers_thread(install, cold, monkeypatch):
    install()
    flagops.enable("apply_top_k_top_p")
    threads, build = [], program._build
    monkeypatch.setattr(program, "_build", lambda *key: threads.append(get_ident()) or build(*key))
    wrapper = wrapper_class()(Worker())
    wrapper.compile_or_warm_up_model()
    wrapper.shutdown()
    assert len(threads) == 3 and get_ident() not in threads


def test_a_long_start_says_what_it_is_doing(install, caplog, monkeypatch):
    install()
    caplog.set_level(logging.INFO, "vllm.flagops")
    monkeypatch.setattr(progress, "SECONDS", 0.01)
    flagops.enable([])
    wrapper = wrapper_class()(Worker())
    wrapper.worker.compile_or_warm_up_model = lambda: wait_for(lambda: "still" in caplog.text)
    wrapper.compile_or_warm_up_model()
    wrapper.shutdown()
    assert "still compiling kernels" in caplog.text
    assert "flagops-progress" not in [thread.name for thread in threading.enumerate()]


def test_a_failed_warm_up_does_not_stop_the_worker(install, caplog):
    install()
    flagops.enable("rotary_embedding")
    wrapper = wrapper_class()(Worker())
    wrapper.worker.model_runner = None
    assert wrapper.compile_or_warm_up_model() == "times"
    assert "warm-up failed" in caplog.text
    wrapper.shutdown()


def test_the_stand_ins_that_list_a_models_calls_are_not_verified(install):
    install().kernels["_C::rotary_embedding"] = registry.OPS["rotary_embedding"].reference
    flagops.enable("rotary_embedding", verify=True)
    worker = Worker()

    def rotate(_):
        for _ in range(verification.CHECKED_CALLS):
            torch.ops._C.rotary_embedding(*arguments_of("rotary_embedding"))

    worker._dummy_run = rotate
    wrapper = wrapper_class()(worker)
    wrapper.compile_or_warm_up_model()
    assert not verification.passed
    rotate(1)
    wrapper.shutdown()
    assert verification.passed == {"rotary_embedding"}


def test_dummy_runs_do_not_use_up_the_checks(install):
    vllm = install()
    vllm.kernels["_C::rotary_embedding"] = registry.OPS["rotary_embedding"].reference
    flagops.enable("rotary_embedding", verify=True)

    def run_model():
        for _ in range(verification.CHECKED_CALLS + 1):
            torch.ops._C.rotary_embedding(*arguments_of("rotary_embedding"))

    wrapper = wrapper_class()(Worker())
    wrapper.worker.compile_or_warm_up_model = run_model
    wrapper.compile_or_warm_up_model()
    run_model()
    wrapper.shutdown()
    assert vllm.ran["_C::rotary_embedding"] == 2 * verification.CHECKED_CALLS


def test_a_plugin_filter_that_leaves_us_out_is_noticed(install, monkeypatch, caplog):
    install()
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    flagops.enable()
    assert "VLLM_PLUGINS leaves flagops out" in caplog.text
