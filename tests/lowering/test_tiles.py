"""Tile operations and control flow of the lowering, against Triton's interpreter."""

import inspect
import os
import subprocess
import sys

import pytest
import tile_kernels
import torch
import triton
import triton.language as tl
from lowered import run
from triton.language.extra import libdevice


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    path = tmp_path_factory.mktemp("interpreter") / "results.pt"
    command = [sys.executable, tile_kernels.__file__, path]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
    return torch.load(path)


@pytest.mark.parametrize("shape", tile_kernels.SHAPES, ids=str)
@pytest.mark.parametrize("name", tile_kernels.KERNELS)
def test_matches_the_interpreter(name, shape, interpreted):
    arguments = tile_kernels.arguments(shape)
    run(tile_kernels.KERNELS[name], (1,), *arguments)
    torch.testing.assert_close(arguments[1], interpreted[name, shape], rtol=1e-5, atol=1e-5)


@triton.jit
def _number_programs(y_ptr, total_ptr):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    program = (z * tl.num_programs(1) + y) * tl.num_programs(0) + x
    tl.store(y_ptr + program, program)
    tl.atomic_add(total_ptr, 1)


def test_threads_run_each_program_once():
    y, total = torch.full((31 * 70 * 53,), -1, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    run(_number_programs, (31, 70, 53), y, total, work=10**9)
    assert torch.equal(y, torch.arange(len(y), dtype=torch.int32))
    assert total.item() == len(y)


@triton.jit
def _bessel(x_ptr):
    i = tl.arange(0, 8)
    tl.store(x_ptr + i, libdevice.cyl_bessel_i0(tl.load(x_ptr + i)))


def test_an_unsupported_construct_is_named_with_its_line():
    line = inspect.getsourcelines(_bessel.fn)[1] + 3
    with pytest.raises(NotImplementedError, match=rf"test_tiles.py:{line}: .*cyl_bessel_i0"):
        run(_bessel, (1,), torch.zeros(8))
