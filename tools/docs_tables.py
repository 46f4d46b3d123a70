"""Writes the op table of docs/ops.md from the registry."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from flagops.files import write_text
from flagops.registry import OPS, Op
from flagops.runtime.schema import Parameter

PAGE = Path(__file__).resolve().parents[1] / "docs" / "ops.md"
_TABLE = re.compile(r"(<!-- table: .*? -->\n).*?(<!-- end of table -->)", re.DOTALL)


def _argument(parameter: Parameter) -> str:
    marks = "!" * parameter.mutated + "?" * parameter.optional + "[]" * ("List" in parameter.kind)
    return parameter.name + marks + (f"={parameter.default}" if parameter.has_default else "")


def _row(op: Op) -> str:
    arguments = ", ".join(map(_argument, op.schema.parameters))
    targets = ", ".join(dict.fromkeys(f"`{target.name}`" for target in op.targets))
    summary = " ".join(op.summary.split()).replace("|", r"\|")
    return f"| `{op.name}({arguments})` | {summary} | {targets or '-'} |\n"


def updated(page: str) -> str:
    table = "| Op | Purpose | Replaces |\n|---|---|---|\n"
    for family in dict.fromkeys(op.family for op in OPS.values()):
        table += f"| **{family}** | | |\n"
        table += "".join(_row(op) for op in OPS.values() if op.family == family)
    text, count = _TABLE.subn(lambda found: found[1] + table + found[2], page)
    if count != 1:
        raise ValueError(f"expected one pair of table markers, got {count}")
    return text


def main(arguments: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser(description=__doc__).parse_args(arguments)
    write_text(PAGE, updated(PAGE.read_text(encoding="utf-8")))
    print(f"wrote {PAGE}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
