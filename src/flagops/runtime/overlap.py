"""Arguments that share memory.

An op acts as if it read its inputs before it wrote. So an input that shares memory with an output
is copied first, and outputs that share memory, or whose own elements coincide, are refused. Only
where a launcher allows it does a kernel get one tensor twice.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from flagops.runtime.spec import TensorSpec
from flagops.runtime.tensors import byte_span

Placing = tuple[tuple[int, int, int], ...]
_Term = tuple[int, int, int]  # a step, and its least and most multiple
_MOST_SUMS = 20_000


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


def _reaches(terms: list[_Term], low: int, high: int) -> bool | None:
    """Whether some choice of multiples sums to within [low, high]. None if that is hard to tell."""
    merged: dict[int, tuple[int, int]] = {}
    for step, least, most in terms:
        before = merged.get(step, (0, 0))
        merged[step] = before[0] + least, before[1] + most
    terms = sorted(((step, *ends) for step, ends in merged.items() if step), reverse=True)
    sums = {0}
    # The largest steps come first, so in a real layout only one or two multiples of each can fit.
    for index, (step, least, most) in enumerate(terms, 1):
        bottom = low - sum(step * most for step, _, most in terms[index:])
        top = high - sum(step * least for step, least, _ in terms[index:])
        fits = {
            total: range(
                max(least, -((total - bottom) // step)), min(most, (top - total) // step) + 1
            )
            for total in sums
        }
        if sum(map(len, fits.values())) > _MOST_SUMS:
            return None
        sums = {total + step * count for total, counts in fits.items() for count in counts}
    return any(low <= total <= high for total in sums)


def share(a: TensorSpec, b: TensorSpec, distance: int) -> bool | None:
    """Whether they have a byte in common, when `b` starts so many bytes after `a`."""
    a_size, b_size = a.dtype.itemsize, b.dtype.itemsize
    terms = [(step * a_size, 0, size - 1) for size, step in zip(a.shape, a.strides, strict=True)]
    terms += [(step * b_size, 1 - size, 0) for size, step in zip(b.shape, b.strides, strict=True)]
    return _reaches(terms, distance - a_size + 1, distance + b_size - 1)


def has_repeats(spec: TensorSpec) -> bool:
    """Two elements that coincide differ along some axis first."""
    axes = sorted(zip(spec.strides, spec.shape, strict=True), reverse=True)
    terms = [(step, 1 - size, size - 1) for step, size in axes if size > 1]
    return spec.numel > 0 and any(
        _reaches([(step, 1, most), *terms[index:]], 0, 0)
        for index, (step, _, most) in enumerate(terms, 1)
    )


def sharing(
    specs: Sequence[TensorSpec], placed: Placing, in_place: Sequence[set[int]] = ()
) -> Sharing:
    """`in_place` has the sets of slots that may be one tensor."""
    for spec in specs:
        if spec.written and has_repeats(spec):
            raise spec.error("an output whose elements are distinct", f"strides {spec.strides}")
    clusters: dict[int, list[tuple[TensorSpec, int]]] = {}
    for slot, first, offset in placed:
        clusters.setdefault(first, [(specs[first], 0)]).append((specs[slot], offset))
    copied, groups = set(), {}
    for first, members in clusters.items():
        for (a, at), (b, other) in itertools.combinations(members, 2):
            if not (a.written or b.written) or (shared := share(a, b, other - at)) is False:
                continue
            twice = at == other and _axes(a) == _axes(b)
            is_allowed = twice and any({a.slot, b.slot} <= slots for slots in in_place)
            if not is_allowed and a.written != b.written:
                copied.add(b.slot if a.written else a.slot)
            elif not is_allowed and (twice or shared):
                got = "the same tensor" if twice else "a tensor that overlaps it in part"
                raise b.error(f"memory apart from {a.name}'s", got)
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
