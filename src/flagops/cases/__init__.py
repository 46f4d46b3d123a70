"""How a family describes its ops to the tests, `check`, `bench` and `verify`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

Shape = Mapping[str, Any]  # keyword arguments of `Cases.make`
Arguments = tuple[Any, ...]
LAYOUTS = ("contiguous", "padded", "strided")


@dataclass(frozen=True)
class Model:
    vocab: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    layers: int


MODELS = {
    "SmolLM2-135M": Model(49152, 576, 1536, 9, 3, 64, 30),
    "Llama-3-8B": Model(128256, 4096, 14336, 32, 8, 128, 32),
    "Qwen3-8B": Model(151936, 4096, 12288, 32, 8, 128, 36),
    # Its attention is latent: these are the rotary part's heads.
    "DeepSeek-V3": Model(129280, 7168, 18432, 128, 1, 64, 61),
}


def at_sizes(
    shape: Callable[[Model], Shape], sizes: Mapping[str, Sequence[int]], note: str = ""
) -> dict[str, Shape]:
    """Benchmark shapes: for each named model, `shape(model)` at each number of tokens."""
    return {
        f"{name}{note and ' ' + note}, {tokens} token{'s' * (tokens != 1)}": {
            "tokens": tokens,
            **shape(MODELS[name]),
        }
        for name, counts in sizes.items()
        for tokens in counts
    }


def tensors_in(arguments: Sequence[Any]) -> list[torch.Tensor]:
    flat = (item for value in arguments for item in (value if isinstance(value, list) else [value]))
    return [item for item in flat if isinstance(item, torch.Tensor)]


def each_tensor_once(*arguments: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(arguments))


@dataclass(frozen=True)
class Cases:
    """Every function here but `make` takes the op's arguments."""

    # (inputs, **shape) -> arguments. The `tokens` of a shape is its batch-like size, and may be 0.
    make: Callable[..., Arguments]
    accuracy: Sequence[Shape]  # small and awkward; the first is the plainest
    benchmark: Mapping[str, Shape]  # by label; the first is the one that --quick runs
    ranges: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # for property tests
    traffic: Callable[..., int] = each_tensor_once  # the fewest bytes that must be read and written
    exact: bool = False  # results match bit for bit
    # Results are sums whose weights a GPU's dot rounds to the narrow dtype. Terms cancel, so the
    # error is relative to the largest result of the row.
    averages: bool = False
    # {argument name: index} for outputs of which the op writes only a part.
    touched: Callable[..., Mapping[str, Any]] | None = None
    # (*arguments, ties) -> {argument name: mask} of results that rounding, or with `ties` another
    # tie rule, may change by more than the tolerance.
    undecided: Callable[..., Mapping[str, torch.Tensor]] | None = None
    streams: bool = True  # bound by memory, so a GPU should use 128-bit loads


class Inputs:
    """Seeded tensors in a chosen memory layout. On the meta device they hold no values."""

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device | str = "cpu",
        layout: str = "contiguous",
        seed: int = 0,
    ) -> None:
        self.dtype = dtype
        self.device = torch.device(device)
        self.layout = layout
        self._source = "meta" if self.device.type == "meta" else "cpu"
        self._generator = torch.Generator().manual_seed(seed)

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        """On the device; "padded" leaves gaps between rows, "strided" between elements too."""
        if self.layout == "contiguous" or not tensor.ndim:
            return tensor.to(self.device)
        step = 2 if self.layout == "strided" else 1
        *outer, last = tensor.shape
        room = torch.ones(*outer, last * step + 5, device=self.device).to(tensor.dtype)
        return room[..., 3 : 3 + last * step : step].copy_(tensor)

    def _draw(self, sample: Callable[..., torch.Tensor], shape: Sequence[int]) -> torch.Tensor:
        """Large tensors repeat a pool of prime length: drawing gigabytes takes too long."""
        pool, count = 1_000_003, torch.Size(shape).numel()
        if self._source == "meta":
            return torch.empty(shape, device="meta")
        values = sample(min(count, pool), generator=self._generator)
        if count > pool:
            values = values.to(self.device).repeat(count // pool + 1)[:count]
        return values.view(shape)

    def normal(
        self, *shape: int, std: float = 1.0, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        return self.place(self._draw(torch.randn, shape).mul_(std).to(dtype or self.dtype))

    def uniform(self, low: float, high: float, *shape: int) -> torch.Tensor:
        return self.place(self._draw(torch.rand, shape) * (high - low) + low)

    def flags(self, share: float, *shape: int) -> torch.Tensor:
        return self.place(self._draw(torch.rand, shape) < share)

    def integers(
        self, low: int, end: int, *shape: int, dtype: torch.dtype = torch.int64
    ) -> torch.Tensor:
        return self.place(
            (self._draw(torch.rand, shape).double() * (end - low) + low).floor().to(dtype)
        )

    def distinct(self, end: int, count: int) -> torch.Tensor:
        """`count` different numbers below `end`, still on the host, to be shaped and placed."""
        if self._source == "meta":
            return torch.empty(count, dtype=torch.int64, device="meta")
        return torch.randperm(end, generator=self._generator)[:count]

    def slots(
        self, count: int, blocks: int, block_size: int, padding: bool = False
    ) -> torch.Tensor:
        """Slots that fill scattered blocks in order, as in a prefill; each third may be padding."""
        pages = self.distinct(blocks, -(-count // block_size))
        offsets = torch.arange(block_size, device=self._source)
        slots = (pages[:, None] * block_size + offsets).flatten()[:count]
        if padding:
            slots[1::3] = -1
        return self.place(slots)

    def output(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.place(torch.ones(shape, dtype=dtype or self.dtype, device=self.device))

    def scalar(self, value: float) -> torch.Tensor:
        return torch.tensor(value, device=self.device)


def slot_index(slots: torch.Tensor, block_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The blocks and offsets of the slots that are not padding."""
    real = slots[slots >= 0].long()
    return real // block_size, real % block_size
