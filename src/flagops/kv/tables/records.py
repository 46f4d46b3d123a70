"""What a cache knows of its open micro-batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from flagops.errors import UnsupportedError
from flagops.kv.tables.layout import StateName
from flagops.kv.tables.placement import TokenRun


class Tables(NamedTuple):
    """One ledger's arguments for the ops. Each run of the micro-batch is one sequence there.

    The ledgers of a layer's heads make one of these, with an axis of heads after the first.
    """

    slots: torch.Tensor
    block_tables: torch.Tensor
    seq_lens: torch.Tensor
    query_starts: torch.Tensor
    query_positions: torch.Tensor | None
    key_positions: torch.Tensor | None
    window: int


class StateTables(NamedTuple):
    """The arguments for the `recurrent` ops; `State` describes them."""

    state_indices: torch.Tensor
    query_starts: torch.Tensor
    has_initial_state: torch.Tensor
    dst_indices: torch.Tensor


class Asked(NamedTuple):
    """A layer's arguments for attention."""

    query: torch.Tensor
    scale: float
    soft_cap: float
    sinks: torch.Tensor | None


@dataclass(eq=False)
class UBatchRecord:
    """What a cache knows of a micro-batch."""

    runs: list[TokenRun]
    unfinished: Callable[[], set[int]] = set  # the sequences with later tokens in the batch
    tables: dict[int, Tables] = field(default_factory=dict)  # by `Store.served`, while it is open
    state_tables: StateTables | None = None
    written: set[int | StateName] = field(default_factory=set)  # of the layout's parts
    refusal: str | None = None  # why it must not attend
    applied: bool = False  # it is open or final
    calls: Any = None  # if set, `attend` calls this in place of `flagops.ops`
    # For eviction: it sees what each layer asks, and acts once the tokens are final.
    on_attend: Callable[[int, Asked], None] | None = None
    on_keep: Callable[[], None] | None = None

    def rows(self) -> dict[int, list[int]]:
        """Each sequence's tokens in it."""
        rows: dict[int, list[int]] = {}
        start = 0
        for owners, positions in self.runs:
            for seq in owners:
                rows.setdefault(seq, []).extend(range(start, start + len(positions)))
            start += len(positions)
        return rows

    def __getstate__(self) -> dict[str, Any]:
        if self.on_attend or self.on_keep:  # a copy of these would act on the original cache
            raise UnsupportedError(
                "a KV cache cannot be copied or pickled while an eviction is pending; finish the"
                " micro-batch with next() or rollback() first"
            )
        return vars(self)
