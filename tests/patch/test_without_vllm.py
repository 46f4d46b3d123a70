"""vLLM's names where vLLM is absent, and what importing and enabling do to a process."""

import os
import subprocess
import sys

import pytest
import torch
from calling import arguments_of, is_served, patched, resolve

import flagops
from flagops import registry

pytestmark = pytest.mark.usefixtures("pristine")

DEFINED = [
    (op.name, target.name)
    for op in registry.OPS.values()
    for target in op.targets
    if target.define and not target.schema
]


def run(script, **variables):
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(("name", "target"), DEFINED)
def test_vllms_name_works_only_while_enabled(name, target):
    with flagops.enabled(name):
        assert target in flagops.status()[name].patched
        assert is_served(name, resolve(target))
    with pytest.raises(AttributeError):
        resolve(target)


def test_swap_blocks_takes_both_signatures():
    flagops.enable()
    swap = torch.ops._C_cache_ops.swap_blocks
    assert is_served("swap_blocks", lambda src, dst, pairs: swap(src, dst, src[0].nbytes, pairs))
    src, dst, pairs = arguments_of("swap_blocks")
    with pytest.raises(NotImplementedError, match=r"block_size_in_bytes: expected .* got 7"):
        swap(src, dst, 7, pairs)


def test_bad_input_raises_when_there_is_no_original():
    flagops.enable()
    logits, prompt, output, penalties = arguments_of("apply_repetition_penalties")
    before = logits.clone()
    with pytest.raises(ValueError, match="apply_repetition_penalties: prompt_mask: expected"):
        torch.ops._C.apply_repetition_penalties_(logits, prompt[:, 1:], output, penalties)
    assert torch.equal(logits, before)


def test_a_reference_kept_across_disable_stays_safe():
    with flagops.enabled():
        kept = torch.ops._C.rotary_embedding.default
    with pytest.raises(RuntimeError, match="_C::rotary_embedding"):
        kept(*arguments_of("rotary_embedding"))
    with flagops.enabled():
        assert is_served("rotary_embedding", kept)


def test_python_targets_are_skipped_with_the_reason():
    flagops.enable()
    assert set(flagops.status()["apply_penalties"].skipped.values()) == {"vLLM is not installed"}
    assert "apply_penalties" not in patched()


def test_import_is_inert_and_an_enabled_process_can_fork():
    run("""
import os, signal, sys, torch

def threads():
    return len(os.listdir("/proc/self/task"))

before = threads()
import flagops
assert threads() == before
assert not any(op.patched for op in flagops.status().values())
assert not hasattr(torch.ops._C, "rotary_embedding") and "vllm" not in sys.modules
flagops.enable()
assert threads() == before and not torch.cuda.is_initialized()
if not os.fork():
    signal.alarm(120)
    logits, seen = torch.full((256, 4096), 8.0), torch.ones(256, 4096, dtype=torch.bool)
    torch.ops._C.apply_repetition_penalties_(logits, seen, seen, torch.full((256,), 2.0))
    os._exit(0 if (logits == 4).all() else 1)
assert os.wait()[1] == 0
""")


def test_no_c_compiler_keeps_the_originals_and_says_why(tmp_path):
    done = run(
        f"""
import sys, pathlib
sys.path[:0] = {sys.path!r}
import flagops, torch
import calling, mock_vllm

mock = mock_vllm.MockVllm(pathlib.Path({str(tmp_path)!r}), "0.36")
sys.path.append({str(tmp_path)!r})
flagops.enable("rotary")
torch.ops._C.rotary_embedding(*calling.arguments_of("rotary_embedding"))
assert mock.ran["_C::rotary_embedding"] == 1 and not calling.patched()
print(flagops.status()["rotary_embedding"].skipped)
""",
        CC="no-such-compiler",
        CUDA_VISIBLE_DEVICES="",
    )
    for text in (done.stdout, done.stderr):
        assert "need a C compiler, and CC=no-such-compiler was not found" in text


def test_an_op_that_is_off_by_default_still_fills_a_gap(monkeypatch):
    monkeypatch.setattr(registry.OPS["rotary_embedding"], "default", frozenset())
    flagops.enable()
    assert is_served("rotary_embedding", torch.ops._C.rotary_embedding)
