"""The tensors in which each format stores one matrix of one expert."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from flagops.errors import UnsupportedError
from flagops.kernels.matmul.layout import GROUP
from flagops.kernels.matmul.packing import Quantised, pack_floats
from flagops.vllm.linear.formats import words

ALL = 0
FP8, WORD = torch.float8_e4m3fn, torch.int32


class StoredTensor(NamedTuple):
    name: str
    dtype: torch.dtype = torch.float32  # which stands for any wide float
    outputs: int = 1  # how many an element covers, or ALL
    inputs: int = 1
    is_turned: bool = False  # [inputs, outputs]
    decode: Callable[[Tensor], Tensor] | None = None  # of [outputs, inputs]

    def shape(self, outputs: int, inputs: int) -> tuple[int, ...]:
        sizes = -(-outputs // (self.outputs or outputs)), -(-inputs // (self.inputs or inputs))
        return sizes[::-1] if self.is_turned else sizes

    def by_output(self, tensor: Tensor, outputs: int, inputs: int) -> Tensor:
        tensor = tensor.T if self.is_turned else tensor
        tensor = self.decode(tensor) if self.decode else tensor
        if self.dtype != WORD and self.outputs != 1:
            tensor = tensor.repeat_interleave(self.outputs or outputs, 0)
        return tensor[:outputs, :inputs]


class Layout(NamedTuple):
    codes: StoredTensor
    scales: StoredTensor
    zeros: StoredTensor | None = None
    factor: StoredTensor | None = None  # of the whole matrix
    bits: int = 0  # of integer codes

    def pack(self, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Quantised:
        size = self.scales.inputs or -1
        if not self.bits:
            return pack_floats(codes, scales, size)
        return words.packed(codes, scales, zeros, self.bits, size)


def _group(size: int | None) -> int:
    if size is None or size == -1:
        return ALL
    if size < 1 or size % GROUP:
        raise UnsupportedError(f"group_size: expected a multiple of {GROUP}, or -1, got {size}")
    return size


def _per_word(bits: int) -> int:
    if bits not in (4, 8):
        raise UnsupportedError(f"bits: expected 4 or 8, got {bits}")
    return 32 // bits


def fp8(scales: str, outputs: int = ALL, inputs: int | None = None) -> Layout:
    return Layout(
        StoredTensor("weight", FP8), StoredTensor(scales, outputs=outputs, inputs=_group(inputs))
    )


def mxfp4(codes: str) -> Layout:
    return Layout(
        StoredTensor(codes, torch.uint8, 1, 2), StoredTensor("weight_scale", torch.uint8, 1, 32)
    )


def nvfp4(codes: str, factor: str, divides: bool) -> Layout:
    whole = StoredTensor(
        factor, outputs=ALL, inputs=ALL, decode=torch.reciprocal if divides else None
    )
    return Layout(
        StoredTensor(codes, torch.uint8, 1, 2),
        StoredTensor("weight_scale", FP8, 1, 16),
        None,
        whole,
    )


def _from_awq(tensor: Tensor) -> Tensor:
    """A word has its four even outputs first."""
    runs = words.unpack_words(tensor, 4, 0).unflatten(0, (-1, 2, 4))
    return runs.transpose(1, 2).flatten(0, 2)


def awq(bits: int, size: int, has_zeros: bool) -> Layout:
    if bits != 4:
        raise UnsupportedError(f"bits: expected 4 in AWQ's packing, got {bits}")
    codes = StoredTensor("qweight", WORD, 8, 1, True, _from_awq)
    scales = StoredTensor("scales", inputs=_group(size), is_turned=True)
    zeros = codes._replace(name="qzeros", inputs=scales.inputs)
    return Layout(codes, scales, zeros if has_zeros else None, bits=4)


def gptq(bits: int, size: int, has_zeros: bool, is_first_format: bool = True) -> Layout:
    def from_zeros(tensor: Tensor) -> Tensor:
        return words.gptq_zeros(tensor.T, bits, is_first_format).T

    from_codes = functools.partial(words.unpack_words, bits=bits, axis=1)
    codes = StoredTensor("qweight", WORD, 1, _per_word(bits), True, from_codes)
    scales = StoredTensor("scales", inputs=_group(size), is_turned=True)
    zeros = StoredTensor("qzeros", WORD, codes.inputs, scales.inputs, True, from_zeros)
    return Layout(codes, scales, zeros if has_zeros else None, bits=bits)


def compressed_words(bits: int, outputs: int, size: int | None, has_zeros: bool) -> Layout:
    """compressed-tensors' pack-quantized."""
    from_zeros, from_codes = (
        functools.partial(words.unpack_words, bits=bits, axis=axis) for axis in (0, 1)
    )
    codes = StoredTensor("weight_packed", WORD, 1, _per_word(bits), decode=from_codes)
    scales = StoredTensor("weight_scale", outputs=outputs, inputs=_group(size))
    zeros = StoredTensor("weight_zero_point", WORD, codes.inputs, scales.inputs, decode=from_zeros)
    return Layout(codes, scales, zeros if has_zeros else None, bits=bits)


def int8(outputs: int, size: int | None) -> Layout:
    codes = StoredTensor("weight", torch.int8, decode=lambda x: x.view(torch.uint8) ^ 128)
    return Layout(codes, StoredTensor("weight_scale", outputs=outputs, inputs=_group(size)), bits=8)
