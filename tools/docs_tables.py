"""Writes the tables of docs/ops.md and docs/models.md, from the registry and the families."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from flagops.families import ATTENTION, FAMILIES, FUSED, HF, LAYERS, OFFICIAL, VLLM_CPU, Family
from flagops.files import write_text
from flagops.registry import OPS, Op
from flagops.runtime.schema import Parameter

DOCS = Path(__file__).resolve().parents[1] / "docs"
_TABLE = re.compile(r"(<!-- table: .*? -->\n).*?(<!-- end of table -->)", re.DOTALL)


def _argument(parameter: Parameter) -> str:
    marks = "!" * parameter.mutated + "?" * parameter.optional + "[]" * ("List" in parameter.kind)
    return parameter.name + marks + (f"={parameter.default}" if parameter.has_default else "")


def _row(op: Op) -> str:
    arguments = ", ".join(map(_argument, op.schema.parameters))
    targets = ", ".join(dict.fromkeys(f"`{target.name}`" for target in op.targets))
    summary = " ".join(op.summary.split()).replace("|", r"\|")
    return f"| `{op.name}({arguments})` | {summary} | {targets or '-'} |\n"


def _ops() -> str:
    table = "| Op | Purpose | Replaces |\n|---|---|---|\n"
    for family in dict.fromkeys(op.family for op in OPS.values()):
        table += f"| **{family}** | | |\n"
        table += "".join(_row(op) for op in OPS.values() if op.family == family)
    return table


def _models() -> str:
    """Types that differ only in name share a row."""
    rows: dict[tuple[str, ...], list[str]] = {}
    for kind, family in FAMILIES.items():
        rows.setdefault(_cells(family), []).append(f"{family.title} (`{kind}`)")
    table = "| Models | Layers | Official 0.36 | `vllm-cpu` 0.32 | `flagops.hf` |\n"
    table += "|---|---|---|---|---|\n"
    for cells in sorted(
        rows, key=lambda cells: (cells[0] != ATTENTION, cells[0], cells.count("-"))
    ):
        table += f"| {' | '.join([', '.join(rows[cells]), *cells])} |\n"
    return table


def _cells(family: Family) -> tuple[str, ...]:
    layers = ", ".join(kind + " (vLLM's)" * (not LAYERS[kind]) for kind in family.layers)
    marks = ["yes" if where in family.tested else "-" for where in (OFFICIAL, VLLM_CPU, HF)]
    return layers, *marks[:2], "fused too" if FUSED in family.tested else marks[2]


PAGES = {DOCS / "ops.md": _ops, DOCS / "models.md": _models}


def updated(page: str, table: str) -> str:
    text, count = _TABLE.subn(lambda found: found[1] + table + found[2], page)
    if count != 1:
        raise ValueError(f"expected one pair of table markers, got {count}")
    return text


def main(arguments: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser(description=__doc__).parse_args(arguments)
    for page, table in PAGES.items():
        write_text(page, updated(page.read_text(encoding="utf-8"), table()))
        print(f"wrote {page}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
