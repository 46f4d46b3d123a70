"""The woven order of lanes, in which bfloat16 widens and narrows without moving between lanes.

Of two consecutive vectors, the first holds the even elements and the second the odd ones. That
suits a kernel whose long rows come from and go to contiguous bfloat16 memory, and in between meet
only elementwise arithmetic and reductions along them. Any other kernel keeps the plain order.
"""

from __future__ import annotations

from flagops.lowering import schedule
from flagops.lowering.ir import Op, Value, walk

SHORTEST_ROW = 32  # two of the widest vectors


class OrderMatters(Exception):
    """A woven row met something that needs its lanes in the plain order."""


def is_long(value: Value) -> bool:
    return bool(value.type.shape) and value.type.shape[-1] >= SHORTEST_ROW


def _needs_plain_order(op: Op) -> bool:
    if op.name == "tt.reduce":  # a body of one op commutes
        return any(map(is_long, op.results if len(op.blocks[0].ops) == 2 else op.operands))
    if op.name == "tt.print":
        return True
    moves_lanes = op.name == "tt.trans" or (schedule.is_sink(op) and op.name.startswith("tt."))
    return moves_lanes and op.name != "tt.store" and any(map(is_long, op.operands + op.results))


def may_suit(kernel: Op) -> bool:
    """What the IR alone shows. Strides and masks are known only while the loops are written."""
    return not any(_needs_plain_order(op) for op in walk(kernel))
