"""Checks a product's weight, and chooses its launches."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl

from flagops.checks import expected
from flagops.errors import UnsupportedError
from flagops.kernels.common import Strided, as_vector, strided
from flagops.kernels.matmul import layout
from flagops.kernels.matmul.dense import Scaling, dense_product_kernel
from flagops.kernels.matmul.grouped import Split, grouped_product_kernel, split_kernel
from flagops.kernels.matmul.layout import GROUP, PANEL
from flagops.kernels.matmul.product import Product
from flagops.runtime.plan import Launch, Launches, Scratch, Target, ceil_div
from flagops.runtime.spec import FLOATS, TensorSpec

Matrix = TensorSpec | Scratch
_MOST_INPUTS = 2**24  # so that offsets within a panel fit 32 bits


class Lists(NamedTuple):
    """Rows that are sorted by expert. `Product` describes the first three."""

    spans: Scratch
    sources: Scratch
    start: int
    rows: int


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
            wanted = f"at most {_MOST_INPUTS} columns"
            raise UnsupportedError(f"input: expected {wanted}, got {self.inputs}")
        self.arguments = self._grouped(self.scales) if self.scales else self._dense()

    def _dense(self) -> dict[str, Any]:
        if self.zeros:
            raise self.zeros.error("None, since there are no scales", "a tensor")
        x, experts, sizes = self.tensor, self.experts, (self.outputs, self.inputs)
        if x.ndim > 2 + len(experts):
            return {"weight": layout.strips(x, self.dtype, experts, *sizes), "PACKED": True}
        x.expect(self.dtype, *experts, *sizes)
        return {"weight": Strided(x, x.strides if experts else (0, *x.strides)), "PACKED": False}

    def _grouped(self, scales: TensorSpec) -> dict[str, Any]:
        if self.group_size < 1 or self.group_size % GROUP:
            raise expected("group_size", f"a positive multiple of {GROUP}", self.group_size)
        sizes = self.experts, self.outputs, ceil_div(self.inputs, self.group_size)
        return {
            "codes": layout.code_strips(self.tensor, self.experts, self.outputs, self.inputs),
            "scales": layout.panels(scales, FLOATS, *sizes),
            "zeros": self.zeros and layout.panels(self.zeros, torch.int8, *sizes),
            "group_size": self.group_size,
        }


def _tile_rows(target: Target, weight: Weight) -> tuple[int, int]:
    """The most, and how many sizes of tile a kernel holds. So no batch needs a build."""
    if target.gpu_tiles:
        is_heavy = weight.dtype.itemsize == 4 or weight.scales  # on registers
        return (16, 1) if is_heavy else (64, 2)
    if weight.scales:
        return target.tile("QUANTISED_ROWS", cpu=(16, 32), gpu=()), 3
    return target.tile("ROWS", cpu=(128, 64), gpu=()), 3


def _dense_constants(target: Target, weight: Weight) -> dict[str, Any]:
    size = weight.dtype.itemsize
    if target.gpu_tiles:
        depth = 128 // size
    else:
        if not weight.arguments["PACKED"]:  # it is packed on the way, into words that should fit L1
            size = 4 // layout.per_word(weight.dtype)
        depth = target.tile("DEPTH_BYTES", cpu=(512, 256, 1024), gpu=()) // size
    integers = tl.int32 if weight.inputs < 2**17 else tl.int64  # 2^17 products may not fit 32 bits
    return {"DEPTH": depth, "SUMS": integers if weight.dtype == torch.int8 else tl.float32}


def _splitting(x: Matrix, weight: Weight) -> Launch:
    # Each term has 8 bits, so as many as the input has bytes lose nothing of note.
    (tokens, inputs), terms = x.shape, 1 if weight.round_input else weight.dtype.itemsize
    runs, each = 2 * ceil_div(inputs, 2 * GROUP), 32
    codes = Scratch(torch.int8, (tokens * terms, runs * GROUP))
    scales, sums = (Scratch(torch.float32, (tokens * terms, runs)) for _ in range(2))
    split, grid = Split(codes, scales, sums, tl.constexpr(terms)), (tokens, ceil_div(runs, each))
    return Launch(
        split_kernel, grid, work=tokens * inputs, split=split, input=x, inputs=inputs, RUNS=each
    )


def product(
    target: Target,
    out: Matrix,
    x: Matrix,
    weight: Weight,
    bias: TensorSpec | None = None,
    lists: Lists | None = None,
    scaling: Scaling | None = None,
) -> Launches:
    """With `lists`, each row of `out` has its expert. `scaling` is for a dense weight."""
    rows, outputs, inputs = lists.rows if lists else out.shape[0], out.shape[1], x.shape[1]
    if not rows or not outputs:
        return
    if weight.scales:
        yield (splitting := _splitting(x, weight))
        kernel, own = grouped_product_kernel, {"x": splitting.arguments["split"]}
    else:
        kernel = dense_product_kernel
        own = {"x": strided(x), "scaling": scaling or Scaling(), **_dense_constants(target, weight)}
    experts = lists.spans.shape[0] if lists else 1  # that can be busy
    (tile_rows, sizes), panels = _tile_rows(target, weight), ceil_div(outputs, PANEL)
    # A CPU's thread fetches the weights that follow, so it should be the one to use them.
    is_stream = lists and not target.gpu_tiles
    # Yet one expert may have most of the rows, so all threads share each.
    panels_each = ceil_div(panels, 4 * target.workers) if is_stream else 1
    row_programs = 1 if is_stream else ceil_div(rows, experts * tile_rows)
    whole = Product(
        out=strided(out),
        bias=as_vector(bias),
        spans_ptr=lists and lists.spans,
        sources_ptr=lists and lists.sources,
        start=lists.start if lists else 0,
        rows=rows,
        outputs=outputs,
        inputs=inputs,
        panels_each=panels_each,
        ROWS=tl.constexpr(tile_rows),
        SIZES=tl.constexpr(sizes),
    )
    yield Launch(
        kernel,
        (row_programs, ceil_div(panels, panels_each), experts),
        work=rows * outputs * inputs,
        uneven=bool(lists),
        num_stages=2 if target.gpu_tiles else None,
        product=whole,
        **own,
        **weight.arguments,
    )
