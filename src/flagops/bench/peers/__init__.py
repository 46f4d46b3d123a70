"""The other implementations that an op is timed against."""

from __future__ import annotations

import functools
import importlib.util
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverloadPacket
from torch.utils.weak import WeakIdKeyDictionary

from flagops.errors import UnsupportedError
from flagops.patch import status
from flagops.registry import Op
from flagops.runtime.schema import schema_of
from flagops.vllm import installed

EAGER, INDUCTOR, VLLM = "PyTorch", "Inductor", "vLLM"
Run = Callable[..., Any]
_prepared: WeakIdKeyDictionary = WeakIdKeyDictionary()


class GpuPeer(NamedTuple):
    function: str  # "module:function", imported only when it is about to be timed
    adapter: Run | None = None  # none where it takes the op's own arguments


def require(condition: bool, wanted: str) -> None:
    if not condition:
        raise UnsupportedError(f"supports only {wanted}")


def once(tensor: torch.Tensor, form: str, prepare: Callable[[], Any]) -> Any:
    """`tensor` in a form that an engine has ready: made once, and so never timed."""
    forms = _prepared.setdefault(tensor, {})
    if form not in forms:
        forms[form] = prepare()
    return forms[form]


def names(op: Op) -> list[str]:
    return [EAGER, INDUCTOR, *op.peers]


def _resolve(name: str) -> Any:
    """Looked up afresh each time, since enable() and disable() change what a name means."""
    if not importlib.util.find_spec(name.partition(":")[0].partition(".")[0]):
        raise UnsupportedError("not installed")
    try:
        return pkgutil.resolve_name(name)
    except AttributeError:
        raise UnsupportedError("this build lacks the op") from None


def _with_extras(op: Op, packet: OpOverloadPacket) -> Run:
    """`packet`, given the neutral values of the trailing arguments that this build insists on."""
    if not (live := schema_of(packet).arguments):
        raise UnsupportedError("this build has only a stub")
    neutral = {name: value for target in op.targets for name, value in target.extras.items()}
    extras = [neutral[x.name] for x in live if x.name in neutral and not x.has_default_value()]
    return (lambda *arguments: packet(*arguments, *extras)) if extras else packet


def load(op: Op, name: str, device: torch.device) -> Run:
    if name == EAGER:
        return op.reference
    if name == INDUCTOR:
        torch.compiler.reset()  # each shape gets code of its own, and no limit on recompiles bites
        return torch.compile(op.reference, dynamic=False)
    if name == VLLM and not installed.is_installed():
        raise UnsupportedError("not installed")
    installed.load_extension()  # it would abort after FlagGems, which defines the same names
    found = _resolve(op.peers[name].name)
    if isinstance(found, OpOverloadPacket):
        return _with_extras(op, found)
    if not isinstance(found, GpuPeer):
        return found
    if device.type != "cuda":
        raise UnsupportedError("needs a GPU")
    function = _resolve(found.function)
    return functools.partial(found.adapter, function) if found.adapter else function


def _calls_to_us() -> int:
    return sum(record.calls + record.fallbacks for record in status().values())


@contextmanager
def unpatched() -> Iterator[None]:
    """Refuses a peer that reaches any op of ours in the block, however many calls down."""
    before = _calls_to_us()
    try:
        yield
    finally:
        if _calls_to_us() != before:
            raise UnsupportedError(
                "flagops is patched into it; call disable() to time the original"
            )
