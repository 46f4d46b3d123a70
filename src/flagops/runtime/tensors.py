"""Telling plain memory, which a kernel can be pointed at, from torch's other kinds of tensor."""

# ruff: noqa: SLF001 (torch shows its dispatch keys under no public name)

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from flagops.errors import UnsupportedError

_C = torch._C


def _bits(*names: str) -> int:
    sets = (_C.DispatchKeySet(_C._dispatch_key_parse(name)).raw_repr() for name in names)
    return functools.reduce(operator.or_, sets)


UNUSUAL_KEYS = ~_bits(
    *("CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA"),
    *("AutocastCPU", "AutocastCUDA"),
)
CUDA_KEY = _bits("CUDA") & ~_bits("CPU")
TRACING_KEYS = _bits("Python", "PreDispatch", "Tracer")  # of a thread
_LAZY, _SUBCLASS = _bits("Negative", "Conjugate", "ZeroTensor"), _bits("Python")
_TRANSFORMED = _bits("Functionalize", "FuncTorchBatched", "FuncTorchGradWrapper", "Batched")


def keys_of(tensor: torch.Tensor) -> int:
    return _C._dispatch_keys(tensor).raw_repr()


def each(arguments: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in arguments:
        for item in value if isinstance(value, list | tuple) else (value,):
            if isinstance(item, torch.Tensor):
                yield item


def with_copies(arguments: Sequence[Any], slots: Collection[int]) -> tuple[Any, ...]:
    """The arguments with copies of the tensors in some slots."""
    found = (x.detach().clone() if slot in slots else x for slot, x in enumerate(each(arguments)))

    def put(value: Any) -> Any:
        return next(found) if isinstance(value, torch.Tensor) else value

    return tuple([list(map(put, x)) if isinstance(x, list | tuple) else put(x) for x in arguments])


def belongs_to_dispatcher(arguments: Sequence[Any]) -> bool:
    """Whether a trace, a mode or a subclass must see the call, or no tensor has memory."""
    active = _C._dispatch_tls_local_include_set() - _C._dispatch_tls_local_exclude_set()
    if active.raw_repr() & TRACING_KEYS:
        return True
    tensors = list(each(arguments))
    if any(type(x) is not torch.Tensor and keys_of(x) & _SUBCLASS for x in tensors):
        return not _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.Python)
    return bool(tensors) and all(x.is_meta for x in tensors)  # beside real ones it is an error


def byte_span(tensor: torch.Tensor) -> int:
    """From its first byte to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its values are not its memory's until it is cloned, as for `z.conj().imag`."""
    return bool(keys_of(tensor) & _LAZY)


def lacks_memory(tensor: torch.Tensor) -> str | None:
    """What the tensor is, if there is no memory behind it."""
    if tensor.is_nested:
        return "a nested tensor"
    if keys_of(tensor) & _TRANSFORMED:
        return "a tensor inside a transform, such as vmap or functionalize"
    if tensor.layout != torch.strided or tensor.is_meta or is_lazy(tensor):
        return None  # each has a refusal of its own, or is cloned
    try:
        storage = tensor.untyped_storage()
        storage.data_ptr()
    except RuntimeError:
        return f"a {type(tensor).__name__}, which wraps other tensors"
    return "a tensor whose storage was freed" if storage.nbytes() < byte_span(tensor) else None


def refusal(name: str, got: str) -> UnsupportedError:
    return UnsupportedError(f"{name}: expected a tensor of plain memory, got {got}")
