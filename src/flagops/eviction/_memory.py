"""What a policy remembers of a sequence: `Tokens.state` and `Tokens.summary`.

A policy works on copies. They replace the sequence's own only when its step becomes final.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from flagops.checks import expected, quoted
from flagops.eviction.policies.base import Policy
from flagops.eviction.tokens import Memory, Tokens
from flagops.kv.tables.view import View

_STATE = {False: "eviction.state.", True: "eviction.head_state."}  # by `per_head`
_SUMMARY = "eviction.summary."
_LONGEST_NAME = 100  # a saved file limits its tensors' names


def check_memory(policy: Policy, tokens: Tokens) -> None:
    """Refuses what could not be stored, and takes the rest out of the policy's reach."""
    memory, keys = tokens.memory, tokens.pages.keys
    if memory is None:
        return
    heads = keys.shape[2:3] if policy.traits.per_head else ()
    leading = (len(tokens.layers), *heads, len(tokens))

    def checked(kind: str, entries: dict[Any, Any], shape: tuple[int, ...]) -> dict[str, Tensor]:
        name = f"{type(policy).__name__}: tokens.{kind}"
        for key, x in entries.items():
            if not isinstance(key, str) or len(key) > _LONGEST_NAME:
                raise expected(name, f"names of at most {_LONGEST_NAME} characters", quoted(key))
            if not isinstance(x, Tensor) or x.shape[: len(shape)] != shape:
                got = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
                wanted = f"a tensor whose shape begins with {shape}" if shape else "a tensor"
                raise expected(f"{name}[{key!r}]", wanted, got)
        return {key: x.detach().to(keys.device, copy=True) for key, x in entries.items()}

    tokens.memory = Memory(
        checked("state", memory.state, leading), checked("summary", memory.summary, ())
    )


def keeping(memory: Memory, keep: Tensor) -> Memory:
    """That of the survivors. `keep` has the axes that the state begins with."""
    state = {
        name: x.take_along_dim(keep.view(*keep.shape, *[1] * (x.ndim - keep.ndim)), keep.ndim - 1)
        for name, x in memory.state.items()
    }
    return Memory(state, memory.summary)


def extended(memory: Memory, count: int, per_head: bool) -> Memory:
    """A copy for `count` tokens, with zeros for the new ones."""
    axis, state = 1 + per_head, {}
    for name, x in memory.state.items():
        state[name] = x.new_zeros(*x.shape[:axis], count, *x.shape[axis + 1 :])
        state[name].narrow(axis, 0, x.shape[axis]).copy_(x)
    return Memory(state, {name: x.clone() for name, x in memory.summary.items()})


def _names(tensors: Mapping[str, Tensor], prefix: str) -> list[str]:
    return [name.removeprefix(prefix) for name in tensors if name.startswith(prefix)]


def recall(views: Sequence[View], order: Tensor, per_head: bool) -> Memory:
    """From some layers of a `KVCache`. `order` has each token's entry."""
    prefix, notes, state = _STATE[per_head], views[0].notes, {}
    for name in _names(views[0].columns, prefix):
        if all(prefix + name in view.columns for view in views):
            rows = [view.column(prefix + name)[own] for view, own in zip(views, order, strict=True)]
            state[name] = torch.stack(rows).movedim(1, 1 + per_head)
    return Memory(state, {name: notes[_SUMMARY + name].clone() for name in _names(notes, _SUMMARY)})


def store(views: Sequence[View], order: Tensor, per_head: bool, memory: Memory) -> None:
    """The reverse of `recall`."""
    prefix, notes = _STATE[per_head], views[0].notes
    for layer, view in enumerate(views):
        for name in _names(view.columns, prefix):
            del view.columns[prefix + name]
        for name, x in memory.state.items():
            rows = x[layer].movedim(int(per_head), 0)
            view.columns[prefix + name] = rows.new_zeros(len(view.positions), *rows.shape[1:])
            view.columns[prefix + name][order[layer]] = rows
    for name in _names(notes, _SUMMARY):
        del notes[_SUMMARY + name]
    notes.update({_SUMMARY + name: x for name, x in memory.summary.items()})
