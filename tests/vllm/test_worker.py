"""What a worker does at its start and exit."""

import importlib
import logging
import os
from types import SimpleNamespace

import pytest
import torch
from calling import arguments_of

import flagops
from flagops import registry
from flagops.patch import verification

pytestmark = pytest.mark.usefixtures("pristine")


class Worker:
    device = torch.device("cpu")
    vllm_config = SimpleNamespace(
        model_config=SimpleNamespace(get_vocab_size=lambda: 1000, enforce_eager=True)
    )

    def __init__(self):
        self.model_runner = self
        self.steps = []

    def _dummy_run(self, tokens):
        self.steps.append("dummy run")

    def compile_or_warm_up_model(self):
        self.steps.append("warm-up")
        return "times"

    def shutdown(self):
        self.steps.append("shutdown")


def wrapper_class(release="0.35"):
    package = "vllm.worker" if release == "0.11" else "vllm.v1.worker"
    return importlib.import_module(f"{package}.worker_base").WorkerWrapperBase


@pytest.mark.parametrize("release", ["0.11", "0.35"])
def test_a_worker_warms_up_and_logs(install, caplog, monkeypatch, release):
    install(release)
    caplog.set_level(logging.INFO, "vllm.flagops")
    stock = dict(vars(wrapper_class(release)))
    flagops.enable(["apply_penalties", "rotary_embedding"])
    runner, planned = registry.OPS["apply_penalties"].runner, []
    runner.forget()
    plan = runner._plan
    monkeypatch.setattr(runner, "_plan", lambda call: planned.append(call) or plan(call))

    wrapper = wrapper_class(release)(Worker())
    assert wrapper.compile_or_warm_up_model() == "times"
    assert planned
    positions, query, *rest = arguments_of("rotary_embedding")
    torch.ops._C.rotary_embedding(positions, query, *rest)
    torch.ops._C.rotary_embedding(positions, query.double(), *rest)
    wrapper.shutdown()

    assert wrapper.worker.steps == ["dummy run", "warm-up", "shutdown"]
    assert [r.message for r in caplog.records if r.name == "vllm.flagops"] == [
        f"flagops worker {os.getpid()} patched: apply_penalties, rotary_embedding",
        f"flagops worker {os.getpid()} called: rotary_embedding=1 (+1 to the original); "
        "patched but never called: apply_penalties",
    ]
    flagops.disable()
    assert dict(vars(wrapper_class(release))) == stock


def test_every_warm_up_runs(install, caplog):
    install()
    flagops.enable()
    wrapper = wrapper_class()(Worker())
    wrapper.compile_or_warm_up_model()
    wrapper.shutdown()
    assert flagops.status()["apply_packed_penalties"].patched and "failed" not in caplog.text


def test_a_failed_warm_up_does_not_stop_the_worker(install, caplog):
    install()
    flagops.enable("rotary_embedding")
    wrapper = wrapper_class()(Worker())
    wrapper.worker.model_runner = None
    assert wrapper.compile_or_warm_up_model() == "times"
    assert "warm-up failed" in caplog.text
    wrapper.shutdown()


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
