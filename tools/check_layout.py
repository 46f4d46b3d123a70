"""Checks the rules of the layout that ruff and import-linter have no setting for."""

from __future__ import annotations

import ast
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

MOST_FILES, MOST_LINES = 16, 400


def _imports(tree: ast.AST) -> Iterator[tuple[int, list[str]]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((node.lineno, (prefix + alias.name).split(".")) for alias in node.names)


def _private_imports(file: Path, source: Path) -> Iterator[str]:
    """A name with an underscore is for the package that it lies in."""
    package = list(file.relative_to(source).parent.parts)
    for line, parts in _imports(ast.parse(file.read_bytes())):
        for depth, part in enumerate(parts):
            if parts[0] == package[0] and part.startswith("_") and not part.endswith("__"):
                owner = parts[:depth]
                if len(owner) > 2 and not source.joinpath(*owner).is_dir():
                    owner = owner[:-1]  # a module's package; a top-level module is its own
                if package[: len(owner)] != owner:
                    yield f"{file}:{line}: {'.'.join(parts)} is private to {'.'.join(owner)}"


def problems(source: Path) -> Iterator[str]:
    files = sorted(path for path in source.rglob("*") if path.suffix in (".py", ".c", ".h"))
    modules = [file for file in files if file.suffix == ".py"]
    for folder, count in Counter(file.parent for file in modules).items():
        if count > MOST_FILES:
            yield f"{folder}: {count} Python files; at most {MOST_FILES} are allowed"
    for file in files:
        if (count := len(file.read_bytes().splitlines())) > MOST_LINES:
            yield f"{file}: {count} lines; at most {MOST_LINES} are allowed"
    for file in modules:
        yield from _private_imports(file, source)


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(__file__).parents[1] / "src")) or None)
