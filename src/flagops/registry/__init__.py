"""The ops of `ops.yaml`, each defined as `torch.ops.flagops.<name>`."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from flagops._errors import suggestion
from flagops.registry.load import load
from flagops.registry.records import Op

__all__ = ["OPS", "Op", "select"]

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the file in the package; a checkout keeps it at the root.
_FILE = next(p for p in (_PACKAGE / "ops.yaml", _PACKAGE.parents[1] / "ops.yaml") if p.exists())

OPS: dict[str, Op] = {}
_library = torch.library.Library("flagops", "FRAGMENT")


def writes_only(*arguments: Any, **keywords: Any) -> None:
    """The fake kernel of every op: results go to arguments, so there is nothing to describe."""


def _define(op: Op) -> None:
    def kernel(*arguments: Any) -> None:
        OPS[op.name].runner.call(*arguments)

    _library.define(op.name + op.schema.text, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(op.name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"flagops::{op.name}", writes_only, lib=_library)
    OPS[op.name] = op


def select(names: str | Iterable[str]) -> list[Op]:
    """The ops with these op or family names, in any letter case, in the registry's order."""
    known = dict.fromkeys([*OPS, *(op.family for op in OPS.values())])
    wanted = set()
    for name in names.split(",") if isinstance(names, str) else names:
        if not isinstance(name, str):
            raise TypeError(f"expected an op or family name, got {name!r}")
        word = name.strip().lower()
        if word and word not in known:
            raise ValueError(f"unknown op or family {name.strip()!r}; {suggestion(word, known)}")
        wanted.add(word)
    return [op for op in OPS.values() if op.name in wanted or op.family in wanted]


for _op in load(_FILE).values():
    _define(_op)
