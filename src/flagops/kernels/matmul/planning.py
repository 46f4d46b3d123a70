"""Checks a product's weight, and chooses its launches."""

import math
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
from flagops.kernels.matmul.layout import GROUP, PANEL, STRIP
from flagops.kernels.matmul.packing import E2M1_GROUPS
from flagops.kernels.matmul.product import ByExpert, Product
from flagops.runtime.plan import Launch, Launches, Scratch, Target, ceil_div
from flagops.runtime.spec import FLOATS, TensorSpec

Matrix = TensorSpec | Scratch
_MOST_INPUTS = 2**24  # so that offsets within a panel fit 32 bits
_LEAST_SHARED = 2**18  # weights, for which a narrower band can pay
_E4M3 = torch.float8_e4m3fn


class Lists(NamedTuple):
    """Rows that are sorted by expert. `Product` describes the first three."""

    spans: Scratch
    sources: Scratch
    start: int
    rows: int
    owners: Scratch  # each place's expert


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
    output_scales: TensorSpec | None = None
    input_scales: TensorSpec | None = None

    def __post_init__(self) -> None:
        if self.inputs > _MOST_INPUTS:
            wanted = f"at most {_MOST_INPUTS} columns"
            raise UnsupportedError(f"input: expected {wanted}, got {self.inputs}")
        self.is_integer = bool(self.scales) and self.tensor.dtype != _E4M3
        self.arguments = self._grouped(self.scales) if self.scales else self._dense()
        if self.output_scales:
            self.output_scales.expect(torch.float32, *self.experts, self.outputs)
        if self.input_scales:
            self.input_scales.expect(torch.float32, *self.experts, self.inputs)

    def by_expert(self, x: TensorSpec | None) -> ByExpert | None:
        return ByExpert(x, x.strides[0] if self.experts else 0, x.strides[-1]) if x else None

    def _dense(self) -> dict[str, Any]:
        if self.zeros:
            raise self.zeros.error("None, since there are no scales", "a tensor")
        if self.input_scales:
            raise self.input_scales.error("None, since the weight is not quantised", "a tensor")
        x, experts, sizes = self.tensor, self.experts, (self.outputs, self.inputs)
        if x.ndim > 2 + len(experts):
            return {"weight": layout.strips(x, self.dtype, experts, *sizes), "PACKED": True}
        x.expect(self.dtype, *experts, *sizes)
        return {"weight": Strided(x, x.strides if experts else (0, *x.strides)), "PACKED": False}

    def _grouped(self, scales: TensorSpec) -> dict[str, Any]:
        codes, size = self.tensor, self.group_size
        kinds = (*FLOATS, *E2M1_GROUPS) if codes.dtype == torch.uint8 else FLOATS
        scales.expect(kinds)
        if size != E2M1_GROUPS.get(scales.dtype, size):
            raise expected("group_size", f"{E2M1_GROUPS[scales.dtype]}, as these scales have", size)
        if scales.dtype in FLOATS and (size < 1 or size % GROUP):
            raise expected("group_size", f"a positive multiple of {GROUP}", size)
        if self.zeros and not (self.is_integer and scales.dtype in FLOATS):
            raise self.zeros.error("None, since the codes are floats", "a tensor")
        if not self.is_integer and (self.round_input or self.input_scales):
            name = "round_input" if self.round_input else "input_scales"
            raise expected(name, "none, since fp8 codes take the input as it is", "one")
        sizes, groups = (self.experts, self.outputs), ceil_div(self.inputs, size)
        shared = {"scales": layout.panels(scales, kinds, *sizes, groups), "group_size": size}
        if not self.is_integer:
            weight = layout.strips(codes, _E4M3, *sizes, self.inputs)
            return shared | {"weight": weight, "PACKED": True}
        return shared | {
            "codes": layout.code_strips(codes, *sizes, self.inputs, layout.run_length(size)),
            "zeros": self.zeros and layout.panels(self.zeros, torch.int8, *sizes, groups),
        }


def _tile_rows(target: Target, weight: Weight) -> tuple[int, int]:
    """The most, and how many sizes of tile a kernel holds. So no batch needs a build."""
    if target.gpu_tiles:
        is_heavy = weight.dtype.itemsize == 4 or weight.scales  # on registers
        return (16, 1) if is_heavy else (64, 2)
    if weight.is_integer:
        return target.tile("QUANTISED_ROWS", cpu=(32, 64), gpu=()), 4
    return target.tile("ROWS", cpu=(128, 64), gpu=()), 3


