"""Adds a small working op, to be edited into yours: its entry, kernel, reference and cases."""

from __future__ import annotations

import argparse
import keyword
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from string import Template

from flagops.files import read_text, replacing, write_text
from flagops.registry.load import load

TOOLS = Path(__file__).resolve().parent


def _template(name: str) -> str:
    return (TOOLS / "templates" / f"{name}.in").read_text(encoding="utf-8")


def scaffold(root: Path, name: str, family: str) -> list[Path]:
    """Write the op into the checkout at `root`, or raise ValueError and change nothing."""
    for word in (name, family):
        if not re.fullmatch(r"[a-z][a-z0-9_]*", word):
            raise ValueError(f"expected a lower-case identifier, got {word!r}")
    imports = re.findall(r"^.*\bimport .*$", _template("kernel.py") + _template("cases.py"), re.M)
    if keyword.iskeyword(name) or any(name in re.split(r"[ ,]+", line) for line in imports):
        raise ValueError(f"{name!r} is a keyword, or a name that the kernel's module imports")
    registry, kernels = root / "ops.yaml", root / "src" / "flagops" / "kernels"
    ops = load(registry)
    if name in ops or any(op.family == name for op in ops.values()):
        raise ValueError(f"{registry} already has an op or family {name!r}")
    sources = {kernels / f"{name}.py": "kernel.py", kernels / f"{name}_cases.py": "cases.py"}
    for path in sources:
        if path.exists():
            raise ValueError(f"{path} exists already")

    def filled(template: str) -> str:
        return Template(_template(template)).substitute(name=name, family=family)

    with replacing(registry) as temporary:
        text = read_text(registry).rstrip() + "\n" + filled("entry.yaml")
        temporary.write_text(text, encoding="utf-8")
        load(temporary)  # YAML reads some names, such as `null`, as other things
        for path, template in sources.items():
            write_text(path, filled(template))
    return [registry, *sources]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the op's name, such as scale_rows")
    parser.add_argument("--family", help="a group that include= can name (default: the name)")
    options = parser.parse_args(arguments)
    try:
        written = scaffold(TOOLS.parent, options.name, options.family or options.name)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    for path in written:
        print(f"wrote {path.relative_to(TOOLS.parent)}")
    print(
        f"Next: python tools/docs_tables.py && pytest tests/kernels tests/tools -k {options.name}"
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
