"""Timing one shape: checks first, equal inputs for every run, and honest peers."""

import dataclasses
import sys
import types

import pytest
import torch

import flagops
from flagops import registry
from flagops.bench import peers, timing
from flagops.bench.ops import measure
from flagops.bench.ops.accuracy import Expectation
from flagops.bench.peers import GpuPeer
from flagops.cases import Inputs
from flagops.errors import UnsupportedError
from flagops.registry.records import Code

CPU = torch.device("cpu")
ROTARY = registry.OPS["rotary_embedding"]
SHAPE = ROTARY.cases.accuracy[0]


def run(op=ROTARY, shape=SHAPE, **options):
    left_out = {peers.INDUCTOR: "slow to compile"}
    (result,) = measure.measure(op, "x", shape, torch.bfloat16, CPU, left_out=left_out, **options)
    return result


@pytest.fixture
def with_peer(monkeypatch):
    def make(function):
        module = types.ModuleType("a_peer")
        module.__spec__, module.function = torch.__spec__, function
        monkeypatch.setitem(sys.modules, "a_peer", module)
        return dataclasses.replace(ROTARY, peers={"other": Code("a_peer:function", "")})

    return make


def test_contenders_take_turns_and_report_median_and_spread(monkeypatch):
    order, samples = [], iter([9, 1, 8, 2, 7, 3, 6, 4, 5])
    monkeypatch.setattr(timing, "_LONGEST_BURST", 1)
    watches = {"a": lambda: order.append("a") or next(samples), "b": lambda: order.append("b") or 2}
    timings = timing.interleaved(watches, 100)
    assert order == ["a", "b"] * 9
    assert timings == {"a": timing.Timing(5, (7 - 3) / 5), "b": timing.Timing(2, 0)}


def test_restoring_is_not_timed(monkeypatch):
    ticks = []
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: sum(ticks)))
    assert timing.eager(lambda: ticks.append(3), lambda: ticks.append(100), CPU)() == 3


def test_every_run_gets_the_same_inputs():
    seen = []

    def ours(*arguments):
        seen.append(arguments[1].clone())
        flagops.ops.rotary_embedding(*arguments)

    assert run(ours=ours, seconds=0.001).timings
    assert len(seen) > 3 and all(torch.equal(query, seen[0]) for query in seen)


@pytest.mark.parametrize(
    "fault",
    [
        lambda positions, query, *_: query[0, :1].add_(1),
        lambda positions, *_: positions.zero_(),
        lambda *_: 1 / 0,
    ],
    ids=["wrong output", "changed input", "raises"],
)
def test_a_wrong_result_stops_the_timing(after_kernel, monkeypatch, fault):
    after_kernel(ROTARY.name, fault)
    monkeypatch.setattr(timing, "interleaved", lambda *_: pytest.fail("it was timed"))
    result = run()
    assert result.wrong and result.skipped and not result.timings


@pytest.mark.parametrize("tokens", [10**10, 10**17, 10**30])
def test_a_shape_too_large_is_skipped(tokens):
    result = run(shape={**SHAPE, "tokens": tokens})
    assert result.skipped.startswith("too large for memory") and not result.wrong


def test_the_speedup_is_over_the_fastest_peer_and_not_the_copy(with_peer, medians):
    medians.update({"PyTorch": 8e-3, "other": 3e-3, "copy": 5e-4})
    result = run(with_peer(ROTARY.reference))
    assert (result.rival, result.speedup, result.bandwidth_share) == ("other", 3, 0.5)


@pytest.mark.parametrize(
    "function, reason",
    [
        (lambda *_: None, "its result is off by"),
        (lambda *_: 1 / 0, "division by zero"),
        (GpuPeer("absent:function"), "needs a GPU"),
    ],
)
def test_a_peer_that_cannot_run_is_named_with_the_reason(with_peer, medians, function, reason):
    result = run(with_peer(function))
    assert reason in result.unavailable["other"]
    assert "other" not in result.timings and result.rival == peers.EAGER


def test_our_own_patch_is_never_a_peer(medians):
    op = dataclasses.replace(ROTARY, peers={"other": ROTARY.peers[peers.VLLM]})
    with flagops.enabled(include=op.name):
        assert "flagops is patched into it" in run(op).unavailable["other"]
    assert "patched" not in run(op).unavailable.get("other", "")


def test_a_peer_that_calls_another_patched_op_is_refused(with_peer, medians):
    swap = registry.OPS["swap_blocks"]
    arguments = swap.cases.make(Inputs(torch.bfloat16), **swap.cases.accuracy[0])
    op = with_peer(lambda *x: (flagops.ops.swap_blocks(*arguments), ROTARY.reference(*x)))
    assert "flagops is patched into it" in run(op).unavailable["other"]


def test_a_missing_gpu_library_is_named(with_peer):
    with pytest.raises(UnsupportedError, match="not installed"):
        peers.load(with_peer(GpuPeer("absent:function")), "other", torch.device("cuda"))


def _gems_rotary(q, k, cos, sin, position_ids=None, rotary_interleaved=False, inplace=False):
    """What FlagGems documents, in complex numbers."""
    assert inplace and 2 * cos.shape[-1] == q.shape[-1]
    turn = torch.complex(cos, sin)[position_ids, None]
    for x in (q, k):
        real, imaginary = (x[..., ::2], x[..., 1::2]) if rotary_interleaved else x.chunk(2, -1)
        turned = torch.complex(real, imaginary) * turn
        real.copy_(turned.real), imaginary.copy_(turned.imag)


@pytest.mark.parametrize("changes", [{}, {"neox": False}, {"rotary_dim": 32}])
def test_the_flaggems_rotary_adapter_asks_for_the_same_rotation(changes):
    adapter = ROTARY.peers["FlagGems"].value.adapter
    expectation = Expectation(ROTARY, ROTARY.cases.make(Inputs(torch.float32), **SHAPE | changes))
    assert expectation.compare(lambda *x: adapter(_gems_rotary, *x), foreign=True).passed


def test_every_gpu_peer_takes_its_ops_arguments():
    checked = []
    for op in registry.OPS.values():
        for code in op.peers.values():
            if code.name.startswith("flagops.") and isinstance(code.value, GpuPeer):
                if code.value.adapter:
                    arguments = op.cases.make(Inputs(op.dtypes[0]), **op.cases.accuracy[0])
                    calls = len(checked)

                    def peer(*x, first=arguments[0], **_):
                        checked.append(x)
                        return first[None] if isinstance(first, torch.Tensor) else None

                    code.value.adapter(peer, *arguments)
                    assert len(checked) > calls, code.name
    assert checked