def _band(target: Target, weight: Weight, row_programs: int) -> int:
    """The outputs of a tile: fewer than a panel's, where those would leave threads idle.

    Sharing out the inputs instead would make the arithmetic depend on the number of threads.
    """
    band = PANEL
    if not target.gpu_tiles and weight.outputs * weight.inputs >= _LEAST_SHARED:
        while band > STRIP and row_programs * ceil_div(weight.outputs, band) < target.workers:
            band //= 2
    return band


def _dense_arguments(target: Target, x: Matrix, weight: Weight) -> dict[str, Any]:
    size = weight.dtype.itemsize
    if target.gpu_tiles:
        depth = 128 // size
    else:
        if not weight.arguments["PACKED"]:  # it is packed on the way, into words that should fit L1
            size = 4 // layout.per_word(weight.dtype)
        depth = target.tile("DEPTH_BYTES", cpu=(512, 256, 1024), gpu=()) // size
    if weight.scales:  # it is widened on the way, likewise
        depth = math.gcd(depth, 128, weight.group_size * (weight.group_size < weight.inputs))
    integers = tl.int32 if weight.inputs < 2**17 else tl.int64  # 2^17 products may not fit 32 bits
    sums = integers if weight.dtype == torch.int8 else tl.float32
    return {"x": strided(x), "scales": None, "group_size": 0, "DEPTH": depth, "SUMS": sums}


def _splitting(x: Matrix, weight: Weight, rows: int, tile_rows: int, lists: Lists | None) -> Launch:
    # As many bits as the input has lose nothing of note.
    (tokens, inputs), terms = x.shape, 1 if weight.round_input else weight.dtype.itemsize // 2
    run, each = layout.run_length(weight.group_size), 32
    runs = 2 * ceil_div(inputs, 2 * run)
    if lists:  # their tiles start anywhere
        held = rows + 2 * (rows * terms % 64 == 0)  # or all runs would share few cache sets
    else:  # each tile reads its runs as one stream
        held = min(rows, tile_rows)
    room = (ceil_div(rows, held) * runs * held + tile_rows) * terms
    codes = Scratch(torch.int8, (room, run))
    high = None if weight.round_input else Scratch(torch.int8, (room, run))
    scales, sums = (Scratch(dtype, (room,)) for dtype in (torch.float32, torch.int32))
    return Launch(
        split_kernel,
        (rows, ceil_div(runs, each)),
        work=rows * inputs,
        split=Split(
            codes, high, scales, sums, held * terms, tl.constexpr(terms), tl.constexpr(run)
        ),
        input=x,
        input_scales=weight.by_expert(weight.input_scales),
        sources=lists and lists.sources,
        owners=lists.owners if lists and weight.input_scales else None,
        experts=math.prod(weight.experts),
        start=lists.start if lists else 0,
        tokens=tokens,
        inputs=inputs,
        RUNS=each,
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
    tile_rows, sizes = _tile_rows(target, weight)
    for part in filter(None, (weight.tensor, weight.scales)):
        target.require(part.dtype)
    if weight.is_integer:
        yield (splitting := _splitting(x, weight, rows, tile_rows, lists))
        depth = GROUP if target.gpu_tiles else layout.run_length(weight.group_size)
        kernel, own = grouped_product_kernel, {"x": splitting.arguments["split"], "DEPTH": depth}
    else:
        kernel = dense_product_kernel
        own = _dense_arguments(target, x, weight) | {"scaling": scaling or Scaling()}
    experts = lists.spans.shape[0] if lists else 1  # that can be busy
    # A CPU's thread fetches the weights that follow, so it should be the one to use them.
    is_stream = lists and not target.gpu_tiles
    row_programs = 1 if is_stream else ceil_div(rows, experts * tile_rows)
    bands = ceil_div(outputs, band := _band(target, weight, row_programs * experts))
    # Yet one expert may have most of the rows, so all threads share each.
    bands_each = ceil_div(bands, 4 * target.workers) if is_stream else 1
    whole = Product(
        out=strided(out),
        output_scales=weight.by_expert(weight.output_scales),
        bias=as_vector(bias),
        spans_ptr=lists and lists.spans,
        sources_ptr=lists and lists.sources,
        start=lists.start if lists else 0,
        rows=rows,
        outputs=outputs,
        inputs=inputs,
        bands_each=bands_each,
        BAND=tl.constexpr(band),
        ROWS=tl.constexpr(tile_rows),
        SIZES=tl.constexpr(sizes),
    )
    yield Launch(
        kernel,
        (row_programs, ceil_div(bands, bands_each), experts),
        work=rows * outputs * inputs,
        uneven=bool(lists),
        num_stages=2 if target.gpu_tiles else None,
        product=whole,
        **own | weight.arguments,
    )
