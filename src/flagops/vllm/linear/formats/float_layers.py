"""A linear layer whose checkpoint has floats of 8 or 4 bits, whichever tool named its tensors.

vLLM's own readers give the parts of a fused layer one scale, and so change their weights.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor import parameter
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers import linear
from vllm.platforms import PlatformEnum

from flagops.errors import FileFormatError, UnsupportedError
from flagops.kernels.matmul.layout import GROUP
from flagops.kernels.matmul.packing import has_nan, pack_floats
from flagops.runtime.spec import FLOATS, dtype_name
from flagops.vllm import installed
from flagops.vllm.linear import quantised

E4M3, EXPONENT = torch.float8_e4m3fn, torch.float8_e8m0fnu
TENSOR, CHANNEL = (-1, -1), (1, -1)


class FloatFormat(NamedTuple):
    """How a checkpoint holds a layer."""

    block: tuple[int, int]  # the outputs and inputs that share a scale; -1 is all of them
    codes: str = "weight"
    scales: str = "weight_scale"
    scale_dtype: torch.dtype = torch.float32  # under any other, the codes are pairs of E2M1
    factor: str = ""  # a second scale, for the whole tensor
    divides: bool = False  # and whether it is a divisor
    is_w8a8: bool = False
    input_scale: str = ""  # without it, each token gets its own

    @property
    def is_fp8(self) -> bool:
        return self.scale_dtype == torch.float32

    @property
    def rounds(self) -> bool:
        """Otherwise inputs stay exact, whatever a GPU would round them to."""
        return self.is_w8a8 and self.block in (TENSOR, CHANNEL)

    @property
    def op(self) -> str:
        return "scaled_mm" if self.rounds else "weight_only_linear"

    def is_better_in_vllm(self) -> bool:
        if installed.has_our_platform():
            return False
        is_bfloat16 = get_current_vllm_config().model_config.dtype == torch.bfloat16
        if self.scale_dtype == torch.uint8:
            theirs = kernels._POSSIBLE_MXFP4_KERNELS.get(PlatformEnum.CPU, [])  # noqa: SLF001
            return is_bfloat16 and any(kernel.is_supported()[0] for kernel in theirs)
        fits = self.block in (TENSOR, CHANNEL) or (self.block[0] % 32, self.block[1]) == (0, 128)
        is_there = (self.is_w8a8 and self.block != CHANNEL) or installed.is_among(">=0.36")
        return self.is_fp8 and is_bfloat16 and fits and is_there and installed.has_amx_kernels()


MXFP4 = FloatFormat((1, 32), "weight_packed", scale_dtype=torch.uint8)
NVFP4 = FloatFormat((1, 16), scale_dtype=E4M3)


def _count(size: int, block: int) -> int:
    return 1 if block == -1 else -(-size // block)


@linear.register_weight_loader_v2_supported_method
class FlagopsFloatMethod(linear.LinearMethodBase):
    """It also serves as a scheme of compressed-tensors."""

    def __init__(self, stored: FloatFormat, name: str) -> None:
        self.stored, self.name = stored, name
        self.rows: dict[Any, int] = {}  # of the checkpoint's codes, by vLLM's name for the part

    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    def _own_block(self, sizes: list[int], is_cut: bool) -> tuple[int, int]:
        """The largest that no part of the layer, and no rank's share, begins in the middle of."""
        stored = self.stored
        rows, columns = stored.block
        if rows != -1:
            rows = math.gcd(rows, *(sizes if is_cut else sizes[:-1]))
        if columns != -1 and self.inputs < self.all_inputs:
            columns = math.gcd(columns, self.inputs)
        if stored.is_fp8 and stored.block[1] != -1 and stored.block[1] % GROUP:
            raise UnsupportedError(
                f"{self.name}.{stored.scales}: expected blocks of a multiple of {GROUP} inputs, "
                f"got {list(stored.block)}"
            )
        least = GROUP if stored.is_fp8 else stored.block[1]
        if (columns != -1 and columns % least) or (not stored.is_fp8 and self.inputs % 2):
            raise UnsupportedError(
                f"{self.name}.{stored.codes}: expected a multiple of {least} inputs on each rank, "
                f"got {self.inputs}"
            )
        return rows, columns

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra: Any,
    ) -> None:
        stored, sizes, self.dtype = self.stored, output_partition_sizes, params_dtype
        self.inputs, self.all_inputs, outputs = input_size_per_partition, input_size, sum(sizes)
        rows, columns = self.block = self._own_block(sizes, outputs < output_size)
        layer.logical_widths, layer.input_size_per_partition = sizes, self.inputs
        layer.weight_block_size = [rows, columns] if stored.is_fp8 and columns != -1 else None

        def add(name: str, kind: type, data: Tensor, **axes: int) -> None:
            loader = self._loader(layer, name, extra["weight_loader"])
            layer.register_parameter(name, kind(data=data, weight_loader=loader, **axes))

        both, by_part = {"output_dim": 0, "input_dim": 1}, parameter.PerTensorScaleParameter
        dtype, per_byte = (E4M3, 1) if stored.is_fp8 else (torch.uint8, 2)
        codes = torch.zeros(outputs, self.inputs // per_byte, dtype=dtype)
        add(stored.codes, parameter.ModelWeightParameter, codes, **both)
        shape = _count(outputs, rows), _count(self.inputs, columns)
        scales = torch.zeros(shape, dtype=stored.scale_dtype)
        if stored.block == TENSOR:
            add(stored.scales, by_part, torch.ones(len(sizes), dtype=torch.float32))
        elif stored.block == CHANNEL:
            add(stored.scales, parameter.ChannelQuantScaleParameter, scales, output_dim=0)
        elif stored.is_fp8:
            add(stored.scales, parameter.BlockQuantScaleParameter, scales, **both)
        else:
            add(stored.scales, parameter.GroupQuantScaleParameter, scales, **both)
        if stored.factor:
            add(stored.factor, by_part, torch.ones(len(sizes), dtype=torch.float32))
            getattr(layer, stored.factor).dummy_weight_value = 1e5 if stored.divides else 1e-5
        if stored.input_scale:  # one that is not needed has no elements, so it may be absent too
            count = len(sizes) * stored.rounds
            add(stored.input_scale, by_part, torch.ones(count, dtype=torch.float32))

    def _loader(self, layer: Any, name: str, original: Any) -> Callable[..., None]:
        """A reload tries it before writing. It is a method, or vLLM would never free the layer."""
        is_bound = getattr(original, "__self__", None) is layer
        load = original.__func__ if is_bound else lambda _, *given, **k: original(*given, **k)

        def checking(layer: Any, param: Any, loaded_weight: Tensor, *part: Any, **k: Any) -> None:
            if not param.numel():
                return
            key = next(iter((*part, *k.values())), None)
            tensor = self._checked(name, param, loaded_weight, key)
            try:
                load(layer, param, tensor, *part, **k)
            except (AssertionError, IndexError, RuntimeError) as error:
                raise FileFormatError(
                    f"{self.name}.{name}: expected a shape that suits {layer.logical_widths} "
                    f"outputs on each rank, got {tuple(loaded_weight.shape)}"
                ) from error
            if name == self.stored.codes:
                self.rows[key] = len(tensor)

        return MethodType(checking, layer)

    def _checked(self, name: str, param: Any, x: Tensor, part: Any) -> Tensor:
        """The checkpoint's tensor as `param` holds it. vLLM would cast any, and cut a large one."""
        stored = self.stored

        def require(is_so: Any, wanted: str, got: Any) -> None:
            if not is_so:
                where = "" if part is None else f" (part {part})"
                raise FileFormatError(f"{self.name}.{name}{where}: expected {wanted}, got {got}")

        if name == stored.scales and x.dtype in (torch.uint8, EXPONENT):
            x = x.view(EXPONENT).float() if stored.is_fp8 else x.view(torch.uint8)
        dtypes = FLOATS if param.dtype in FLOATS else (param.dtype,)
        require(x.dtype in dtypes, " or ".join(map(dtype_name, dtypes)), dtype_name(x.dtype))
        given = tuple(x.shape)
        if name == stored.codes:
            width = self.all_inputs // (1 if stored.is_fp8 else 2)
            require(given[1:] == (width,), f"a matrix of {width} columns", f"shape {given}")
        elif name != stored.scales or stored.block == TENSOR:
            require(x.numel() == 1, "one number", f"shape {given}")
            x = x.reshape(1)
        else:
            x = torch.atleast_1d(x)
            x = x.reshape(len(x), -1)  # ModelOpt's have one axis, or four
            rows = _count(self.rows[part], stored.block[0]) if part in self.rows else x.shape[0]
            shape = rows, _count(self.all_inputs, stored.block[1])
            require(x.shape == shape, f"shape {shape} for blocks of {stored.block}", given)
            for axis, (theirs, own) in enumerate(zip(stored.block, self.block, strict=True)):
                x = x if theirs == own else x.repeat_interleave(theirs // own, axis)
        if name != stored.codes or stored.is_fp8:
            is_finite = x.isfinite().all() if x.dtype in FLOATS else not has_nan(x)
            require(is_finite, "finite numbers", "NaN or an infinity")
        if name == stored.input_scale or (name == stored.factor and stored.divides):
            require(x > 0, "a positive divisor", x.item())
        return x

    def process_weights_after_loading(self, layer: Any) -> None:
        stored = self.stored
        codes, scales = getattr(layer, stored.codes).data, getattr(layer, stored.scales).data
        each_output = functools.partial(quantised.each_output, layer)
        if stored.rounds:
            given = (
                getattr(layer, stored.input_scale).data.max().reshape(1)
                if stored.input_scale
                else None
            )
            quantised.hold_scaled(layer, codes, scales, given, None, is_symmetric=True)
        else:
            rows, columns = self.block
            if rows == -1:
                scales = each_output(scales)[:, None]
            elif rows > 1:
                scales = scales.repeat_interleave(rows, 0)[: len(codes)]
            factors = each_output(getattr(layer, stored.factor).data) if stored.factor else None
            if factors is not None and stored.divides:
                factors = 1 / factors
            weight = pack_floats(codes, scales, columns)
            quantised.hold(layer, weight, len(codes), output_scales=factors)
        quantised.release(layer, stored.codes, stored.scales, stored.factor)
        quantised.compile_for(layer, self.apply, self.inputs, self.dtype)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        multiply = quantised.multiply_scaled if self.stored.rounds else quantised.multiply
        return multiply(layer, x, bias)

    apply_weights = apply
