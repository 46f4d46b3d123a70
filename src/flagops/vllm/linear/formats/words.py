"""Checkpoints' packed integers, as the weights that `weight_only_linear` takes."""

import torch
from torch import Tensor

from flagops.kernels.matmul.layout import GROUP
from flagops.kernels.matmul.packing import Quantised, pack_codes


def unpack_words(words: Tensor, bits: int, axis: int) -> Tensor:
    """The unsigned codes of an int32 matrix, whose words each hold a run of `axis`, low first."""
    codes = words.movedim(axis, -1).contiguous().view(torch.uint8)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
    return codes.movedim(-1, axis)


def gptq_zeros(words: Tensor, bits: int, is_first_format: bool) -> Tensor:
    """[groups, outputs]. The first format took 1 from each code of a word at once, with borrows."""
    ones = 0x11111111 if bits == 4 else 0x01010101
    return unpack_words(words + ones * is_first_format, bits, 1)


def packed(codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, size: int) -> Quantised:
    """As `pack_codes`, but for unsigned codes of either width."""
    if bits == 8:
        codes = (codes ^ 128).view(torch.int8)
        zeros = None if zeros is None else (zeros ^ 128).view(torch.int8)
    if scales.dtype == torch.float32 and scales.equal(scales.half().float()):
        scales = scales.half()
    return pack_codes(codes, scales, zeros, bits, size)


def regrouped(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, groups: Tensor, size: int
) -> tuple[Quantised, Tensor]:
    """A weight whose input `i` is of group `groups[i]`, and the inputs in the order that it wants.

    Each group's inputs are put together, and filled up to whole runs with weights of zero. A run
    is `size` long where the kernel can take that, and otherwise as short as it can.
    """
    run = GROUP if size < 1 or size % GROUP else size
    counts = groups.bincount(minlength=scales.shape[1])
    runs = -(-counts // run)
    ascending, inputs = groups.long().sort(stable=True)
    filling = runs * run - counts
    places = torch.arange(len(groups)) + (filling.cumsum(0) - filling)[ascending]
    every = torch.arange(int(places[-1]) + 1)
    # A filler repeats the input before it, so it cannot widen the range of its run.
    order = inputs[torch.searchsorted(places, every, right=True) - 1]
    owners = torch.repeat_interleave(runs)
    scales, zeros = scales[:, owners], None if zeros is None else zeros[:, owners]
    codes = codes.index_select(1, order)
    fillers = every[~torch.isin(every, places)]
    codes[:, fillers] = 2 ** (bits - 1) if zeros is None else zeros[:, fillers // run]
    return packed(codes, scales, zeros, bits, run), order
