"""Our attention back end and linear layers in vLLM's CPU build, against transformers.

They come before test_in_process.py, since a process that has had an engine cannot fork another.
"""

from local_vllm import forking
from tiny_engines import LAYERS, TOKENS, Engine

import flagops

OPS = ("paged_attention", "reshape_and_cache_flash")


def test_it_serves_on_request_and_the_engine_outlives_disable(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")

    @forking()
    def _():
        flagops.enable([*OPS, "linear"])
        sizes = {"sliding_window": 32, "query_pre_attn_scalar": 32, "attn_logit_softcapping": 2.0}
        engine = Engine("gemma2", sizes, distributed_executor_backend="uni")
        assert engine.held() == 1
        engine.reload()
        each_step = dict.fromkeys(OPS, LAYERS) | {"linear": 4 * LAYERS + 1}
        for wanted in ({name: count * (TOKENS + 1) for name, count in each_step.items()}, {}):
            replies, calls = engine.generate()
            assert engine.error(replies) < 1e-4
            assert calls == wanted, calls
            for kernel in ("paged_attention", "product"):
                assert not [name for name in engine.newly_loaded if kernel in name]
            flagops.disable()


def test_it_is_off_by_default():
    with flagops.enabled():
        (reason,) = flagops.status()["paged_attention"].skipped.values()
    assert reason.startswith("off by default")
