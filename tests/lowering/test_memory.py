"""Packing stores, streaming stores and prefetches, against torch."""

import pytest
import torch
import triton
import triton.language as tl
from lowered import run


@triton.jit
def _pack(x_ptr, y_ptr, places_ptr, first, FORM: tl.constexpr, BLOCK: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, BLOCK))
    chosen = x > 0
    counted = x >= 0 if FORM == "another mask" else chosen
    places = first + tl.cumsum(counted.to(tl.int32), reverse=FORM == "reversed") - 1
    tl.store(y_ptr + places, places if FORM == "its own places" else x, chosen)
    if FORM == "used again":
        tl.store(places_ptr + tl.arange(0, BLOCK), places)


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize(("dtype", "block"), [(torch.float32, 1024), (torch.int32, 2)])
def test_packing_touches_nothing_past_its_values(dtype, block, checked):
    every_pattern = (torch.arange(256)[:, None] >> torch.arange(8) & 1).flatten()
    for chosen in (*every_pattern.view(2, -1), torch.zeros(block), torch.ones(block)):
        x = (chosen[:block] * torch.arange(1, block + 1)).to(dtype)
        y = torch.full((block + 40,), -1, dtype=dtype)
        run(_pack, (1,), x, y, None, 3, "plain", block, checked=checked)
        wanted = x[x > 0].tolist()
        assert y.tolist() == [-1] * 3 + wanted + [-1] * (block + 37 - len(wanted))


@pytest.mark.parametrize("form", ["another mask", "reversed", "its own places", "used again"])
def test_stores_that_only_look_like_packing(form):
    x = torch.randint(-3, 4, (64,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    counted = x >= 0 if form == "another mask" else x > 0
    places = (counted.flip(0).cumsum(0).flip(0) if form == "reversed" else counted.cumsum(0)) + 2
    y, wanted, seen = (torch.zeros(n, dtype=torch.int32) for n in (80, 80, 64))
    wanted[places[x > 0]] = (places.int() if form == "its own places" else x)[x > 0]
    run(_pack, (1,), x, y, seen, 3, form, 64)
    assert torch.equal(y, wanted)
    assert form != "used again" or seen.tolist() == places.tolist()


@triton.jit
def _stream(x_ptr, y_ptr, first, count, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.load(x_ptr + i, i < count, volatile=True)
    x = tl.load(x_ptr + i, i < count).to(y_ptr.dtype.element_ty)
    tl.store(y_ptr + first + i, x, i < count, cache_modifier=".cs")


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.int32, torch.float16, torch.int8], ids=str
)
def test_streaming_stores_at_any_alignment_and_length(dtype):
    x = torch.arange(256.0) % 100 + 1
    for first in (0, 2, 4, 64):
        for count in (0, 5, 64, 203, 256):
            y, wanted = torch.zeros(2, 384, dtype=dtype)
            wanted[first : first + count] = x[:count]
            run(_stream, (1,), x, y, first, count, 256)
            assert torch.equal(y, wanted)


def test_a_streaming_copy_onto_its_own_source():
    x = torch.arange(400.0)
    run(_stream, (1,), x, x, 16, 256, 256)
    assert x.tolist() == [*range(16), *range(256), *range(272, 400)]
