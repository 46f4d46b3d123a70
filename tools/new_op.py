"""Adds a small working op, to be edited into yours: its entry, kernel, reference and cases."""

from __future__ import annotations

import argparse
import keyword
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from string import Template

from flagops.files import read_text, replacing, write_text
from flagops.registry.load import load

TOOLS = Path(__file__).resolve().parent
_CASE_NAMES = ("Arguments", "Cases", "Inputs", "at_sizes")


def _template(name: str) -> str:
    return (TOOLS / "templates" / f"{name}.in").read_text(encoding="utf-8")


def _cases_with_imports(path: Path, family: str) -> str:
    """The family's cases, importing all that the template uses."""
    text = read_text(path) if path.exists() else f'"""Cases of the {family} ops."""\n\n'
    if found := re.search(r"^from flagops\.cases import (\([^)]*\)|.*)\n", text, re.M):
        names = set(re.findall(r"\w+", found[1]))
        if missing := [name for name in _CASE_NAMES if name not in names]:
            added = f"from flagops.cases import {', '.join(missing)}\n"
            return text[: found.end()] + added + text[found.end() :]
        return text
    return f"{text}from flagops.cases import {', '.join(_CASE_NAMES)}\n"


def scaffold(root: Path, name: str, family: str) -> list[Path]:
    """Write the op into the checkout at `root`, or raise ValueError and change nothing."""
    for word in (name, family):
        if not re.fullmatch(r"[a-z][a-z0-9_]*", word):
            raise ValueError(f"expected a lower-case identifier, got {word!r}")
        if keyword.iskeyword(word):
            raise ValueError(f"{word!r} is a keyword")
    registry, folder = root / "ops.yaml", root / "src" / "flagops" / "kernels" / family
    ops = load(registry)
    if name in ops or any(op.family == name for op in ops.values()):
        raise ValueError(f"{registry} already has an op or family {name!r}")
    kernel, cases = folder / f"{name}.py", folder / "cases.py"
    if kernel == cases:
        raise ValueError("'cases' is the name of the family's file of cases")
    for path in (kernel, folder.with_suffix(".py")):
        if path.exists():
            raise ValueError(f"{path} exists already")
    earlier = _cases_with_imports(cases, family)
    taken = re.findall(
        r"^.*\bimport .*$|^def \w+|^\w+(?= =)", _template("kernel.py") + earlier, re.M
    )
    if any(name in re.split(r"[ ,]+", line) for line in taken):
        raise ValueError(f"{name!r} is a name that the kernel or {cases} imports or defines")

    def filled(template: str) -> str:
        return Template(_template(template)).substitute(name=name, family=family)

    sources = {kernel: filled("kernel.py"), cases: f"{earlier}\n\n{filled('cases.py')}"}
    if not folder.exists():
        sources[folder / "__init__.py"] = f'"""The {family} ops."""\n'
    with replacing(registry) as temporary:
        text = read_text(registry).rstrip() + "\n" + filled("entry.yaml")
        temporary.write_text(text, encoding="utf-8")
        load(temporary)  # YAML reads some names, such as `null`, as other things
        folder.mkdir(exist_ok=True)
        for path, source in sources.items():
            write_text(path, source)
    # Sorts the imports, and wraps the lines that a long name has pushed over the limit.
    for step in (("check", "--select=I", "--fix"), ("format",)):
        subprocess.run(
            [sys.executable, "-m", "ruff", *step, "--quiet", *sources], cwd=root, check=False
        )
    return [registry, *sources]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the op's name, such as scale_rows")
    parser.add_argument("--family", help="its folder, new or not (default: the name)")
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
