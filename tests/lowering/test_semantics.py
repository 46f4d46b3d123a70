"""Where a short cut of the lowering could differ from Triton's semantics."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from lowered import run

import flagops

INT_MIN, INT_MAX = -(2**31), 2**31 - 1


def test_random_kernels_match_the_interpreter():
    fuzzer = Path(__file__).parents[2] / "tools/fuzz_lowering.py"
    done = subprocess.run([sys.executable, fuzzer, "--count=150"], capture_output=True, text=True)
    assert "150 kernels, each on 3 inputs: 0 wrong" in done.stdout, done.stdout + done.stderr


@triton.jit
def _halve(x_ptr, ids_ptr):
    at = x_ptr + tl.load(ids_ptr + tl.arange(0, 64))
    tl.store(at, tl.load(at) / 2)


def test_a_repeated_index_is_read_before_any_is_written():
    x = torch.ones(4)
    run(_halve, (1,), x, torch.arange(64) % 2)
    assert x.tolist() == [0.5, 0.5, 1, 1]


@triton.jit
def _reverse(out_ptr, x_ptr: tl.const):
    lanes = tl.arange(0, 64)
    tl.store(out_ptr + lanes, tl.load(x_ptr + 63 - lanes))


@pytest.mark.parametrize("aliased", [False, True])
def test_a_constant_pointer_may_alias_the_output(aliased):
    x = torch.arange(64.0)
    out = x if aliased else torch.zeros(64)
    run(_reverse, (1,), out, x)
    assert out.tolist() == list(range(63, -1, -1))


@triton.jit
def _smear(x_ptr, rounds):
    lanes, source = tl.arange(0, 64), x_ptr
    for _ in range(rounds):
        tl.store(x_ptr + 3 + lanes, tl.load(source + lanes) + 1)
        source += 1


def test_a_pointer_that_a_loop_advances_keeps_its_origin():
    x, wanted = torch.arange(70.0) ** 2, torch.arange(70.0) ** 2
    for start in range(2):
        wanted[3:67] = wanted[start : start + 64] + 1
    run(_smear, (1,), x, 2)
    assert torch.equal(x, wanted)


@triton.jit
def _lines(out_ptr, start, step, end):
    lanes = tl.arange(0, 64)
    tl.store(out_ptr + lanes, (start + lanes * step).to(tl.int64))
    tl.store(out_ptr + 64 + lanes, 1, start + lanes < end)


@pytest.mark.parametrize(
    ("start", "step", "end"),
    [(12345, 1103515245, 12350), (INT_MAX - 9, 2, INT_MAX - 4), (-5, -(2**26), 2**63 - 1)],
)
def test_int32_wraps_before_it_is_widened_or_compared(start, step, end):
    out, lanes = torch.zeros(2, 64, dtype=torch.int64), torch.arange(64, dtype=torch.int32)
    run(_lines, (1,), out, start, step, end)
    assert torch.equal(out, torch.stack([start + lanes * step, (start + lanes).long() < end]))


@triton.jit
def _divide(out_ptr, a_ptr, b_ptr):
    lanes = tl.arange(0, 16)
    a, b = tl.load(a_ptr + lanes), tl.load(b_ptr + lanes)
    tl.store(out_ptr + lanes, a // b)
    tl.store(out_ptr + 16 + lanes, a % b)
    tl.store(out_ptr + 32, tl.load(a_ptr) % tl.load(b_ptr))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_the_lowest_integer_over_minus_one_does_not_trap(dtype):
    lowest = torch.iinfo(dtype).min
    a, out = torch.tensor([lowest, 7] * 8, dtype=dtype), torch.ones(33, dtype=dtype)
    run(_divide, (1,), out, a, torch.full_like(a, -1))
    assert out.tolist() == [lowest, -7] * 8 + [0] * 17


@triton.jit
def _count(out_ptr, bounds_ptr):
    count = 0
    for _ in range(tl.load(bounds_ptr), tl.load(bounds_ptr + 1), 5):
        count += tl.load(out_ptr).to(tl.uint8).to(tl.int32) // 255  # a cast of the other sign
    tl.store(out_ptr, count)


@pytest.mark.parametrize(
    ("start", "stop", "dtype"),
    [
        (2**31 - 8, 2**31 + 4, torch.uint32),
        (INT_MAX - 7, INT_MAX, torch.int32),
        (3, -3, torch.int32),
        (-3, 3, torch.int32),
    ],
)
def test_a_loop_counts_as_python_does(start, stop, dtype):
    out = torch.tensor([-1])
    run(_count, (1,), out, torch.tensor([start, stop]).to(dtype))
    assert out.item() == len(range(start, stop, 5))


def test_a_long_chain_needs_no_deep_recursion():
    x, out = torch.arange(2.0 * 400 * 8).view(2, 400, 8), torch.zeros(2, 8)
    flagops.ops.moe_sum(x, out)
    assert torch.equal(out, x.sum(1))
