"""Calling a decoder with another attention function, and leaving no trace."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from flagops.kv.guard import finishing

_IMPLEMENTATION = "flagops_probe"
_LOCKS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
STATE: ContextVar[Any] = ContextVar("attention")  # not every layer hands its keyword arguments down
_T = TypeVar("_T")


def lock(decoder: Any) -> Any:
    """A call switches the model's attention function while it runs, so threads must take turns."""
    return _LOCKS.setdefault(decoder, threading.RLock())


def with_attention(config: Any, implementation: str, state: Any, work: Callable[[], _T]) -> _T:
    """In `work`, layers call the attention function of that name, which finds `state` in STATE."""
    # transformers' public setter validates and walks the whole model, which is too slow for a step.
    stock = config._attn_implementation  # noqa: SLF001
    switch, context = partial(setattr, config, "_attn_implementation"), copy_context()
    context.run(STATE.set, state)

    def switched() -> _T:
        switch(implementation)
        return context.run(work)

    return finishing(switched, partial(switch, stock))


class Mask(NamedTuple):
    stand_in: Tensor  # what the model was given
    allows: Callable[..., Tensor]  # of batch, head, query and key indices
    reach: int | None  # the size of its window or chunk


class Call(NamedTuple):
    """Of the attention function."""

    module: Any
    query: Tensor  # [1, heads, tokens, head_size], like key and value
    key: Tensor
    value: Tensor
    mask: Mask | None  # None if the model made its own
    arguments: dict[str, Any]

    @property
    def layer(self) -> Any:
        return getattr(self.module, "layer_idx", None)

    @property
    def window(self) -> int | None:
        return self.mask.reach if self.mask else None


@dataclass
class Trial:
    masked: bool
    masks: list[Mask] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    output: Any = None

    def source(self, call: Call) -> Call:
        """The first that had its keys."""
        return next(x for x in self.calls if x.key.data_ptr() == call.key.data_ptr())


def _mask(*, mask_function: Any, local_size: int | None = None, **given: Any) -> Tensor | None:
    if not (run := STATE.get()).masked:
        return None
    shape = (1, 1, given["q_length"], given["kv_length"])
    stand_in = torch.zeros(shape, dtype=given["dtype"], device=given["device"])
    run.masks.append(Mask(stand_in, mask_function, local_size))
    return stand_in


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **arguments: Any
) -> tuple[Tensor, None]:
    """Each token attends to itself alone, so its result says nothing of its place or neighbours."""
    run: Trial = STATE.get()
    # Gemma 4 hands some layers a view of the whole mask.
    given = isinstance(attention_mask, Tensor) and attention_mask.is_set_to
    mask = next((mask for mask in run.masks if given and given(mask.stand_in)), None)
    run.calls.append(Call(module, query, key, value, mask, arguments))
    own = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
    return own.transpose(1, 2).contiguous(), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask)


def frequencies(decoder: Any) -> dict[str, Tensor]:
    """Every buffer that may hold a rotation's frequencies, by its path."""
    return {name: x for name, x in decoder.named_buffers() if name.endswith("inv_freq")}


@contextmanager
def undisturbed(model: Any) -> Iterator[None]:
    """In eval mode, and uncompiled. Frequencies that follow the length are put back."""
    training = [module for module in model.modules() if module.training]
    buffers = [(*name.rpartition(".")[::2], x, x.clone()) for name, x in frequencies(model).items()]
    owners = {path: dict(vars(model.get_submodule(path))) for path, *_ in buffers}
    with lock(model.base_model), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        try:
            for module in training:
                module.training = False
            yield
        finally:
            for path, attributes in owners.items():
                (own := vars(model.get_submodule(path))).update(attributes)
                for name in own.keys() - attributes.keys():
                    del own[name]
            for path, name, buffer, content in buffers:
                if not torch.equal(buffer, content):
                    buffer.data.copy_(content)
                if getattr(owner := model.get_submodule(path), name) is not buffer:
                    setattr(owner, name, buffer)
            for module in training:
                module.training = True


def run(
    decoder: Any, tokens: list[int], positions: list[int] | None, masked: bool = False
) -> Trial:
    """Unless `masked`, the decoder is called as it is when it is served."""
    trial, given = Trial(masked), {"input_ids": tokens, "position_ids": positions}
    if masked:  # or positions that jump would be taken for packed sequences
        given["attention_mask"] = [1] * len(tokens)
    inputs = {name: torch.tensor([x], device=decoder.device) for name, x in given.items() if x}
    call = partial(type(decoder).forward, decoder, **inputs, use_cache=False, return_dict=True)
    trial.output = with_attention(decoder.config, _IMPLEMENTATION, trial, call)
    return trial
