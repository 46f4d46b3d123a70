"""Changes of positions, and sets of positions that follow them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

END = 2**31 - 1  # positions are int32, and lie below this

Ranges = tuple[tuple[int, int], ...]  # each [start, end); sorted, and none touches the next


class Span(NamedTuple):
    """Sends each position p in [start, end) to (p + add) // divisor.

    A list of spans is sorted and disjoint. It removes what it omits or sends below zero.
    """

    start: int
    end: int
    add: int = 0
    divisor: int = 1


def mapped(spans: Sequence[Span], positions: Sequence[int]) -> list[int]:
    rules = [(-1, -1, 0, 1), *(tuple(span) for span in spans if span.start < span.end)]
    starts, result = [rule[0] for rule in rules], []
    start = end = add = divisor = 0
    for position in positions:
        if not start <= position < end:
            start, end, add, divisor = rules[bisect_right(starts, position) - 1]
        result.append((position + add) // divisor if position < end and position >= -add else -1)
    return result


def mapped_end(spans: Sequence[Span], limit: int) -> int:
    """One past the highest position that any in [0, limit) goes to."""
    return end_of(mapped_ranges(spans, ((0, limit),)))


def mapped_ranges(spans: Sequence[Span], ranges: Ranges) -> Ranges:
    return joined(
        ((low + add) // divisor, (high - 1 + add) // divisor + 1)
        for first, last in ranges
        for start, end, add, divisor in spans
        if (low := max(first, start, -add)) < (high := min(last, end))
    )


def joined(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(result[-1][1], end)
        elif start < end:
            result.append((start, end))
    return tuple(result)


def including(ranges: Ranges, positions: Iterable[int]) -> Ranges:
    """Holes are passed over."""
    return joined([*ranges, *((p, p + 1) for p in positions if p >= 0)])


def excluding(ranges: Ranges, positions: Iterable[int]) -> Ranges:
    if not ranges:
        return ranges
    edges = [0, *(edge for pair in including((), positions) for edge in pair), END]
    return mapped_ranges(list(map(Span, edges[::2], edges[1::2])), ranges)


def end_of(ranges: Ranges) -> int:
    return ranges[-1][1] if ranges else 0
