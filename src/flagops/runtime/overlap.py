"""Arguments that share memory.

An op acts as if it read its inputs before it wrote. A tensor may be given twice, as for an op in
place. An input that shares only part of an output is copied first. Outputs that share a part, or
whose own elements coincide, are refused.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from flagops.runtime.spec import TensorSpec
from flagops.runtime.tensors import byte_span

Placing = tuple[tuple[int, int, int], ...]
_MOST_WORK = 100_000  # of numpy's exact test, which real layouts pass in a few steps


def placing(tensors: Sequence[torch.Tensor]) -> Placing:
    """For each tensor that starts inside a lower one: its slot, the lowest's, and the distance."""
    spans = [(x.data_ptr(), slot, byte_span(x)) for slot, x in enumerate(tensors)]
    found, origin, first, end = [], 0, 0, 0
    for start, slot, size in sorted(span for span in spans if span[2]):
        if start >= end:
            origin, first = start, slot
        else:
            found.append((slot, first, start - origin))
        end = max(end, start + size)
    return tuple(found)


class Sharing(NamedTuple):
    copied: frozenset[int]  # slots
    groups: dict[int, int]  # for a slot that may share elements with a written one: their group


def _layout(spec: TensorSpec, offset: int = 0) -> Any:
    """An array with the same strides over no real memory, for numpy to reason about."""
    size = spec.dtype.itemsize
    strides = tuple(step * size for step in spec.strides)
    interface = {"shape": spec.shape, "strides": strides, "typestr": f"|V{size}", "version": 3}
    return np.asarray(
        SimpleNamespace(__array_interface__=interface | {"data": (64 + offset, True)})
    )


def _share(a: Any, b: Any) -> bool | None:
    try:
        return np.shares_memory(a, b, max_work=_MOST_WORK)
    except np.exceptions.TooHardError:
        return None


def _has_repeats(spec: TensorSpec) -> bool:
    reach = 0
    for step, size in sorted(zip(spec.strides, spec.shape, strict=True)):
        if size > 1 and step <= reach and spec.numel:
            rests = (_layout(spec)[(0,) * axis] for axis in range(spec.ndim))
            return any(_share(rest[:1], rest[1:]) for rest in rests)
        reach += step * (size - 1)
    return False


def sharing(specs: Sequence[TensorSpec], placed: Placing) -> Sharing:
    for spec in specs:
        if spec.written and _has_repeats(spec):
            raise spec.error("an output whose elements are distinct", f"strides {spec.strides}")
    clusters: dict[int, list[tuple[TensorSpec, int]]] = {}
    for slot, first, offset in placed:
        clusters.setdefault(first, [(specs[first], 0)]).append((specs[slot], offset))
    copied, groups = set(), {}
    for first, members in clusters.items():
        arrays = [(spec, offset, _layout(spec, offset)) for spec, offset in members]
        for (a, at, left), (b, other, right) in itertools.combinations(arrays, 2):
            if not (a.written or b.written) or (shared := _share(left, right)) is False:
                continue
            twice = at == other and _axes(a) == _axes(b)
            if not twice and a.written != b.written:
                copied.add(b.slot if a.written else a.slot)
            elif not twice and shared:
                raise b.error(f"memory apart from {a.name}'s", "a tensor that overlaps it in part")
            else:
                groups[a.slot] = groups[b.slot] = first
    return Sharing(frozenset(copied), groups)


def _axes(spec: TensorSpec) -> tuple[int, list[tuple[int, int]]]:
    """Equal for two views that number the same elements in the same order."""
    axes: list[tuple[int, int]] = []
    for size, step in zip(spec.shape, spec.strides, strict=True):
        if axes and axes[-1][1] == size * step:
            axes[-1] = axes[-1][0] * size, step
        elif size > 1:
            axes.append((size, step))
    return spec.dtype.itemsize, axes
