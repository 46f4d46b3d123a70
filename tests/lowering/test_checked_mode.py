"""The checked mode, proved on kernels that are wrong on purpose."""

import linecache
import re

import pytest
import torch
import triton
import triton.language as tl
from lowered import run


@triton.jit
def _faulty(x_ptr, y_ptr, FAULT: tl.constexpr):
    own = tl.program_id(0) * 8 + tl.arange(0, 8)
    x = tl.load(x_ptr + own)
    if FAULT == "load past the end":
        x += tl.load(x_ptr + own + 1)  # load past the end
    if FAULT == "store before the start":
        tl.store(y_ptr + own - 1, x)  # store before the start
    if FAULT == "load from a neighbour":
        x += tl.load(x_ptr + own + 16)  # load from a neighbour
    if FAULT == "two lanes":
        tl.store(y_ptr + own // 2 * 2, x)  # two lanes
    if FAULT == "two programs":
        tl.store(y_ptr + own % 8, x)  # two programs
    if FAULT == "read after a write":
        x += tl.load(y_ptr + own % 8)  # read after a write
    if FAULT == "write after a read":
        x += tl.load(y_ptr + 8 + own % 8)
    if FAULT == "atomic past the end":
        tl.atomic_add(y_ptr + own + 1, x)  # atomic past the end
    if FAULT == "atomics":
        tl.atomic_add(y_ptr + own % 2, x)
    else:
        x += tl.load(x_ptr + own + 100, own < 0, 0.0)  # masked lanes may point anywhere
        tl.store(y_ptr + own, x)  # write after a read


def checked(fault):
    x, y = torch.arange(32.0).view(2, 16)
    run(_faulty, (2,), x, y, fault, checked=True)
    return y


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("load past the end", "tl.load is out of bounds"),
        ("store before the start", "tl.store is out of bounds"),
        ("load from a neighbour", "tl.load is out of bounds"),
        ("atomic past the end", "is out of bounds"),
        ("two lanes", "writes one address from two lanes"),
        ("two programs", "writes an address that another program wrote"),
        ("read after a write", "one program reads and another writes"),
        ("write after a read", "one program reads and another writes"),
    ],
)
def test_a_fault_is_reported_at_its_line(fault, words):
    with pytest.raises(RuntimeError, match=words) as caught:
        checked(fault)
    file, line = re.match(r"(.*):(\d+): ", str(caught.value)).groups()
    assert linecache.getline(file, int(line)).strip().endswith(f"# {fault}")


def test_a_sound_kernel_passes():
    assert torch.equal(checked("none"), torch.arange(16.0))


def test_atomics_may_share_an_address():
    assert checked("atomics")[:2].tolist() == [16 + 56, 17 + 64]
