"""The KV cache's drift, the memory of forks, and the time of bookkeeping and of a context shift."""

import random
import statistics

import torch

from flagops.bench import timing
from flagops.kv import Batch, KVCache, Rope, context_shift
from flagops.runtime import hardware

LAYERS, HEADS, HEAD_SIZE = 30, 3, 64  # SmolLM2-135M
ROPE = Rope.from_base(100000.0, HEAD_SIZE)
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)


def encoded(raw: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    angles = positions[:, None, None].double() * ROPE.inv_freq.double()
    turned = torch.complex(*raw.double().chunk(2, -1)) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], -1).float()


def drift(dtype: torch.dtype, shifts: int) -> float:
    """The mean error of a key as a share of its length, each shift being applied at once."""
    cache = KVCache(1, HEADS, HEAD_SIZE, 16, dtype=dtype, rope=ROPE)
    raw, deltas = torch.randn(1, 256, HEADS, HEAD_SIZE), random.Random(0)
    keys = encoded(raw, torch.arange(256)).to(dtype if dtype.itemsize > 1 else torch.float32)
    cache.append(0, keys, keys)
    for _ in range(shifts):
        cache.seq_add(0, -1, -1, deltas.randint(1, 256))
        cache.update()
    positions, keys, _ = cache.read(0)
    error = (keys.float() - encoded(raw, positions)).norm(dim=-1) / raw.norm(dim=-1)
    return error.mean().item()


def prompted(tokens: int = 4096) -> tuple[KVCache, torch.Tensor]:
    cache = KVCache(LAYERS, HEADS, HEAD_SIZE, 512, rope=ROPE)
    keys = torch.randn(LAYERS, tokens, HEADS, HEAD_SIZE)
    cache.append(0, keys, keys)
    return cache, keys


def forks() -> tuple[int, int, int]:
    cache, _ = prompted()
    one = cache.bytes_in_use
    for seq in range(1, 8):
        cache.seq_cp(0, seq)
    shared = cache.bytes_in_use
    cache.decode(Batch(list(range(8)) * 16), lambda ubatch: None)
    return one, shared, cache.bytes_in_use


def step_seconds(seqs: int, length: int, hole: int) -> float:
    cache = KVCache(LAYERS, HEADS, HEAD_SIZE, seqs * (length // 16 + 16), rope=ROPE)
    for seq in range(seqs):
        cache.decode(Batch([seq] * length), lambda ubatch: None)
        cache.seq_rm(seq, 4, 4 + hole)
    stopwatch = timing.eager(lambda: cache.decode(Batch(range(seqs)), lambda ubatch: None))
    return statistics.median(stopwatch() for _ in range(200))


def shift_seconds() -> float:
    cache, keys = prompted()
    stopwatch = timing.eager(
        lambda: (context_shift(cache, 0, 4), cache.update()),
        lambda: (cache.clear(), cache.append(0, keys, keys)),
    )
    return statistics.median(stopwatch() for _ in range(9))


def main() -> None:
    torch.manual_seed(0)
    print(f"{hardware.name(timing.CPU)}, {torch.get_num_threads()} threads")
    print("\nMean error of a key after 0, 1 and 100 shifts")
    for dtype in DTYPES:
        print(f"  {dtype!s:20}", *(f"{drift(dtype, shifts):9.1e}" for shifts in (0, 1, 100)))
    one, shared, decoded = forks()
    print(f"\nA prompt of 4,096 tokens: {one / 2**20:.0f} MiB")
    print(f"Eight forks: {shared / one:.2f}x, and {decoded / one:.2f}x after 16 tokens each")
    print("\nBookkeeping per decode step, in microseconds, without and with a hole")
    for seqs, length in ((1, 1000), (1, 10000), (10, 1000), (100, 1000)):
        times = (f"{step_seconds(seqs, length, hole) * 1e6:7.0f}" for hole in (0, 1))
        print(f"  {seqs:3} x {length:6,} tokens", *times)
    print(f"\nContext shift and update of 4,096 tokens: {shift_seconds() * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
