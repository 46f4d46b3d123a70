"""A step's inputs at fixed addresses, padded to one of a few sizes.

Padding repeats the last token of the shortest request, and has no slot. So it writes to no cache,
calls on no further expert, and moves no maximum. It has no state either, so a recurrent layer gives
it a copy of that token's result.
"""

from __future__ import annotations

import bisect
import copy
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flagops.errors import UnsupportedError
from flagops.runtime import recording
from flagops.vllm.cpu import attention
from flagops.vllm.recurrent.batches import NULL, Batch, Part, described

# A CPU pays for each row of padding, so these lie closer than a GPU's.
SIZES = (1, 2, 3, 4, 5, 6, 7, 8, *range(10, 17, 2), *range(20, 65, 4), *range(72, 257, 8))
_MOST_UNPADDED = 64  # each such size takes a recording of its own
_TOKEN_AXES = {"input_ids": 0, "positions": -1, "inputs_embeds": 0, "hidden_states": 0}


class _Guarded(dict[str, Any]):
    """The layers' metadata in a capture. What is not pinned changes with each step."""

    def __missing__(self, layer: str) -> Any:
        recording.refuse(f"a read of the metadata of {layer}")
        return self.live[layer]

    def get(self, layer: str, default: Any = None) -> Any:
        return self[layer] if layer in self.live else default

    def __contains__(self, layer: object) -> bool:
        return layer in self.live

    def __len__(self) -> int:
        return len(self.live)

    def __iter__(self) -> Iterator[str]:
        return iter(self.live)

    def keys(self) -> Any:
        return self.live.keys()

    def values(self) -> Any:
        return [self[layer] for layer in self.live]

    def items(self) -> Any:
        return [(layer, self[layer]) for layer in self.live]

    live: Mapping[str, Any]


def _firsts(by_layer: Mapping[str, Any]) -> tuple[int, ...]:
    """For each layer, the first that has the same object."""
    identities = list(map(id, by_layer.values()))
    return tuple(map(identities.index, identities))


class Served(NamedTuple):
    """The layers whose metadata can be pinned, since our ops are all that reads it."""

    attending: Mapping[str, int]  # with each one's block size
    recurrent: Collection[str]


