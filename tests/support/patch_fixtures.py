import gc
import os
from dataclasses import replace

import pytest
from mock_vllm import MockVllm

import flagops
from flagops import patch, registry
from flagops.patch import calls
from flagops.vllm import installed


@pytest.fixture
def pristine(monkeypatch):
    """Each test starts and ends as a fresh process would."""
    for name in ("FLAGOPS_ENABLE", "VLLM_PLUGINS", "VLLM_BATCH_INVARIANT", patch.INHERITED):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(installed, "_has_extension", False)
    calls.fallbacks.clear()
    calls._reported.clear()
    calls.moved.clear()
    for op in registry.OPS.values():
        op.runner.calls = 0
        # Whatever was measured.
        monkeypatch.setattr(op, "default", frozenset({"cpu", "cuda"}))
        targets = tuple(replace(t, default={}, compiled=frozenset()) for t in op.targets)
        monkeypatch.setattr(op, "targets", targets)
    gc.freeze()  # so that the scans for a function's holders see only this test's objects
    yield
    flagops.disable()
    gc.unfreeze()
    os.environ.pop(patch.INHERITED, None)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a mock of some vLLM release."""
    mocks = []
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # a test may rewrite it within a second

    def install(release="0.36", **changes):
        mocks.append(MockVllm(tmp_path, release, **changes))
        monkeypatch.syspath_prepend(tmp_path)
        return mocks[-1]

    yield install
    flagops.disable()
    for mock in mocks:
        mock.remove()
