"""Prints the public surface of a release, one `kind name: value` line for each item.

    PYTHONPATH=RELEASE/src python tools/record_surface.py > tests/promises/surface-VERSION.txt

RELEASE is a checkout of the release. tests/promises holds today's code to every such record.
"""

from __future__ import annotations

import argparse
import dataclasses
import inspect
import pkgutil
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import flagops
from flagops import cli, registry
from flagops.eviction import Eviction

Items = Iterator[tuple[str, object]]

PACKAGE = Path(flagops.__file__).parent
MODULES = ("", ".authoring", ".eviction", ".hf", ".kv", ".ops", ".registry", ".errors")
# Users are handed objects of these classes, and never construct one.
HANDED_OUT = ("BatchState", "Op", "Target", "TensorSpec", "Tokens", "UBatch")
UNSTABLE = ("flagops.runtime.runner.configured",)  # the docs say so


def resolve(name: str) -> Any:
    """As `from module import attribute` would."""
    parent, _, attribute = name.rpartition(".")
    if parent and hasattr(owner := resolve(parent), attribute):
        return getattr(owner, attribute)
    return pkgutil.resolve_name(name)


def _text(root: Path, *patterns: str) -> str:
    paths = sorted(path for pattern in patterns for path in root.glob(pattern))
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


def _literal(value: object) -> object:
    if isinstance(value, int | float | str | tuple | None):
        return value
    return f"<{str(getattr(value, '__name__', value)).strip('<>')}>"


def signature(function: Any) -> str:
    """Without annotations, and with defaults that can be read back."""
    parameters = [
        p.replace(
            annotation=p.empty, default=p.empty if p.default is p.empty else _literal(p.default)
        )
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def members(cls: type) -> set[str]:
    """The public ones that flagops defines, with fields and what methods assign to `self`."""
    names: set[str] = set()
    for owner in cls.__mro__:
        if owner.__module__.startswith("flagops"):
            names |= {*vars(owner), *inspect.get_annotations(owner)}
            for targets in re.findall(r"^ +(self\..*?) = ", inspect.getsource(owner), re.M):
                names.update(re.findall(r"self\.(\w+)", targets))
    return {name for name in names if not name.startswith("_") or name == "__len__"}


def describe(name: str) -> Items:
    """A public name and, if it is a class, its members."""
    value = resolve(name)
    if not inspect.isclass(value):
        yield (
            (f"call {name}", signature(value)) if inspect.isroutine(value) else (f"name {name}", "")
        )
    elif issubclass(value, Exception):
        bases = (base.__name__ for base in value.__mro__[1:-3] if base.__module__ == "builtins")
        yield f"error {name}", " ".join(bases)
    else:
        plain = value.__name__ in HANDED_OUT or hasattr(value, "__members__")
        yield (f"name {name}", "") if plain else (f"call {name}", signature(value))
        for member in sorted(members(value)):
            if inspect.isroutine(method := getattr(value, member, None)) and callable(method):
                yield f"call {name}.{member}", signature(method)
            else:
                yield f"name {name}.{member}", ""


def public_names(root: Path) -> list[str]:
    """Those in an `__all__`, and those that the docs, examples and templates use."""
    names = {"flagops.__version__"}
    for module in MODULES:
        with suppress(ImportError, AttributeError):  # an earlier release lacks some
            names.update(f"flagops{module}.{x}" for x in resolve(f"flagops{module}").__all__)
    text = _text(root, "README.md", "docs/*.md", "examples/**/*.py", "tools/templates/*.py.in")
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", text))))
    for module, imported in re.findall(r"from (flagops\S*) import ([\w, ]+)", text):
        for word in re.findall(r"\w+", imported):
            names.add(f"{module}.{word}")
            if inspect.ismodule(value := resolve(f"{module}.{word}")):
                used = re.findall(rf"(?<![\w.]){word}\.(\w+)", text)
                names.update(f"{module}.{word}.{x}" for x in used if hasattr(value, x))
        defined = vars(resolve(module)).items()
        own = {word for word, x in defined if getattr(x, "__module__", "") == module}
        names.update(f"{module}.{word}" for word in own & quoted)
    return sorted(names - set(UNSTABLE))


def _ops() -> Items:
    for name, op in registry.OPS.items():
        yield f"schema {name}", str(getattr(torch.ops.flagops, name).default._schema)
        yield f"shape {name}", signature(op.cases.make)  # the keys of a shapes file
        yield f"default {name} family", op.family
        yield f"default {name} on", " ".join(sorted(op.default)) or "none"
        for target in reversed(op.targets):  # the first signature of a name decides
            on = [kind for kind in ("cpu", "cuda") if op.is_on(kind, target)]
            on += [f"compiled-{kind}" for kind in sorted(target.compiled)]
            yield f"default {name} {target.name}", " ".join(on) or "none"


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
            facts = {"default": _literal(action.default), "nargs": action.nargs}
            facts["required"] = action.required and action.nargs != "*"
            facts["choices"] = list(action.choices or ())
            facts["repeats"] = isinstance(action, argparse._AppendAction)
            given = {k: v for k, v in facts.items() if v not in (None, []) and v is not False}
            positionals = parser._get_positional_actions()
            for place in action.option_strings or [str(positionals.index(action) + 1)]:
                yield f"flag {command} {place}", given


def _defaults() -> Items:
    cache = resolve("flagops.hf.PagedCache")
    options = vars(inspect.getmodule(cache))["Options"]
    for name, value in vars(options()).items():
        yield f"default hf {name}", repr(value)
    yield "default hf page_size", options().page_size
    plain = vars(Eviction())
    for name in vars(inspect.getmodule(Eviction))["PRESETS"]:
        preset = Eviction.preset(name)
        fields = (field.name for field in dataclasses.fields(preset) if field.init)
        changes = {x: getattr(preset, x) for x in fields if getattr(preset, x) != plain[x]}
        yield f"default preset {name}", changes
    for field in dataclasses.fields(next(iter(flagops.status().values()))):
        yield f"status {field.name}", ""


def settings() -> dict[str, str]:
    """All that is not reached by importing a name."""
    read = re.findall(r'"(FLAGOPS_[A-Z_]+|XDG_[A-Z_]+|CC)"', _text(PACKAGE, "**/*.py"))
    variables = ((f"env {name}", "") for name in sorted(read))
    items = (*_ops(), *_flags("flagops", parser()), *_defaults(), *variables)
    return {key: str(value) for key, value in items}


def main() -> None:
    root = PACKAGE.parents[1]
    items: dict[str, object] = {}
    seen = set()
    for name in public_names(root):
        value = resolve(name)
        described = list(describe(name))
        items.update(described[:1] if id(value) in seen else described)  # a class's members, once
        seen.add(id(value))
    items |= settings()
    named = re.findall(r"flagops\.[\w.]+:[\w.]+", _text(root, "ops.yaml", "docs/*.md"))
    items |= {f"code {name}": "" for name in sorted(named)}
    for key, value in items.items():
        print(f"{key}: {value}" if value != "" else key)


if __name__ == "__main__":
    main()
