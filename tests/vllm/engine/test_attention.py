"""Our attention back end and linear layers in vLLM's CPU build, against transformers."""

import subprocess
import sys
from pathlib import Path

import flagops

GEMMA = """
import os
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
import flagops
from tiny_engines import LAYERS, TOKENS, Engine
from vllm.model_executor.models import registry

registry._run_in_subprocess = lambda function: function()  # which would import vLLM again
OPS = ("paged_attention", "reshape_and_cache_flash")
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
"""


def test_it_serves_on_request_and_the_engine_outlives_disable():
    support = Path(__file__).parents[2] / "support"
    subprocess.run([sys.executable, "-c", GEMMA], cwd=support, check=True, timeout=600)


def test_it_is_off_by_default():
    with flagops.enabled():
        (reason,) = flagops.status()["paged_attention"].skipped.values()
    assert reason.startswith("off by default")
