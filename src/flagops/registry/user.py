"""Reads a user's registry file: new ops, and other implementations of registered ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flagops._files import Field, PathLike, read_yaml
from flagops.registry.load import _op
from flagops.registry.records import Op

BASE_PEER = "extended op"


@dataclass(frozen=True)
class Entry:
    op: Op
    fields: dict[str, Any]  # as written, with those inherited
    base: str = ""  # the op that it is another implementation of


def read(path: PathLike, known: Mapping[str, Entry]) -> list[Entry]:
    """Checks the whole file, and imports none of the code that it names."""
    top = read_yaml(path).record(("version", "ops"))
    top.field("version").version(1)
    entries = dict(known)
    for name, field in top.field("ops").entries().items():
        if name in entries:
            field.fail(f"this op exists; give yours another name, with `extends: {name}`")
        fields = {key.strip().lower(): value for key, value in field.entries().items()}
        values = {key: value.value for key, value in fields.items() if key != "extends"}
        base = fields["extends"].choice(entries) if "extends" in fields else ""
        if base:
            if "schema" in fields:
                fields["schema"].fail(f"expected none, since it is that of {base}")
            inherited = {**entries[base].fields, "default": {}}  # ours were measured for ours
            del inherited["implementation"]
            values = inherited | values
            peers = Field(values.get("peers", {}), f"{field.place}: peers").of(dict)
            values["peers"] = {**peers, BASE_PEER: f"torch:ops.flagops.{base}"}
        entries[name] = Entry(_op(name, Field(values, field.place)), values, base)
        if name in {entry.op.family for entry in entries.values()}:
            field.fail("expected a name that no family has")
    return [entry for name, entry in entries.items() if name not in known]
