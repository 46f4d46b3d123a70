"""Prints the names that a release's user docs show, one `kind name: value` line for each.

    PYTHONPATH=RELEASE/src python tools/record_surface.py > tests/promises/surface-VERSION.txt

RELEASE is a checkout of the release. tests/promises holds today's code to every such record.
"""

from __future__ import annotations

import argparse
import dataclasses
import inspect
import pkgutil
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import flagops
from flagops import cli, registry
from flagops.errors import FileFormatError
from flagops.eviction import Eviction

Items = Iterator[tuple[str, object]]

PACKAGE = Path(flagops.__file__).parent
PAGES = ("README.md", "docs/*.md", "examples/own_ops/*.py")
NOT_FOR_USERS = ("development.md",)
MODULES = ("", ".authoring", ".errors", ".eviction", ".hf", ".kv", ".weights")
# Users are handed these objects, so only their members are shown: on the pages with this word.
HANDED_OUT = {
    "target": ("flagops.runtime.plan.Target", "Launch"),
    "tensor": ("flagops.runtime.spec.TensorSpec", "Launch"),
    "inputs": ("flagops.authoring.Inputs", "Cases"),
    "tokens": ("flagops.eviction.Tokens", "Traits"),
    "ubatch": ("flagops.kv.UBatch", "init_batch"),
    "state": ("flagops.kv.BatchState", "init_batch"),
}
# The docs use these words for something else, or call them unstable.
NOT_MEANT = r"PagedCache\.update|target\.(arch|workers)|runtime\.runner|tune --output|\.Inputs\."
NOT_MEANT += r"|Evictor\.eviction|Traits\.totals"
# In each file, the unknown key `?` draws a list of the known ones.
_OP = "version: 1\nops:\n  a: {extends: moe_sum, implementation: 'a:b', %s}"
_FILES = {
    "config": "'?': 1",
    "eviction": "eviction: {'?': 1}",
    "op": _OP % "'?': 1",
    **{
        kind: _OP % f"targets: [{{{kind}: 'a:b', '?': 1}}]"
        for kind in ("dispatcher", "function", "layer")
    },
}


def resolve(name: str) -> Any:
    """As `from module import attribute` would."""
    parent, _, attribute = name.rpartition(".")
    if name in HANDED_OUT:
        return resolve(HANDED_OUT[name][0])
    if parent and hasattr(owner := resolve(parent), attribute):
        return getattr(owner, attribute)
    return pkgutil.resolve_name(name)


def signature(function: Any, shown: Callable[[str], bool] = bool) -> str:
    """Of the shown parameters. `_1` holds the place of another, and `...` is any default."""
    given = inspect.signature(function).parameters.values()
    kept: list[inspect.Parameter] = []
    for place, p in reversed(list(enumerate(p for p in given if p.name not in ("self", "cls")))):
        holds_a_place = p.kind == p.POSITIONAL_OR_KEYWORD and (
            p.default is p.empty or any(later.kind == p.kind for later in kept)
        )
        if shown(p.name) or holds_a_place or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            name = p.name if shown(p.name) else f"_{place}"
            kept.insert(0, p.replace(name=name, annotation=p.empty))
            if p.default is not p.empty:
                kept[0] = kept[0].replace(default=...)
    return str(inspect.Signature(kept)).replace("Ellipsis", "...")


def members(cls: type) -> set[str]:
    """The public ones that flagops defines, with fields and what methods assign to `self`."""
    names: set[str] = set()
    for owner in cls.__mro__:
        if owner.__module__.startswith("flagops"):
            names |= {*vars(owner), *inspect.get_annotations(owner)}
            for targets in re.findall(r"^ +(self\..*?) = ", inspect.getsource(owner), re.M):
                names.update(re.findall(r"self\.(\w+)", targets))
    return {name for name in names if not name.startswith("_")}


def describe(name: str, shown: Callable[[str], bool] = bool) -> Items:
    """A name and, if it is a class, its members."""
    value = resolve(name)
    if not inspect.isclass(value):
        routine = inspect.isroutine(value)
        yield (f"call {name}", signature(value, shown)) if routine else (f"name {name}", "")
    elif issubclass(value, Exception):
        bases = (base.__name__ for base in value.__mro__[1:-3] if base.__module__ == "builtins")
        yield f"error {name}", " ".join(bases)
    else:
        plain = name in HANDED_OUT or value.__name__ == "Inputs" or hasattr(value, "__members__")
        yield (f"name {name}", "") if plain else (f"call {name}", signature(value, shown))
        for member in sorted(filter(shown, members(value))):
            if inspect.isroutine(method := getattr(value, member, None)) and callable(method):
                yield f"call {name}.{member}", signature(method, shown)
            else:
                yield f"name {name}.{member}", ""


def _ops() -> Items:
    for name, op in registry.OPS.items():
        yield f"schema {name}", str(getattr(torch.ops.flagops, name).default._schema)
        yield f"call flagops.ops.{name}", signature(getattr(flagops.ops, name))
        yield f"family {name}", op.family
        _, *sizes = inspect.signature(op.cases.make).parameters.values()
        keys = (f"{p.name}{'' if p.default is p.empty else '=...'}" for p in sizes)
        yield f"shape {name}", f"(*, {', '.join(keys)})"  # as a shapes file has them


