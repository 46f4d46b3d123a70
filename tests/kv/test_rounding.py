"""What a cache's dtype costs: int8's rows, and keys that are turned again and again."""

import pytest
import torch
from kv_model import encoded

from flagops.kv import Batch, KVCache, Rope

ROPE = Rope.from_base(1e5, 64)


def error(actual, wanted):
    return ((actual.float() - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max()


def attend(cache, seqs, query, key, value):
    return cache.decode(Batch(seqs), lambda ubatch: ubatch.attend(0, query, key, value))


@pytest.mark.parametrize("size", [64, 80, 12])
def test_int8_spreads_an_outlier_and_takes_about_half_the_bytes(size):
    torch.manual_seed(0)
    data = torch.randn(2, 1, 40, 2, size)
    data[0, ..., 3] += 30
    cache, plain = (KVCache(1, 2, size, 4, dtype=x) for x in (torch.int8, torch.bfloat16))
    cache.append(0, *data)
    plain.append(0, *data.bfloat16())
    assert cache.bytes_in_use * 2 * size == plain.bytes_in_use * (size + 4)
    _, keys, values = cache.read(0)
    step = data[0].abs().amax(-1, keepdim=True) / 127
    unrotated = error((data[0] / step).round() * step, data[0])
    assert (
        error(keys, data[0]) < unrotated * (0.5 if size > 16 else 1)
        and error(values, data[1]) < 0.01
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("wild", [0.0, 1e-44, 3e38, -torch.inf, torch.nan])
def test_a_wild_token_gives_no_other_a_nan(wild, dtype):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 12, 2, 64).to(dtype)
    seqs, caches = (
        [0] * 6 + [1] * 6,
        [KVCache(1, 2, 64, 4, dtype=torch.int8, rope=ROPE) for _ in "ab"],
    )
    tame = attend(caches[0], seqs, query, key, value)
    key[3] = value[3] = key[4, :, 5] = value[4, :, 5] = torch.tensor(wild).to(dtype)
    result = attend(caches[1], seqs, query, key, value)
    assert torch.equal(result[:3], tame[:3]) and torch.equal(result[6:], tame[6:])
    caches[1].seq_add(0, 0, -1, 5)
    later = attend(caches[1], [0, 1], query[:2], key[:2], value[:2])
    assert not result.isnan().any() and not later.isnan().any()


@pytest.mark.parametrize("is_neox", [True, False])
def test_int8_keys_shift(is_neox):
    torch.manual_seed(0)
    rope, raw = Rope.from_base(1e4, 48, is_neox), torch.randn(1, 20, 2, 64)
    cache = KVCache(1, 2, 64, 4, dtype=torch.int8, rope=rope)
    cache.append(0, encoded(raw, range(20), rope), raw)
    cache.seq_add(0, 5, -1, 700)
    positions, keys, _ = cache.read(0)
    assert error(keys, encoded(raw, positions, rope)) < 0.015


@pytest.mark.parametrize("delta", [-1, -32])
@pytest.mark.parametrize(
    ("dtype", "most"), [(torch.bfloat16, 0.1), (torch.float16, 0.1 / 8)], ids=str
)
def test_a_thousand_turns(dtype, most, delta):
    torch.manual_seed(0)
    raw, cache = torch.randn(1, 32, 2, 64), KVCache(1, 2, 64, 2, dtype=dtype, rope=ROPE)
    cache.append(0, encoded(raw, range(32), ROPE).to(dtype), raw.to(dtype))
    cache.seq_add(0, 0, -1, -1000 * delta)
    for _ in range(1000):
        cache.update()
        cache.seq_add(0, 0, -1, delta)
    positions, keys, _ = cache.read(0)
    errors = (keys - encoded(raw, positions, ROPE)).norm(dim=3) / raw.norm(dim=3)
    assert positions[0] == 0 and errors.mean() < most
