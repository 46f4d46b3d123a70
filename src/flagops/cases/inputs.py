"""Seeded tensors in awkward memory layouts."""

from collections.abc import Callable, Sequence

import torch

LAYOUTS = ("contiguous", "padded", "strided")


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
