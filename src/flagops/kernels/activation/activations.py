"""Activations, alone or gating the other half of a row. One kernel serves all of them."""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch.nn import functional

from flagops.kernels.common import check_not_negative, warps_for
from flagops.kernels.rows import as_rows, check_rows, load_tile, own_place, row_of, store_tile
from flagops.runtime.plan import Launch, Launches, Target, ceil_div
from flagops.runtime.spec import TensorSpec


@triton.jit
def times_sigmoid(x, of):
    return x / (1 + tl.exp2(of * -1.4426950408889634))


@triton.jit
def _silu(x, settings):
    return times_sigmoid(x, x)


@triton.jit
def gelu(x, settings):
    return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))


@triton.jit
def gelu_tanh(x, settings):
    """(1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for a negative u."""
    return times_sigmoid(x, x * (1.5957691216057308 + 0.07135481627260025 * x * x))


@triton.jit
def _gelu_quick(x, settings):
    return times_sigmoid(x, 1.702 * x)


@triton.jit
def _fatrelu(x, settings):
    return tl.where(x <= settings[0], 0.0, x)


@triton.jit
def _clamped_swish(x, settings):
    x = tl.where(x > settings[1], settings[1], x)
    return times_sigmoid(x, settings[0] * x)


@triton.jit
def clamped_up(x, settings):
    return tl.clamp(x, -settings[1], settings[1], propagate_nan=tl.PropagateNan.ALL) + settings[2]


@triton.jit
def _activation_kernel(
    out_ptr,  # [outer, inner, width], overwritten
    x_ptr,  # [outer, inner, width], or twice as wide with a GATE
    inner,
    width,
    settings,  # three floats for ACTIVATION; the clamped forms' are alpha, limit and beta
    out_strides,
    x_strides,
    ACTIVATION: tl.constexpr,
    GATE: tl.constexpr,  # what is activated: "all", the "first" or "second" half, or the "even"
    CLAMPED: tl.constexpr,  # the second half is clamped and shifted, as the odd values are
    BLOCK: tl.constexpr,
):
    """One program covers BLOCK results of a row."""
    row, start = own_place(width, BLOCK)
    first = row_of(x_ptr, x_strides, row, inner, width)
    if GATE == "all":
        result = ACTIVATION(load_tile(first, start, BLOCK), settings)
    elif GATE == "even":
        both = load_tile((first[0], x_strides[2], 2 * width), 2 * start, 2 * BLOCK)
        gate, up = tl.split(tl.reshape(both, (BLOCK, 2)))
        result = ACTIVATION(gate, settings) * clamped_up(up, settings)
    else:
        second = (first[0] + tl.cast(width, tl.int64) * x_strides[2], x_strides[2], width)
        a, b = load_tile(first, start, BLOCK), load_tile(second, start, BLOCK)
        if CLAMPED:
            b = clamped_up(b, settings)
        result = ACTIVATION(a, settings) * b if GATE == "first" else a * ACTIVATION(b, settings)
    store_tile(row_of(out_ptr, out_strides, row, inner, width), start, result)


def gated_shape(input: TensorSpec) -> tuple[int, ...]:
    """That of the result, where one half of a row gates the other."""
    *leading, width = check_rows(input)
    if width % 2:
        raise input.error("an even size of the last axis", width)
    return *leading, width // 2


