"""The ops of `ops.yaml`, each defined as `torch.ops.flagops.<name>`."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from flagops.checks import suggestion
from flagops.errors import ArgumentError
from flagops.files import Field, PathLike, expanded
from flagops.registry import finding, load
from flagops.registry.records import Op

__all__ = ["OPS", "Op", "register", "select"]

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the file in the package; a checkout keeps it at the root.
_FILE = next(p for p in (_PACKAGE / "ops.yaml", _PACKAGE.parents[1] / "ops.yaml") if p.exists())

OPS: dict[str, Op] = {}
FILES: dict[str, list[str]] = {}  # users' registry files, and their ops
_libraries: dict[str, torch.library.Library] = {}  # one for each op, so that it can be taken back


def writes_only(*arguments: Any, **keywords: Any) -> None:
    """The fake kernel of an op whose results go to its arguments: there is nothing to describe."""


def fake_kernel(op: Op) -> Callable[..., Any]:
    """The shapes of returned tensors come from the reference, which is plain PyTorch."""

    def fake(*arguments: Any) -> Any:
        op.schema.outputs(arguments)  # the compiled graph runs where none requires grad
        if not op.schema.returns:
            return None
        results = op.reference(*op.schema.complete(arguments))
        if isinstance(results, torch.Tensor):
            return results.new_empty(results.shape)
        return tuple(result.new_empty(result.shape) for result in results)

    return fake


def destroy(library: torch.library.Library) -> None:
    """Takes back all that a library has registered."""
    library._destroy()  # noqa: SLF001 (torch's public way is to wait for the garbage collector)


def _define(op: Op) -> None:
    def kernel(*arguments: Any) -> Any:
        return OPS[op.name].runner.call(*arguments)

    library = _libraries[op.name] = torch.library.Library("flagops", "FRAGMENT")
    library.define(op.name + op.schema.text, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(op.name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"flagops::{op.name}", fake_kernel(op), lib=library)
    OPS[op.name] = op


@contextmanager
def all_or_nothing() -> Iterator[None]:
    """Takes back the files that a failing block has registered, before anything uses their ops."""
    known, path = set(FILES), set(sys.path)
    try:
        yield
    except BaseException:
        for file in FILES.keys() - known:
            for name in FILES.pop(file):
                del OPS[name]
                destroy(_libraries.pop(name))
            if (folder := str(Path(file).parent)) in sys.path and folder not in path:
                sys.path.remove(folder)
        raise


def _code_names(value: Any) -> Iterator[str]:
    """Each `module:attribute` in an entry, those of its targets too."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _code_names(item)
    elif isinstance(value, str) and re.fullmatch(r"[\w.]+:[\w.]+", value):
        yield value


def _locate(ops: dict[str, Op], path: PathLike, folder: Path) -> None:
    """Refuses names that lead nowhere in flagops, or to other code than that beside the file."""
    known, modules = OPS | ops, set()
    for op in ops.values():
        written = set(_code_names(op.written))
        modules |= {name.partition(":")[0] for name in written}
        inherited = known[op.base].code.values() if op.base else ()
        folders = {code.name: code.folder for code in inherited} | dict.fromkeys(written, folder)
        for code in op.code.values():
            if not code.name.startswith("flagops."):
                code.folder = folders.get(code.name)
            elif code.name not in finding.OWN:
                _ = code.value
    try:
        finding.search(folder, sorted(modules))
    except ImportError as error:
        Field(None, str(path)).fail(str(error))


def register(path: PathLike) -> list[str]:
    """Add the ops of a file like `ops.yaml`, and return their names. A second call does nothing.

    The file names code, which is imported when an op is used: from Python's path, or else from the
    file's own folder. A module there must not share its name with another. If the file is wrong,
    nothing is added.
    """
    file = expanded(path).resolve()
    if str(file) not in FILES:
        ops = load.load(path, OPS)
        _locate(ops, path, file.parent)
        for op in ops.values():
            _define(op)
        FILES[str(file)] = list(ops)
    return list(FILES[str(file)])


def origin(name: str) -> str:
    """The op that `name` is an implementation of: itself, unless it extends another."""
    return origin(OPS[name].base) if OPS[name].base else name


def select(names: str | Iterable[str]) -> list[Op]:
    """The ops with these op or family names, in any letter case, in the registry's order."""
    known = dict.fromkeys([*OPS, *(op.family for op in OPS.values())])
    wanted = set()
    for name in names.split(",") if isinstance(names, str) else names:
        if not isinstance(name, str):
            raise TypeError(f"expected an op or family name, got {name!r}")
        word = name.strip().lower()
        if word and word not in known:
            raise ArgumentError(f"unknown op or family {name.strip()!r}; {suggestion(word, known)}")
        wanted.add(word)
    return [op for op in OPS.values() if op.name in wanted or op.family in wanted]


for _op in load.load(_FILE).values():
    _define(_op)
    finding.OWN.update(code.name for code in _op.code.values())
