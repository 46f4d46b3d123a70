"""Factors that a loop does not change are made ready before it, and no others."""

import pytest
import torch
import triton
import triton.language as tl
from lowered import run


@triton.jit
def _products(x_ptr, y_ptr, trips):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    fixed, total = tl.load(x_ptr + at), tl.zeros((32, 32), tl.float32)
    carried = fixed
    for _ in range(2):
        for trip in range(trips):
            fresh = tl.load(x_ptr + (trip + 1) * 1024 + at)
            total += tl.dot(tl.trans(fresh), tl.trans(fixed), input_precision="ieee")
            total = tl.dot(tl.trans(carried), fresh, total, input_precision="ieee")
            tl.store(x_ptr + at, fresh)  # over what `fixed` was read from
        carried = (carried + 1).to(fixed.dtype)
    tl.store(y_ptr + at, total)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_transposed_factors_in_nested_loops(dtype):
    x = torch.randint(-4, 5, (4, 32, 32), generator=torch.Generator().manual_seed(0))
    for trips in (0, 3):
        fixed, fresh, y = x[0], x[1 : trips + 1].sum(0), torch.empty(32, 32)
        run(_products, (1,), x.to(dtype), y, trips)
        assert torch.equal(y.long(), 2 * fresh.T @ fixed.T + (2 * fixed + 1).T @ fresh)