class Step:
    """What the model has been called with, sorted by how it is pinned."""

    def __init__(self, context: Any, inputs: dict[str, Any], served: Served, most: int) -> None:
        """Padding stops at `most` tokens."""
        self.context, self.inputs = context, inputs
        self.has_begun = False  # whether the model may have written anything
        self.by_token = {name: x for name, x in inputs.items() if x is not None}
        if unknown := [x for x in self.by_token if x not in _TOKEN_AXES]:
            raise UnsupportedError(f"the model's input {unknown[0]}")
        if context.dp_metadata or context.additional_kwargs or "positions" not in self.by_token:
            raise UnsupportedError("a forward context with more than attention in it")
        self.tokens = inputs["positions"].shape[-1]
        if (is_padding := getattr(context, "is_padding", None)) is not None:
            self.by_token["is_padding"] = is_padding
        metadata = context.attn_metadata
        self.groups = _firsts(metadata), _firsts(context.slot_mapping)
        names = list(metadata)
        ours, recurrent = served
        layers = zip(names, self.groups[0], strict=True)
        others = {first for name, first in layers if name not in ours and name not in recurrent}
        self.batches: dict[int, tuple[Any, Tensor]] = {}  # by group, with the table in use
        self.parts: dict[int, Part] = {}  # by group of recurrent layers
        for first in sorted({*self.groups[0]} - others):
            batch = metadata[names[first]]
            if names[first] in recurrent:
                parts = described(batch).parts
                if len(parts) == 1:
                    self.parts[first] = parts[0]
            elif attention.is_causal(batch) and len(batch.seq_lens) <= self.tokens:
                self.batches[first] = batch, attention.table(batch, ours[names[first]])
        others = {*self.groups[0]} - self.batches.keys() - self.parts.keys()
        pads = bool(most and self.batches) and not others  # they would leave its rows unwritten
        if self.tokens > (largest := SIZES[-1] if pads else _MOST_UNPADDED):
            raise UnsupportedError(f"a batch of over {largest} tokens")
        padded = min(SIZES[bisect.bisect_left(SIZES, self.tokens)], most)
        self.size = max(padded, self.tokens) if pads else self.tokens

    def requests(self, batch: Any) -> int:
        """With padding. Attention tells by this whether each has one token."""
        return self.size - (len(batch.seq_lens) < self.tokens)

    @property
    def form(self) -> Hashable:
        """Equal for steps that one `Pinned` serves."""
        inputs = tuple(
            (name, x.dtype, x.numel() // self.tokens) for name, x in self.by_token.items()
        )
        tables = tuple(
            (i, self.requests(x), table.shape[1]) for i, (x, table) in self.batches.items()
        )
        parts = tuple((i, x.starts is None, x.accepted is None) for i, x in self.parts.items())
        return self.size, inputs, tables, parts, self.groups


class _Padding(NamedTuple):
    request: int
    token: int


def _fill(room: Tensor, values: Tensor, repeated: int, axis: int = 0) -> None:
    count = values.shape[axis]
    if (extra := room.shape[axis] - count) == 0:
        room.copy_(values)
    else:
        room.narrow(axis, 0, count).copy_(values)
        room.narrow(axis, count, extra).copy_(values.narrow(axis, repeated, 1))


def _room_for(part: Part, size: int) -> Part:
    """Each row may be a sequence."""

    def room(x: Tensor | None, rows: int = size) -> Any:
        return None if x is None else x.new_empty(rows, *x.shape[1:])

    spans = room(part.starts, size + 1), room(part.resumes), room(part.accepted)
    return Part(slice(size), room(part.slots), *spans)


def _fill_part(own: Part, part: Part, tokens: int) -> None:
    """The sequences that are left over have no slot, and no tokens where that can be said."""
    for room, values, rest in zip(own[1:], part[1:], (NULL, tokens, False, 1), strict=True):
        if room is not None and values is not None:
            (room if len(room) == len(values) else room.fill_(rest)[: len(values)]).copy_(values)


class Pinned:
    @torch.inference_mode(False)  # it outlives the mode that it was made in
    def __init__(self, step: Step) -> None:
        size, context = step.size, step.context
        self._by_token = {}
        for name, x in step.by_token.items():
            shape = list(x.shape)
            shape[_TOKEN_AXES.get(name, 0)] = size
            self._by_token[name] = x.new_empty(shape)
        self.inputs = {name: self._by_token.get(name) for name in step.inputs}
        layers, slots = list(context.slot_mapping), list(context.slot_mapping.values())
        rooms = {first: slots[first].new_empty(size) for first in step.groups[1]}
        self._slots = {layers[first]: room for first, room in rooms.items()}
        self._slot_mapping = dict(zip(layers, map(rooms.get, step.groups[1]), strict=True))
        self._batches = {}
        for first, (batch, table) in step.batches.items():
            requests = step.requests(batch)
            own = self._batches[first] = copy.copy(batch)
            own.block_table = own.flagops_table = table.new_empty(requests, table.shape[1])
            own.slot_mapping = self._slot_mapping.get(list(context.attn_metadata)[first])
            own.seq_lens = batch.seq_lens.new_empty(requests)
            own.query_start_loc = batch.query_start_loc.new_empty(requests + 1)
            own.mm_prefix_range_tensor = None  # no query lies in an image
            # Bounds, for vLLM's own kernel if ours declines.
            own.num_actual_tokens, own.max_query_len = size, 1 if requests == size else size
            own.max_seq_len = max(2 * batch.max_seq_len, attention.FEWEST_SLOTS)
        self._parts = {first: _room_for(part, size) for first, part in step.parts.items()}
        may_be_padded = self._parts and size - 1 not in (0, *SIZES)
        self._sources = torch.empty(size, dtype=torch.int64) if may_be_padded else None
        pinned = self._batches | {i: Batch([x], self._sources) for i, x in self._parts.items()}
        groups = zip(context.attn_metadata, step.groups[0], strict=True)
        self._metadata = _Guarded({x: pinned[i] for x, i in groups if i in pinned})

    def _fill(self, step: Step) -> None:
        padding, tokens = _Padding(0, 0), step.tokens
        if step.size > tokens:
            batch, _ = next(iter(step.batches.values()))
            request = int(batch.seq_lens.argmin())
            padding = _Padding(request, max(int(batch.query_start_loc[request + 1]) - 1, 0))
        for name, room in self._by_token.items():
            _fill(room, step.by_token[name], padding.token, _TOKEN_AXES.get(name, 0))
        for layer, room in self._slots.items():
            slots = step.context.slot_mapping[layer]
            if len(slots) == step.size == tokens:
                room.copy_(slots)
            else:
                room.fill_(-1)[:tokens] = slots[:tokens]
        for first, own in self._batches.items():
            batch, table = step.batches[first]
            _fill(own.block_table, table, padding.request)
            _fill(own.seq_lens, batch.seq_lens, padding.request)
            starts = batch.query_start_loc
            if extra := len(own.query_start_loc) - len(starts):
                more = torch.arange(tokens + 1, tokens + 1 + extra, dtype=starts.dtype)
                starts = torch.cat([starts, more.clamp_(max=step.size)])
            own.query_start_loc.copy_(starts)
        for first, part in self._parts.items():
            _fill_part(part, step.parts[first], tokens)
        if self._sources is not None:
            _fill(self._sources, torch.arange(tokens), padding.token)

    @contextmanager
    def standing_in(self, step: Step) -> Iterator[None]:
        """Inside, the forward context and `inputs` describe the step with its padding."""
        self._fill(step)
        context = vars(step.context)
        before, self._metadata.live = dict(context), step.context.attn_metadata
        context.update(attn_metadata=self._metadata, slot_mapping=self._slot_mapping)
        # With this list, experts would find their layer by counting calls.
        context.update(all_moe_layers=None, is_padding=self._by_token.get("is_padding"))
        try:
            yield
        finally:
            context.update(before)
            self._metadata.live = {}
