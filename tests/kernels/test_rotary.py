"""Edge cases of the rotary ops, against rotation by complex numbers in float64."""

import math

import pytest
import torch

from flagops import ops
from flagops.cases.compare import TOLERANCES, bits
from flagops.registry import OPS

pairings = pytest.mark.parametrize("neox", [True, False], ids=["neox", "interleaved"])
INV_FREQ = 10000 ** -(torch.arange(32) / 32)


def turned(x, angles, neox):
    """`x` [..., heads, head_size] with its first 64 dimensions turned by `angles` [..., 32]."""
    x = x.cpu().double()
    first = torch.arange(32) if neox else torch.arange(0, 64, 2)
    second = first + (32 if neox else 1)
    z = torch.complex(x[..., first], x[..., second]) * (1j * angles.double()).exp().unsqueeze(-2)
    x[..., first], x[..., second] = z.real, z.imag
    return x


def assert_near(actual, wanted):
    relative, absolute = TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual.cpu().double(), wanted, rtol=relative, atol=absolute)


def normal(*shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


def embed(positions, query, key, head_size, neox):
    angles = torch.arange(128)[:, None] * INV_FREQ
    table = torch.cat([angles.cos(), angles.sin()], 1).to(query.device)
    ops.rotary_embedding(positions.to(query.device), query, key, head_size, table, neox)
    return angles[positions]


def shift(cache, slots, deltas, neox=True, inv_freq=INV_FREQ):
    indices = (torch.as_tensor(x, device=cache.device) for x in (slots, deltas))
    ops.rotary_shift(cache, *indices, inv_freq.to(cache.device), neox)


@pairings
def test_rotary_embedding_turns_part_of_each_head_split_from_qkv(neox, device):
    qkv = normal(3, 6144, device=device)
    before = qkv.clone().view(3, 48, 128)
    query, key, _ = qkv.split([4096, 1024, 1024], dim=1)
    angles = embed(torch.tensor([0, 127, 9]), query, key, 128, neox)
    heads = qkv.view(3, 48, 128)
    assert_near(heads[:, :40], turned(before[:, :40], angles, neox))
    assert torch.equal(heads[:, 40:], before[:, 40:])
    assert torch.equal(bits(heads[..., 64:]), bits(before[..., 64:]))


def test_rotary_embedding_on_the_tail_of_each_head(device):
    query = normal(3, 16, 192, device=device)
    before = query.clone()
    angles = embed(torch.tensor([5, 6, 7]), query[..., 128:], None, 64, False)
    assert_near(query[..., 128:], turned(before[..., 128:], angles, False))
    assert torch.equal(query[..., :128], before[..., :128])


def test_rotary_embedding_with_batched_int32_positions(device):
    query = normal(2, 3, 16, 64, device=device)
    before = query.clone()
    angles = embed(torch.arange(6, dtype=torch.int32).view(2, 3), query, None, 64, False)
    assert_near(query, turned(before, angles, False))


@pytest.mark.parametrize(
    ("positions", "head_size", "width", "message"),
    [
        ([0, 128], 64, 64, r"positions: expected values in \[0, 128\), got 128"),
        ([0, -1], 64, 64, r"positions: expected values in \[0, 128\), got -1"),
        ([0, 1, 2], 64, 64, r"query: expected shape \(3, "),
        ([0, 1], 48, 48, r"query: expected shape \(2, heads \* 48\)"),
        ([0, 1], 0, 64, "head_size: expected a positive size, got 0"),
        ([0, 1], 64, 66, "cos_sin_cache: expected an even width from 2 to 64, got 66"),
        ([0, 1], 64, 63, "cos_sin_cache: expected an even width from 2 to 64, got 63"),
    ],
)
def test_rotary_embedding_refuses(positions, head_size, width, message, refused):
    query, table = normal(2, 16 * 64), normal(128, width)
    arguments = (torch.tensor(positions), query, None, head_size, table, False)
    refused("rotary_embedding", arguments, message)


@pairings
def test_rotary_shift_does_not_reapply_yarn_scaling(neox, device):
    ramp = torch.linspace(0, 1, 32)
    inv_freq, amplitude = INV_FREQ * (1 - ramp + ramp / 4), 0.1 * math.log(4) + 1
    raw = normal(1, 16, 3, 64)
    at_100, at_60 = (amplitude * turned(raw, p * inv_freq.double(), neox) for p in (100, 60))
    cache = at_100.to(device, torch.float32)
    shift(cache, range(16), [-40] * 16, neox, inv_freq)
    assert_near(cache, at_60)
    assert_near(cache.norm(dim=-1), at_100.norm(dim=-1))


def test_rotary_shift_leaves_padding_and_zero_deltas_bit_for_bit(device):
    cache = normal(2, 16, 3, 64, device=device)
    cache[0, 3, 0, :3] = torch.tensor([torch.nan, torch.inf, -0.0])
    before = cache.clone()
    shift(cache, [3, -1, 20], [0, 7, 7])
    assert_near(cache[1, 4], turned(before[1, 4], 7 * INV_FREQ, True))
    before[1, 4] = cache[1, 4]
    assert torch.equal(bits(cache), bits(before))


def test_rotary_shift_on_a_head_major_cache(device):
    cache = normal(2, 3, 16, 64, device=device).transpose(1, 2)
    before = cache.clone()
    shift(cache, range(32), [3] * 32)
    assert_near(cache, turned(before, 3 * INV_FREQ, True))


def test_rotary_shift_saturates_in_the_last_fp8_block_past_32_bit_offsets(device):
    cache = torch.empty(131073, 16, 8, 128, dtype=torch.float8_e4m3fn, device=device)
    cache[-1] = torch.full((16, 8, 128), 448.0).to(cache.dtype)
    last, one = torch.tensor([[131073 * 16 - 1], [1]], dtype=torch.int32)
    shift(cache, last, one, inv_freq=torch.full((64,), math.pi / 4))
    # An eighth of a turn takes (448, 448) to (0, 634).
    assert cache[-1, -1].float().tolist() == [[0] * 64 + [448] * 64] * 8
    assert (cache[-1, :-1].float() == 448).all()


@pytest.mark.parametrize(
    ("slots", "deltas", "pairs", "message"),
    [
        ([0, 32], [1, 1], 32, "slots: expected values below 32, got 32"),
        ([0, 1], [1], 32, r"deltas: expected shape \(2,\), got \(1,\)"),
        ([0, 1], [1, 1], 33, "inv_freq: expected 1 to 32 frequencies, got 33"),
    ],
)
def test_rotary_shift_refuses(slots, deltas, pairs, message, refused):
    indices = torch.tensor(slots), torch.tensor(deltas)
    refused("rotary_shift", (normal(2, 16, 3, 64), *indices, torch.ones(pairs), True), message)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, torch.tensor([[0] * 5, [0] * 5, [4096] * 5]), r"values in \[0, 4096\), got 4096"),
        (0, torch.zeros(5, dtype=torch.int64), r"positions: expected shape \(3, tokens\)"),
        (4, 0, "head_size: expected a positive size, got 0"),
        (5, 130, "rotary_dim: expected an even size from 2 to 128, got 130"),
        (6, 16, r"counts that add up to 64, got \(16, 24, 23\)"),
    ],
)
def test_mrope_refuses_wrong_positions_and_sizes(place, value, message, sample, refused):
    arguments = list(sample(OPS["mrope"], device="cpu"))
    arguments[place] = value
    refused("mrope", arguments, message)
