"""Kernels on bfloat16 give the same results whether or not their lanes are woven."""

import pytest
import torch
import triton
import triton.language as tl
from lowered import run

from flagops.lowering import triton_api
from flagops.lowering.emit import kernel as emit

BF16 = torch.bfloat16
EVERY_VALUE = torch.arange(1 << 16).to(torch.int16).view(BF16)


@pytest.fixture
def is_woven(monkeypatch):
    """Whether the last kernel that ran was lowered in the woven order."""
    specialise, seen = triton_api.specialise, []
    monkeypatch.setattr(
        triton_api, "specialise", lambda *x: seen.append(specialise(*x)) or seen[-1]
    )
    return lambda: "load_woven" in emit.lower(seen[-1][0].triton_ir())


@triton.jit
def _scale(x_ptr, factor_ptr, BLOCK: tl.constexpr):
    at = x_ptr + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(at, tl.load(at).to(tl.float32) * tl.load(factor_ptr))


@pytest.mark.parametrize("bits", [0x3F800000, 0x3FC00000, 0x3F808000, 0x3F807FFF, 0x7FFFFFFF, -1])
def test_every_value_is_widened_and_rounded_to_nearest_even(bits, is_woven):
    """The factors are 1, two that make ties, one just short of them, and NaNs that could carry."""
    x, factor = EVERY_VALUE.clone(), torch.tensor([bits], dtype=torch.int32).view(torch.float32)
    run(_scale, (len(x) // 256,), x, factor, 256)
    wanted = (EVERY_VALUE.float() * factor).to(BF16)
    torch.testing.assert_close(x, wanted, rtol=0, atol=0, equal_nan=True)
    assert is_woven()


@triton.jit(do_not_specialize=["count"])
def _swap_and_sum(x_ptr, y_ptr, total_ptr, count, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, i < count, 3.0).to(tl.float32)
    y = tl.load(y_ptr + i, i < count, 0.0).to(tl.float32)
    tl.store(x_ptr + i, y + 1, i < count)
    tl.store(y_ptr + i, x - y, i < count)
    tl.store(total_ptr, tl.sum(x))


@pytest.mark.parametrize("block", [32, 512])
def test_a_row_may_end_anywhere(block, is_woven):
    start, total = torch.randint(-50, 50, (2, block + 1)).to(BF16), torch.zeros(1)
    for count in range(-1, block + 1):
        x, y = (both := start.clone())[:, 1:]  # off the alignment of a pair
        run(_swap_and_sum, (1,), x, y, total, count, block)
        wanted, used = start.clone(), slice(1, 1 + max(count, 0))
        old_x, old_y = start[:, used]
        wanted[0, used], wanted[1, used] = old_y + 1, old_x - old_y
        assert torch.equal(both, wanted)
        assert total.item() == old_x.float().sum() + 3 * (block - len(old_x))
    assert is_woven()


@triton.jit
def _ordered(x_ptr, y_ptr, wide_ptr, FORM: tl.constexpr):
    i = tl.arange(0, 32)
    x = tl.load(x_ptr + i).to(tl.float32) * 2
    if FORM == "index":
        x += i
    elif FORM == "select":
        x = tl.where(i < 5, x, 0.0)
    elif FORM == "float32":
        x += tl.load(wide_ptr + i)
    elif FORM == "reversed":
        x += tl.load(x_ptr + 31 - i).to(tl.float32)
    elif FORM == "scan":
        x = tl.cumsum(x)
    elif FORM == "argmax":
        x += tl.argmax(x * x, 0) + tl.max(x)
    elif FORM == "column":
        x += tl.sum(x[:, None] * x[None, :], 1)
    elif FORM == "outer":
        tl.store(y_ptr + 32 + i[:, None] * 32 + i[None, :], x[:, None] - x[None, :])
    tl.store(y_ptr + i, x)


I32 = torch.arange(32)
ORDERED = {
    "plain": lambda x: x,
    "index": lambda x: x + I32,
    "select": lambda x: x * (I32 < 5),
    "float32": lambda x: x + I32,
    "reversed": lambda x: x + x.flip(0) / 2,
    "scan": lambda x: x.cumsum(0),
    "argmax": lambda x: x + (x * x).argmax() + x.max(),
    "column": lambda x: x + x * x.sum(),
    "outer": lambda x: torch.cat([x, (x[:, None] - x).flatten()]),
}


@pytest.mark.parametrize("form", ORDERED)
def test_a_kernel_that_needs_the_order_keeps_it(form, is_woven):
    x = (I32 * 7 % 32).to(BF16)
    wanted = ORDERED[form](x.float() * 2).to(BF16)
    y = torch.zeros_like(wanted)
    run(_ordered, (1,), x, y, I32.float(), form)
    assert torch.equal(y, wanted)
    assert is_woven() == (form == "plain")
