"""An op's compiled plans, by the signature of the call."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from typing import Any, NamedTuple

import torch

from flagops.runtime import tensors
from flagops.runtime.spec import TensorSpec

# For one op, at about 5 KB each. An engine has a few weight shapes at hundreds of row counts.
_MAX_PLANS = 4096
_caches: weakref.WeakSet[PlanCache] = weakref.WeakSet()


def signature(value: Any, found: list[torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        found.append(value)
        layout = value.dtype, value.shape, value.stride(), value.device, value.data_ptr() % 16 == 0
        stored = value.untyped_storage().nbytes() > 0
        return *layout, stored, tensors.keys_of(value) & tensors.UNUSUAL_KEYS
    if isinstance(value, list | tuple):
        return tuple([signature(item, found) for item in value])
    return type(value), value


class Plan(NamedTuple):
    programs: list[Any]
    results: list[TensorSpec]
    native_keys: set[bytes]  # under which the driver replays it


class PlanCache:
    def __init__(self) -> None:
        # The oldest first: a plan, or the slots to copy.
        self.plans: OrderedDict[Any, Plan | frozenset[int]] = OrderedDict()
        self.native: dict[bytes, bytes] = {}  # the driver reads it
        _caches.add(self)

    def add(self, key: Any, plan: Plan | frozenset[int]) -> None:
        self.plans[key] = plan
        if len(self.plans) > _MAX_PLANS:
            _, oldest = self.plans.popitem(last=False)
            for native_key in tuple(oldest.native_keys) if isinstance(oldest, Plan) else ():
                self.native.pop(native_key, None)

    def clear(self) -> None:
        self.plans.clear()
        self.native.clear()


def clear_all() -> None:
    for cache in _caches:
        cache.clear()
