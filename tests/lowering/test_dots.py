"""Factors that are made ready early, or read only in part, give the same products."""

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


@triton.jit
def _masked(a_ptr, b_ptr, c_ptr, a_depth, b_depth, last, PACKED: tl.constexpr):
    rows, columns, depth = tl.arange(0, 8), tl.arange(0, 64), tl.arange(0, 64)[None, :]
    a = tl.load(a_ptr + tl.minimum(rows, last)[:, None] * 64 + depth, depth < a_depth, 0.0)
    if PACKED:
        places = tl.arange(0, 64 * 64)
        b = tl.reshape(tl.load(b_ptr + places, places < b_depth * 64, 0.0), (64, 64))
    else:
        b = tl.trans(tl.load(b_ptr + columns[:, None] * 64 + depth, depth < b_depth, 0.0))
    start = (rows[:, None] + columns[None, :]).to(tl.float32)
    tl.store(c_ptr + rows[:, None] * 64 + columns[None, :], tl.dot(a, b, start, "ieee"))


@pytest.mark.parametrize("packed", [False, True])
def test_skipping_masked_depth_and_repeated_rows_changes_nothing(packed):
    """Infinity times a masked zero is still NaN, on either side."""
    a, b = torch.randint(-4, 5, (8, 64)).float(), torch.randint(-4, 5, (64, 64)).float()
    a[1, 30], b[30, 2], steps = torch.inf, torch.inf, torch.arange(64)
    for a_depth, b_depth, last in [
        (64, 64, 7),
        (20, 20, 2),
        (20, 40, 4),
        (40, 20, 0),
        (40, 20, 5),
        (0, -3, 7),
    ]:
        left = torch.where(steps < a_depth, a, 0)[steps[:8].clamp(max=last)]
        right, c = torch.where(steps[:, None] < b_depth, b, 0), torch.empty(8, 64)
        run(_masked, (1,), a, b if packed else b.T.contiguous(), c, a_depth, b_depth, last, packed)
        wanted = (left[:, :, None] * right).sum(1) + steps[:8, None] + steps
        torch.testing.assert_close(c, wanted, rtol=0, atol=0, equal_nan=True)


@triton.jit
def _chain(a_ptr, b_ptr, c_ptr, y_ptr, b_rows, c_rows, c_step, OVERWRITES: tl.constexpr):
    rows, columns = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    few = tl.arange(0, 4)[:, None] * 32 + columns
    a = tl.load(a_ptr + few) + 1
    b = tl.load(b_ptr + rows * 32 + columns, rows < b_rows, 0.0)
    c = tl.load(c_ptr + (rows * 32 + columns) * c_step, rows < c_rows, 0.0)
    first = tl.dot(a, tl.trans(b), input_precision="ieee")
    if OVERWRITES:
        tl.store(c_ptr + few, first)
    tl.store(y_ptr + few, tl.dot(first, c, input_precision="ieee"))


@pytest.mark.parametrize("overwrites", [False, True])
def test_rows_that_are_listed_for_the_next_dot_keep_their_masks_and_values(overwrites):
    a, b, c = torch.randint(-4, 5, (3, 64, 32), generator=torch.Generator().manual_seed(0)).float()
    y, rows = torch.empty(4, 32), torch.arange(32)[:, None]
    for b_rows, c_rows, step in (32, 32, 1), (20, 9, 1), (9, 20, 1), (32, 32, 2):
        run(_chain, (1,), a, b, c.clone(), y, b_rows, c_rows, step, overwrites)
        second = c.flatten()[::step][:1024].view(32, 32) * (rows < c_rows)
        assert torch.equal(y, (a[:4] + 1) @ (b[:32] * (rows < b_rows)).T @ second)
