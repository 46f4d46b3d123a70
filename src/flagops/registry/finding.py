"""Finds the code that a user names, and never other code of the same name in its place.

Python keeps one module of each name. So a module beside a user's file is refused where an earlier
folder, an installed package or a loaded module has taken its name, or that of one which it imports.
"""

from __future__ import annotations

import ast
import difflib
import importlib.util
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

OWN: set[str] = set()  # the code that flagops' own ops.yaml names
_folders: set[Path] = set()  # in which users' code has been looked for
_scanned: dict[tuple[Path, str, int], set[str]] = {}  # since each name in a file is checked again
_MOVED = "flagops' own code can move between releases, and `flagops list --code` shows its names"


def _files(name: str, folder: Path | None = None) -> dict[str, str]:
    """The files of a module and its packages: in `folder`, or those that Python would run.

    It imports nothing. A package without an `__init__.py` has no file.
    """
    files, module, path = dict[str, str](), "", [str(folder)]
    for part in name.split("."):
        module = f"{module}.{part}".lstrip(".")
        if not folder and module in sys.modules:
            loaded = getattr(sys.modules[module], "__dict__", {})
            origin, path = loaded.get("__file__"), list(loaded.get("__path__", ()))
            origin = origin or (None if path else "a loaded module")
        else:
            anywhere = not folder and module == part
            spec = importlib.util.find_spec(part) if anywhere else PathFinder.find_spec(part, path)
            if not spec:
                break
            origin, path = spec.origin, list(spec.submodule_search_locations or ())
        files |= {module: origin} if origin else {}
    return files


def _imports(file: Path, package: str) -> set[str]:
    """The modules that a file may import, in its functions too."""
    if (key := (file, package, file.stat().st_mtime_ns)) not in _scanned:
        _scanned[key] = set(_scan(file, package))
    return _scanned[key]


def _scan(file: Path, package: str) -> Iterator[str]:
    nodes: list[ast.AST] = []
    with suppress(SyntaxError, ValueError):  # importing it will say so
        nodes = list(ast.walk(ast.parse(file.read_bytes()))) if file.suffix == ".py" else []
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            if ast.unparse(node.func).endswith(("import_module", "__import__")):
                yield str(node.args[0].value)


def _is_same(file: Path, other: Path) -> bool:
    """An installed copy will do. One beside another user's file has its own neighbours."""
    if not other.is_file() or other.samefile(file):
        return other.is_file()
    is_installed = "site-packages" in other.parts or _folders.isdisjoint(other.resolve().parents)
    return is_installed and other.read_bytes() == file.read_bytes()


def _check(folder: Path, waiting: list[str]) -> None:
    seen = set()
    while waiting:
        if not re.fullmatch(r"(?!flagops\b)\w+(\.\w+)*", name := waiting.pop().removesuffix(".*")):
            continue
        for module, file in _files(name, folder).items():
            if module in seen:
                continue
            seen.add(module)
            other = [None, *_files(module).values()][-1]
            if not other or not _is_same(Path(file), Path(other)):
                raise ImportError(
                    f"expected the module {module} to be {file}, got {other}, which Python finds "
                    "first under that name; rename one of them"
                )
            is_package = Path(file).stem == "__init__"
            waiting += _imports(Path(file), module if is_package else module.rpartition(".")[0])


def search(folder: Path, modules: Iterable[str] = (), script: Path | None = None) -> None:
    """Adds `folder` to Python's path, for these modules or the imports of `script`.

    Raises ImportError, and adds nothing, if other code would run in place of some in `folder`.
    """
    before = list(sys.path)
    sys.path += [str(folder)] * (str(folder) not in before)
    importlib.invalidate_caches()
    try:
        _check(folder, [*modules, *(_imports(script, "") if script else ())])
    except BaseException:
        sys.path[:] = before
        raise
    _folders.add(folder)


def resolve(name: str) -> Any:
    """`module:attribute`. If it is or imports code of ours that is gone, the error says so."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        lacking = error.name if isinstance(error, ImportError) else name
        if not (lacking or "").startswith("flagops.") or name in OWN:
            raise
        if not name.startswith("flagops."):
            raise ImportError(f"{error}; import what `flagops.authoring` has from there") from error
        same = [own for own in OWN if own.partition(":")[2] == name.partition(":")[2]]
        close = difflib.get_close_matches(name, same, n=1, cutoff=0)
        raise ImportError(f"{_MOVED}; did you mean {close[0]}?" if close else _MOVED) from error
