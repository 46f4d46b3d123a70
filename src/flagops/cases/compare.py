"""The one table of tolerances, and comparison of what two implementations wrote."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from flagops.cases.description import Cases, tensors_in
from flagops.runtime.schema import Schema
from flagops.runtime.spec import FP8_FORMATS

# (relative, absolute). Kernel and reference both compute in float32 and round once, so a narrow
# result may be off by one step of its format. The absolute part covers cancellation in float32.
TOLERANCES = {
    torch.float64: (1e-10, 1e-10),
    torch.float32: (1e-5, 1e-5),
    torch.float16: (2**-10, 1e-5),
    torch.bfloat16: (2**-7, 1e-5),
    torch.float8_e4m3fn: (2**-3, 2**-9),
    torch.float8_e5m2: (2**-2, 2**-16),
}
# Other implementations round or truncate intermediates to the narrow format. After cancellation
# that error is relative to the inputs, for which the row's largest result stands in.
_FOREIGN_STEPS = 4
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_BITS[tensor.itemsize])


@dataclass(frozen=True)
class Region:
    """The part of an output that a call may write."""

    name: str
    tensor: torch.Tensor
    index: Any = ...

    def read(self) -> torch.Tensor:
        part = bits(self.tensor)[self.index]
        return (part.clone() if self.index is ... else part).view(self.tensor.dtype)

    def write(self, values: torch.Tensor) -> None:
        bits(self.tensor)[self.index] = bits(values)


def written_regions(schema: Schema, cases: Cases, arguments: Sequence[Any]) -> list[Region]:
    touched = cases.touched(*arguments) if cases.touched else {}
    named = dict(zip((p.name for p in schema.parameters), schema.complete(arguments), strict=True))
    fp8 = FP8_FORMATS.get(named.get("kv_cache_dtype", ""))
    return [
        Region(
            p.name, t.view(fp8) if fp8 and t.dtype == torch.uint8 else t, touched.get(p.name, ...)
        )
        for p in schema.parameters
        if p.mutated
        for t in tensors_in([named[p.name]])
    ]


def canonical(
    cases: Cases, regions: Sequence[Region], arguments: Sequence[Any]
) -> list[torch.Tensor]:
    """Each region's values after a call, in the form to compare with a foreign implementation's."""
    forms = cases.canonical(*arguments) if cases.canonical else {}
    return [forms[region.name] if region.name in forms else region.read() for region in regions]


@dataclass(frozen=True)
class Difference:
    error: float = 0.0  # the largest absolute one
    passed: bool = True
    miss: str = ""  # the first, in words

    def __or__(self, other: Difference) -> Difference:
        return Difference(
            max(self.error, other.error), self.passed and other.passed, self.miss or other.miss
        )

    def within(self, place: str) -> Difference:
        return replace(self, miss=f"{place}{self.miss}") if self.miss else self


def difference(
    actual: torch.Tensor,
    wanted: torch.Tensor,
    undecided: torch.Tensor | None = None,
    *,
    exact: bool = False,
    foreign: bool = False,
    by_row: bool = False,
    tolerance: Mapping[torch.dtype, tuple[float, float]] = {},
) -> Difference:
    """How far `actual` is from `wanted`, which is our reference's unless it is `foreign`."""
    if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
        got, right = (f"{x.dtype} of shape {tuple(x.shape)}" for x in (actual, wanted))
        return Difference(torch.inf, False, f" is {got}, and should be {right}")
    differs = bits(actual) != bits(wanted)
    if undecided is not None:
        differs &= ~undecided
    if not differs.any():
        return Difference()
    relative, absolute = (0.0, 0.0) if exact else TOLERANCES.get(actual.dtype, (0.0, 0.0))
    relative, absolute = tolerance.get(actual.dtype, (relative, absolute))
    wide = torch.float32 if actual.is_floating_point() and actual.itemsize < 8 else torch.float64
    a, b = actual.to(wide), wanted.to(wide)
    size = b.abs().nan_to_num(0, 0, 0)
    if foreign and actual.itemsize > 1 and actual.ndim:
        size = _FOREIGN_STEPS * size.amax(-1, keepdim=True)
    elif by_row and actual.itemsize == 2:
        size = size.amax(-1, keepdim=True)
    elif foreign and actual.dtype == torch.int8:
        absolute = 1.0
    same = ~differs | (a == b) | (a.isnan() & b.isnan())
    error = (a - b).abs_().nan_to_num_(torch.inf, torch.inf).masked_fill_(same, 0)
    excess = error - (absolute + relative * size)
    if bool((excess <= 0).all()):
        return Difference(error.max().item())
    index = tuple(map(int, torch.unravel_index(excess.argmax(), excess.shape)))
    miss = (
        f"{list(index)} is {a[index].item():.7g}, and should be {b[index].item():.7g} "
        f"within a tolerance of rtol {relative:.3g}, atol {absolute:.3g}"
    )
    return Difference(error.max().item(), False, miss)
