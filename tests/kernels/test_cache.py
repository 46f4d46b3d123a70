"""Edge cases of the cache writes and the block copies."""

import pytest
import torch

from flagops import ops
from flagops.errors import UnsupportedError
from flagops.kernels.cache.block_copy import copy_runs
from flagops.registry import OPS
from flagops.runtime.plan import Target

writes = pytest.mark.parametrize("name", ["reshape_and_cache", "reshape_and_cache_flash"])
copies = pytest.mark.parametrize("name", ["copy_blocks", "swap_blocks"])
HUGE = 131073  # blocks of [16, 8, 128]: the last starts at element 2**31


class Write:
    """The arguments of a cache write, and a reader that knows only the documented layouts."""

    def __init__(self, name, key, value, slots, cache="auto", blocks=2, new=torch.zeros):
        heads, size, device = *key.shape[1:], key.device
        dtype = key.dtype if cache == "auto" else torch.uint8
        self.name, self.packed, x = name, name == "reshape_and_cache", 16 // dtype.itemsize
        shapes = [(16, heads, size)] * 2
        if self.packed:
            shapes = [(heads, size // x, 16, x), (heads, size, 16)]
        self.caches = [new(blocks, *shape, dtype=dtype, device=device) for shape in shapes]
        slots, one = torch.as_tensor(slots, device=device), torch.ones((), device=device)
        self.arguments = [key, value, *self.caches, slots, cache, one, one]

    def run(self):
        getattr(ops, self.name)(*self.arguments)
        return self

    def slot(self, slot):
        blocks = [cache[slot // 16] for cache in self.caches]
        if self.packed:
            return blocks[0][:, :, slot % 16].flatten(1), blocks[1][:, :, slot % 16]
        return [block[slot % 16] for block in blocks]


def rows(device, tokens=4, heads=3, size=64):
    values = torch.rand(2, tokens, heads, size, generator=torch.Generator().manual_seed(0)) + 1
    return values.to(device, torch.bfloat16)


@writes
def test_padding_slots_write_nothing(name, device):
    key, value = rows(device)
    write = Write(name, key, value, [5, -1]).run()
    assert all(map(torch.equal, write.slot(5), (key[0], value[0])))
    assert [cache.count_nonzero().item() for cache in write.caches] == [3 * 64] * 2


@writes
def test_keys_and_values_split_from_one_projection(name, device):
    qkv = rows(device, 3, 48, 128)[0]
    _, key, value = qkv.split([32, 8, 8], dim=1)
    write = Write(name, key, value, [17, 0, 31]).run()
    for token, slot in enumerate([17, 0, 31]):
        assert all(map(torch.equal, write.slot(slot), (key[token], value[token])))


@writes
@pytest.mark.parametrize(
    ("cache", "dtype", "largest"),
    [("fp8", torch.float8_e4m3fn, 448), ("fp8_e5m2", torch.float8_e5m2, 57344)],
)
def test_fp8_saturates(name, cache, dtype, largest, device):
    key = rows(device, size=96)[0]
    key[0, 0, :5] = torch.tensor([largest * 2.2, largest * -2.2, 0, torch.inf, torch.nan])
    for stored in Write(name, key, key, [3], cache).run().slot(3):
        *finite, last = stored.view(dtype)[0, :5].float().tolist()
        assert finite == [largest, -largest, 0, largest] and last != last


@writes
def test_last_slot_of_a_cache_past_32_bit_offsets(name, device):
    key = torch.full((1, 8, 128), 1.5, dtype=torch.bfloat16, device=device)
    slots = torch.tensor([HUGE * 16 - 1], dtype=torch.int32)
    write = Write(name, key, -key, slots, "fp8_e5m2", HUGE, torch.empty).run()
    stored = [
        x.view(torch.float8_e5m2).float().unique().tolist() for x in write.slot(HUGE * 16 - 1)
    ]
    assert stored == [[1.5], [-1.5]]


@writes
def test_slot_past_the_end(name, refused):
    arguments = Write(name, *rows("cpu"), [0, 32]).arguments
    refused(name, arguments, "slot_mapping: expected values below 32, got 32")


@writes
def test_slot_past_the_end_after_a_good_call(name, refused):
    write = Write(name, *rows("cpu"), [0, 1]).run().run()
    write.arguments[4].copy_(torch.tensor([2, 2**40]))
    refused(name, write.arguments, f"slot_mapping: expected values below 32, got {2**40}")


@writes
def test_more_slots_than_keys(name, device, refused):
    refused(name, Write(name, *rows(device), range(5)).arguments, "slot_mapping: .*at most 4")


@writes
@pytest.mark.parametrize(
    ("stored", "claimed", "message"),
    [
        ("auto", "int4", "kv_cache_dtype: expected auto, fp8.*got 'int4'"),
        ("auto", "fp8", "key_cache: expected dtype uint8 or float8_e4m3fn, got bfloat16"),
        ("fp8", "auto", "key_cache: expected dtype bfloat16, got uint8"),
    ],
)
def test_wrong_cache_type(name, stored, claimed, message, device, refused):
    arguments = Write(name, *rows(device), [0], stored).arguments
    arguments[5] = claimed
    refused(name, arguments, message)


@writes
def test_cache_of_another_head_size(name, device, refused):
    arguments = Write(name, *rows(device), [0]).arguments
    arguments[:2] = rows(device, size=32)
    refused(name, arguments, "key_cache: expected .*32")


@writes
def test_each_head_is_divided_by_its_own_scale(name):
    sixes = torch.full((1, 3, 64), 6.0)
    write = Write(name, sixes, sixes, [5], "fp8")
    write.arguments[6:] = torch.tensor([1.0, 2, 3]), torch.tensor([6.0])
    key, value = (x.view(torch.float8_e4m3fn).float() for x in write.run().slot(5))
    assert key.tolist() == [[6] * 64, [3] * 64, [2] * 64]
    assert value.tolist() == [[1] * 64] * 3


@writes
def test_scales_of_another_count(name, refused):
    arguments = Write(name, *rows("cpu"), [0], "fp8").arguments
    arguments[6] = torch.ones(2)
    refused(name, arguments, "k_scale: expected one element, or one for each of 3 heads")


@writes
@pytest.mark.parametrize(("arch", "cache"), [("sm_80", "fp8"), ("gfx942", "fp8_e5m2")])
def test_gpu_without_the_fp8_format_is_refused_before_compiling(name, arch, cache):
    arguments = Write(name, *rows("meta"), [0], cache).arguments
    with pytest.raises(UnsupportedError, match=f"fp8 .*{arch}"):
        OPS[name].runner.launches(arguments, Target(arch, True, 108))


def numbered(blocks, device="cpu", first=0):
    numbers = torch.arange(first, first + blocks, dtype=torch.bfloat16, device=device)
    return numbers[:, None, None].repeat(1, 16, 192)


def numbers(cache):
    assert (cache == cache[:, :1, :1]).all()
    return cache[:, 0, 0].tolist()


def within(name, cache, pairs):
    """The arguments that copy `pairs` inside one cache."""
    mapping = torch.as_tensor(pairs, device=cache.device)
    return ([cache], [], mapping) if name == "copy_blocks" else (cache, cache, mapping)


@copies
def test_one_source_to_many_and_a_block_to_itself(name, device):
    cache = numbered(5, device)
    getattr(ops, name)(*within(name, cache, [[1, 0], [1, 4], [2, 2]]))
    assert numbers(cache) == [1, 1, 2, 3, 1]


@copies
@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([[0, 1], [1, 2]], "block 1 as source and destination"),
        ([[0, 1], [1, 0]], "block 0 as source and destination"),
        ([[0, 2], [1, 2]], "block 2 twice"),
        ([[0, 1], [2, 4]], r"blocks in \[0, 4\), got 4"),
        ([[0, 1], [4, 2]], r"blocks in \[0, 4\), got 4"),
        ([[0, 1], [-1, 2]], r"blocks in \[0, 4\), got -1"),
    ],
)
def test_wrong_block_mapping(name, pairs, message, refused):
    refused(name, within(name, numbered(4), pairs), f"block_mapping: .*{message}")


@copies
def test_last_block_past_32_bit_offsets(name, device):
    cache = torch.empty(HUGE, 16, 8, 128, dtype=torch.uint8, device=device)
    cache[0], cache[1], cache[-1] = 7, 0, 0
    for pair in ([0, HUGE - 1], [HUGE - 1, 1]):
        getattr(ops, name)(*within(name, cache, torch.tensor([pair], dtype=torch.int32)))
    assert (cache[-1] == 7).all() and (cache[1] == 7).all()


def test_copy_blocks_across_layers_of_different_layouts(device):
    caches = [numbered(3, device), numbered(3, device).float(), numbered(3, device)[:, :5]]
    ops.copy_blocks(caches, [], torch.tensor([[2, 0]], device=device))
    assert [numbers(cache) for cache in caches] == [[2, 1, 2]] * 3


def test_copy_blocks_refuses_layers_that_disagree(refused):
    mapping, short = torch.tensor([[0, 1]]), numbered(2)
    refused("copy_blocks", ([numbered(3)], [short], mapping), r"value_caches\[0\]: expected 3")
    refused("copy_blocks", ([short, short], [short], mapping), "value_caches: expected 2 tensors")


def test_swap_blocks_between_caches_may_reuse_block_numbers(device):
    src, dst = numbered(3, device), numbered(3, device, first=10)
    ops.swap_blocks(src, dst, torch.tensor([[0, 1], [1, 0]], device=device))
    assert (numbers(src), numbers(dst)) == ([0, 1, 2], [1, 0, 12])


def test_swap_blocks_between_devices_copies_runs():
    src, dst = numbered(6), numbered(6, first=10)
    copy_runs(src, dst, torch.tensor([[5, 0], [1, 3], [0, 2], [2, 5]]))
    assert numbers(dst) == [5, 11, 0, 1, 14, 2]
    with pytest.raises(ValueError, match="got 6"):
        copy_runs(src, dst, torch.tensor([[0, 1], [6, 0]]))
    assert numbers(dst) == [5, 11, 0, 1, 14, 2]


@pytest.mark.gpu
def test_swap_blocks_to_the_host_and_back(device):
    gpu, host = numbered(3, device), numbered(3, first=10).pin_memory()
    ops.swap_blocks(gpu, host, torch.tensor([[2, 0]]))
    ops.swap_blocks(host, gpu, torch.tensor([[0, 1], [2, 0]]))
    torch.cuda.synchronize(device)
    assert (numbers(gpu), numbers(host)) == ([12, 2, 2], [2, 11, 12])


@pytest.mark.parametrize(
    ("wide_order", "narrow_order"),
    [
        ((0, 1, 3, 2, 4), (0, 1, 3, 2, 4)),  # heads first
        ((1, 0, 2, 3, 4), (0, 1, 3, 2, 4)),  # keys apart from values
        ((0, 1, 2, 3, 4), (4, 3, 2, 1, 0)),
    ],
)
def test_convert_fp8_takes_a_cache_in_any_order(device, wide_order, narrow_order):
    def stored(order, dtype):
        return torch.empty_permuted((4, 2, 5, 3, 32), order, dtype=dtype, device=device)

    wide, back = (stored(wide_order, torch.float32).normal_() for _ in range(2))
    narrow, wanted = stored(narrow_order, torch.uint8), (wide * 2).to(torch.float8_e4m3fn)
    ops.convert_fp8(narrow, wide, 0.5, "fp8")
    ops.convert_fp8(back, narrow, 0.5, "fp8")
    assert torch.equal(narrow, wanted.view(torch.uint8)) and torch.equal(back, wanted.float() / 2)


def engine_views(memory, transposed):
    """The keys and values in vLLM's [blocks, heads, block_size, 2 * head_size]."""
    blocks, heads, size, width = memory.shape
    if not transposed:
        return memory.transpose(1, 2).split(width // 2, -1)
    keys, values = memory.view(blocks, heads, 2, -1).unbind(2)
    keys, values = keys.unflatten(2, (-1, size)), values.unflatten(2, (size, -1))
    return keys.permute(0, 3, 1, 2), values.transpose(1, 2)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_copy_slots_moves_any_bits_within_one_allocation(device, dtype, transposed):
    bits = torch.int16 if dtype == torch.bfloat16 else torch.int8
    memory = torch.randint(2**16, (3, 3, 32, 128), generator=torch.Generator().manual_seed(0))
    memory = memory.to(device, bits)
    wanted = memory.clone()
    for cache in engine_views(wanted, transposed):
        cache[0, 0] = cache[1, 8] = cache[2, 31]
    sources = torch.tensor([95, -1, 7, 95], dtype=torch.int32, device=device)
    destinations = torch.tensor([0, 3, -1, 40], device=device)
    ops.copy_slots(*engine_views(memory.view(dtype), transposed), sources, destinations)
    assert torch.equal(memory, wanted)


@pytest.mark.parametrize(
    ("sources", "destinations", "message"),
    [
        ([0, 32], [1, 2], "src_slots.*below 32, got 32"),
        ([0, 1], [2, 32], "dst_slots.*below 32, got 32"),
        ([0, 1], [2], "dst_slots.*shape"),
    ],
)
def test_copy_slots_refuses_wrong_slots(sources, destinations, message, refused):
    caches = torch.rand(2, 2, 16, 3, 64).bfloat16()
    refused("copy_slots", [*caches, torch.tensor(sources), torch.tensor(destinations)], message)


@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("size", [64, 40])  # rows that fill whole cache lines, and rows that don't
def test_a_write_past_the_caches_is_the_same(cache, size, device, monkeypatch):
    monkeypatch.setattr("flagops.kernels.cache.write._STREAMED_BYTES", 0)
    runner = OPS["reshape_and_cache_flash"].runner
    runner.forget()
    key, value = rows(device, size=size)
    write = Write("reshape_and_cache_flash", key, value, [5, 6, -1, 31], cache).run()
    runner.forget()
    for x, written in zip((key, value), write.caches, strict=True):
        stored = x if cache == "auto" else x.to(torch.float8_e4m3fn).view(torch.uint8)
        wanted = torch.zeros_like(written).flatten(0, 1)
        wanted[[5, 6, 31]] = stored[[0, 1, 3]]
        assert torch.equal(written.flatten(0, 1), wanted)


@writes
def test_the_last_token_wins_a_repeated_slot(name, tiles):
    key, value = torch.randn(2, 40, 2, 16)
    slots = torch.randint(-1, 12, (40,), generator=torch.Generator().manual_seed(0))
    write = Write(name, key, value, slots).run()
    for slot, token in {
        slot: token for token, slot in enumerate(slots.tolist()) if slot >= 0
    }.items():
        assert all(map(torch.equal, write.slot(slot), (key[token], value[token])))


def test_slots_that_a_copy_or_a_shift_would_race_for_are_refused(refused):
    keys, values = torch.randn(2, 2, 16, 2, 8)
    for *slots, message in [
        ([1, 2, 3], [0, 1, 2], "slot 1 as source and destination"),
        ([1, 2, 3], [7, -1, 7], "slot 7 twice"),
    ]:
        refused("copy_slots", (keys, values, *map(torch.tensor, slots)), message)
    turned = torch.tensor([5, -1, -1, 5]), torch.ones(4, dtype=torch.int64), torch.ones(4)
    refused("rotary_shift", (keys, *turned, True), "slot 5 twice")
    wanted = keys[0, [1, 1, 1, 3]]
    ops.copy_slots(keys, values, torch.tensor([1, 1, -1, 3, 0]), torch.tensor([0, 2, 0, 3, -1]))
    assert torch.equal(keys[0, :4], wanted)
