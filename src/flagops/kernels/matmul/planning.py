"""Checks a product's weight, and chooses its launches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from flagops.checks import expected
from flagops.errors import UnsupportedError
from flagops.kernels.matmul.packing import GROUP, PANEL, STRIP, steps_of
from flagops.kernels.matmul.product import product_kernel, split_kernel
from flagops.runtime.plan import Launch, Launches, Scratch, Target, ceil_div
from flagops.runtime.spec import FLOATS, TensorSpec

Matrix = TensorSpec | Scratch
_MOST_INPUTS = 2**24  # so that offsets within a panel fit 32 bits


@dataclass
class Weight:
    """[outputs, inputs], plain, packed or quantised. `experts` is the size of a leading axis."""

    tensor: TensorSpec
    dtype: torch.dtype  # the input's
    outputs: int
    inputs: int
    experts: tuple[int, ...] = ()
    scales: TensorSpec | None = None
    zeros: TensorSpec | None = None
    group_size: int = 0
    round_input: bool = False

    def __post_init__(self) -> None:
        if self.inputs > _MOST_INPUTS:
            raise UnsupportedError(
                f"input: expected at most {_MOST_INPUTS} columns, got {self.inputs}"
            )
        self.is_packed = bool(self.scales) or self.tensor.ndim > 2 + len(self.experts)
        self.steps = steps_of(self.tensor.dtype) if self.is_packed else 0
        if self.scales:
            self._check_quantised(self.scales)
        elif self.zeros:
            raise self.zeros.error("None, since there are no scales", "a tensor")
        elif self.is_packed:
            self._check_strips(self.dtype, ceil_div(self.inputs, self.steps))
        else:
            self.tensor.expect(self.dtype, *self.experts, self.outputs, self.inputs)

    def _check_quantised(self, scales: TensorSpec) -> None:
        if self.group_size < 1 or self.group_size % GROUP:
            raise expected("group_size", f"a positive multiple of {GROUP}", self.group_size)
        per_word = 8 if self.tensor.dtype == torch.uint8 else 4
        self._check_strips((torch.int8, torch.uint8), ceil_div(self.inputs, 8 * per_word) * 8)
        groups = ceil_div(self.inputs, self.group_size)
        self._check_panels(scales, FLOATS, (), groups, PANEL)
        if self.zeros:
            self._check_panels(self.zeros, torch.int8, (), groups, PANEL)

    def _check_strips(self, dtypes: Any, words: int) -> None:
        self._check_panels(self.tensor, dtypes, (PANEL // STRIP,), words, STRIP, self.steps)

    def _check_panels(self, x: TensorSpec, dtypes: Any, outer: Sequence[int], *shape: int) -> None:
        x.expect(dtypes, *self.experts, *outer, ceil_div(self.outputs, PANEL), *shape)
        dense = Scratch(x.dtype, shape).strides
        if any(
            n > 1 and a != b for n, a, b in zip(shape, dense, x.strides[-len(shape) :], strict=True)
        ):
            raise x.error(
                "contiguous panels, as flagops.weights packs them", f"strides {x.strides}"
            )

    @property
    def strides(self) -> tuple[int, ...]:
        """As the kernel takes them."""
        own = self.tensor.strides
        expert = own[0] if self.experts else 0
        return (own[-5], 0, expert, own[-4]) if self.is_packed else (*own[-2:], expert, 0)

    def panel_strides(self, x: TensorSpec | None) -> tuple[int, ...]:
        """Of the experts and panels of scales or zero points."""
        return (x.strides[0] if self.experts else 0, x.strides[-3]) if x else (0, 0)

    @property
    def sums(self) -> Any:
        """The dtype of its sums. 2^17 products of int8 may not fit 32 bits."""
        if self.dtype != torch.int8:
            return tl.float32
        return tl.int32 if self.inputs < 2**17 else tl.int64

    @property
    def terms(self) -> int:
        """Each term has 8 bits, so as many as the input has bytes lose nothing of note."""
        return 0 if not self.scales else 1 if self.round_input else self.dtype.itemsize


def _tiles(target: Target, weight: Weight) -> dict[str, Any]:
    """A kernel holds several sizes of tile and chooses by the rows, so no batch needs a build."""
    size = weight.dtype.itemsize
    if target.gpu_tiles:
        is_heavy = size == 4 or weight.scales  # on registers
        rows = {"ROWS": 16, "SIZES": 1} if is_heavy else {"ROWS": 64, "SIZES": 2}
        return rows | {"DEPTH": 128 // size, "num_stages": 2}
    if weight.scales:
        return {"ROWS": target.tile("QUANTISED_ROWS", cpu=(16, 32), gpu=()), "SIZES": 3, "DEPTH": 0}
    if not weight.is_packed:  # it is packed on the way, into 32-bit words that should fit L1
        size = 4 // steps_of(weight.dtype)
    depth = target.tile("DEPTH_BYTES", cpu=(512, 256, 1024), gpu=()) // size
    return {"ROWS": target.tile("ROWS", cpu=(128, 64), gpu=()), "SIZES": 3, "DEPTH": depth}


def product(
    target: Target,
    out: Matrix,
    x: Matrix,
    weight: Weight,
    bias: TensorSpec | None = None,
    lists: Scratch | None = None,
    steps: Sequence[int] = (0, 0, 0, 0),
    **given: Any,
) -> Launches:
    """With `lists`, each row of `out` has its expert. `given` has vectors with these `steps`."""
    (count, outputs), (tokens, inputs) = out.shape, x.shape
    if not count or not outputs:
        return
    split: dict[str, Any] = {"input": x, "row_scales": None, "row_sums": None}
    if terms := weight.terms:
        runs, each = 2 * ceil_div(inputs, 2 * GROUP), 32
        codes = Scratch(torch.int8, (tokens * terms, runs * GROUP))
        scales, sums = (Scratch(torch.float32, (tokens * terms, runs)) for _ in range(2))
        split = {"input": codes, "row_scales": scales, "row_sums": sums}
        yield Launch(
            split_kernel, (tokens, ceil_div(runs, each)), work=tokens * inputs,
            codes=codes, scales=scales, sums=sums, input=x, inputs=inputs, TERMS=terms, RUNS=each,
        )  # fmt: skip
    (experts,) = weight.experts or (1,)
    tiles, panels = _tiles(target, weight), ceil_div(outputs, PANEL)
    # A CPU's thread fetches the weights that follow, so it should be the one to use them.
    busy, is_stream = min(experts, count), lists and not target.gpu_tiles
    panels_each = min(ceil_div(busy * panels, 8 * target.workers), panels) if is_stream else 1
    row_programs = 1 if is_stream else ceil_div(count, experts * tiles["ROWS"])
    arguments: dict[str, Any] = split | {
        "scales": weight.scales,
        "zeros": weight.zeros,
        "weight_strides": weight.strides,
        "scales_strides": weight.panel_strides(weight.scales),
        "zeros_strides": weight.panel_strides(weight.zeros),
    }
    yield Launch(
        product_kernel,
        (row_programs, ceil_div(panels, panels_each), experts),
        work=count * outputs * inputs,
        uneven=bool(lists),
        out=out,
        weight=weight.tensor,
        bias=bias,
        lists=lists,
        count=count,
        outputs=outputs,
        inputs=inputs,
        group_size=weight.group_size,
        fan=count // tokens,
        panels_each=panels_each,
        row_scales_step=steps[0],
        row_sums_step=steps[1],
        steps=(*steps[2:], bias.strides[0] if bias else 0),
        STEPS=weight.steps,
        TERMS=terms,
        SUMS=weight.sums,
        **tiles,
        **arguments | given,
    )