def _launch(
    target: Target, out: TensorSpec, input: TensorSpec, activation: Any, gate: str, *settings: float
) -> Launch:
    *leading, width = check_rows(input) if gate == "all" else gated_shape(input)
    out.expect(input.dtype, *leading, width)
    target.allow_in_place(out, input)  # only without a gate can they be alike
    cpu = (512, 1024) if gate == "even" else (4096, 1024)  # split tiles are never cut short
    block = target.tile("BLOCK", cpu=cpu, gpu=(1024, 2048))
    return Launch(
        _activation_kernel,
        (out.numel // width * ceil_div(width, block),),
        work=3 * out.numel,
        num_warps=warps_for(target, block * out.dtype.itemsize),
        width=width,
        settings=(*settings, 0.0, 0.0, 0.0)[:3],
        ACTIVATION=activation,
        GATE=gate,
        CLAMPED=activation is _clamped_swish,
        BLOCK=block,
        **as_rows(out=out, x=input),
    )


def _without_settings(
    activation: Any, gate: str, target: Target, out: TensorSpec, input: TensorSpec
) -> Launches:
    yield _launch(target, out, input, activation, gate)


silu_and_mul = partial(_without_settings, _silu, "first")
mul_and_silu = partial(_without_settings, _silu, "second")
gelu_and_mul = partial(_without_settings, gelu, "first")
gelu_tanh_and_mul = partial(_without_settings, gelu_tanh, "first")
gelu_new = gelu_fast = partial(_without_settings, gelu_tanh, "all")  # two ways to write it
gelu_quick = partial(_without_settings, _gelu_quick, "all")


def fatrelu_and_mul(
    target: Target, out: TensorSpec, input: TensorSpec, threshold: float
) -> Launches:
    yield _launch(target, out, input, _fatrelu, "first", threshold)


def swigluoai_and_mul(
    target: Target, out: TensorSpec, input: TensorSpec, alpha: float, limit: float
) -> Launches:
    yield _launch(target, out, input, _clamped_swish, "even", alpha, limit, 1.0)


def silu_and_mul_with_clamp(
    target: Target, out: TensorSpec, input: TensorSpec, limit: float, alpha: float, beta: float
) -> Launches:
    check_not_negative("limit", limit)
    yield _launch(target, out, input, _clamped_swish, "first", alpha, limit, beta)


def _gated_ref(activation: Any, out: torch.Tensor, input: torch.Tensor) -> None:
    gate, up = input.float().chunk(2, -1)
    out.copy_(activation(gate) * up)


silu_and_mul_ref = partial(_gated_ref, functional.silu)
gelu_and_mul_ref = partial(_gated_ref, functional.gelu)
gelu_tanh_and_mul_ref = partial(_gated_ref, partial(functional.gelu, approximate="tanh"))


def mul_and_silu_ref(out: torch.Tensor, input: torch.Tensor) -> None:
    up, gate = input.float().chunk(2, -1)
    out.copy_(up * functional.silu(gate))


def fatrelu_and_mul_ref(out: torch.Tensor, input: torch.Tensor, threshold: float) -> None:
    _gated_ref(lambda gate: functional.threshold(gate, threshold, 0.0), out, input)


def swigluoai_and_mul_ref(
    out: torch.Tensor, input: torch.Tensor, alpha: float = 1.702, limit: float = 7.0
) -> None:
    gate, up = input[..., 0::2].float().clamp(max=limit), input[..., 1::2].float()
    out.copy_(gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1))


def silu_and_mul_with_clamp_ref(
    out: torch.Tensor, input: torch.Tensor, limit: float, alpha: float = 1.0, beta: float = 0.0
) -> None:
    gate, up = input.float().chunk(2, -1)
    gate = gate.clamp(max=limit)
    out.copy_(gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta))


def gelu_new_ref(out: torch.Tensor, input: torch.Tensor) -> None:
    out.copy_(functional.gelu(input.float(), approximate="tanh"))


def gelu_quick_ref(out: torch.Tensor, input: torch.Tensor) -> None:
    x = input.float()
    out.copy_(x * torch.sigmoid(1.702 * x))


@triton.jit
def _relu_squared(x, settings):
    return tl.where(x <= 0, 0.0, x * x)


relu_squared = partial(_without_settings, _relu_squared, "all")


def relu_squared_ref(out: torch.Tensor, input: torch.Tensor) -> None:
    out.copy_(input.float().relu().square())