def parser() -> argparse.ArgumentParser:
    """The one that `main` builds, caught as it starts to parse."""
    stop: dict[str, Any] = {"autospec": True, "side_effect": SystemExit}
    with mock.patch("argparse.ArgumentParser.parse_args", **stop) as parse, suppress(SystemExit):
        cli.main([])
    return parse.call_args.args[0]


def _flags(command: str, parser: argparse.ArgumentParser) -> Items:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield from _flags(f"{command} {name}", child)
        elif not isinstance(action, argparse._HelpAction):
            facts: dict[str, object] = {"nargs": action.nargs}
            facts["required"] = action.required and action.nargs != "*"
            facts["choices"] = list(action.choices or ())
            facts["repeats"] = isinstance(action, argparse._AppendAction)
            given = {k: v for k, v in facts.items() if v not in (None, []) and v is not False}
            positionals = parser._get_positional_actions()
            for place in action.option_strings or [str(positionals.index(action) + 1)]:
                yield f"flag {command} {place}", given


def _keys() -> Iterator[tuple[str, Collection[str]]]:
    with tempfile.TemporaryDirectory() as folder:
        for kind, text in _FILES.items():
            (file := Path(folder, "file.yaml")).write_text(text, encoding="utf-8")
            try:
                flagops.register(file) if "ops:" in text else flagops.enable(config=file)
            except FileFormatError as error:
                yield kind, str(error).partition("choose from ")[2].split(", ")
    options = vars(inspect.getmodule(resolve("flagops.hf.PagedCache")))["Options"]
    yield "hf", [field.name for field in dataclasses.fields(options)]
    yield "preset", vars(inspect.getmodule(Eviction))["PRESETS"]
    yield "status", [x.name for x in dataclasses.fields(next(iter(flagops.status().values())))]
    # Variables, and what vLLM's users see: metrics and quantisations.
    sources = (path.read_text(encoding="utf-8") for path in PACKAGE.parent.glob("flagops*/**/*.py"))
    pattern = r'"(FLAGOPS_[A-Z_]+|XDG_[A-Z_]+|CC|flagops_[a-z0-9_]+)"'
    yield "word", sorted({word for source in sources for word in re.findall(pattern, source)})


def settings() -> dict[str, str]:
    """All that is not reached by importing a name."""
    keys = ((f"key {kind} {key}", "") for kind, known in _keys() for key in known)
    return {key: str(value) for key, value in (*_ops(), *_flags("flagops", parser()), *keys)}


def _code(path: Path) -> str:
    """What a page sets as code."""
    text = path.read_text(encoding="utf-8")
    found = re.findall(r"```.*?```|`[^`]+`", text, re.S)
    return text if path.suffix == ".py" else "\n".join(found)


def _names(pages: list[str]) -> list[str]:
    words, code = _words(pages), "\n".join(pages)
    modules = (f"flagops{module}" for module in MODULES)
    names = {f"{x}.{word}" for x in modules for word in resolve(x).__all__ if word in words}
    for module, imported in re.findall(r"from (flagops\S*) import ([\w, ]+)", code):
        names.update(f"{module}.{word}" for word in re.findall(r"\w+", imported))
    names.update(x.replace(":", ".") for x in re.findall(r"flagops\.[\w.]+:\w+", code))
    names.update(f"flagops.cases.{word}" for word in ("Cases", "Inputs"))
    return sorted({*names, *HANDED_OUT})


def _words(pages: list[str]) -> set[str]:
    code = "\n".join(pages)
    return {*re.findall(r"\w+", code), *re.findall(r"[\w-]+", code)}


def main() -> None:
    paths = sorted(path for pattern in PAGES for path in PACKAGE.parents[1].glob(pattern))
    pages = [_code(path) for path in paths if path.name not in NOT_FOR_USERS]
    items: dict[str, object] = {}
    for name in _names(pages):  # a member or a parameter counts on the pages that show its owner
        owner = HANDED_OUT[name][1] if name in HANDED_OUT else name.rpartition(".")[2]
        beside = [page for page in pages if owner in _words([page])]
        (key, value), *inside = describe(name, _words(beside).__contains__)
        items[key] = value
        for key, own in inside:
            member = key.rpartition(".")[2]
            is_parameter = member in _words([str(value)]) and f".{member}" not in "".join(beside)
            bases = (x for x in resolve(name).__bases__ if x.__module__.startswith("flagops"))
            is_inherited = any(hasattr(base, member) for base in bases)
            if not is_parameter and not is_inherited:
                items[key] = own
    words = _words(pages)
    for key, value in settings().items():
        word = re.split("[ .]", key)[-1]
        if word in words or word.isdigit() or word.endswith("-penalty"):  # as `--*-penalty`
            items[key] = value
    for key, value in items.items():
        if not re.search(NOT_MEANT, key):
            print(f"{key}: {value}" if value != "" else key)


if __name__ == "__main__":
    main()
