"""Reads a registry file into `Op` records. A wrong entry fails with its file, op and field."""

from __future__ import annotations

import contextlib
import keyword
import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from flagops.checks import quoted
from flagops.files import YAML_BYTES, Field, PathLike, read_yaml
from flagops.registry.records import DEVICE_KINDS, Code, Op, PatchTarget
from flagops.runtime.schema import Schema
from flagops.runtime.spec import FLOATS, dtype_name

DTYPES = {dtype_name(dtype): dtype for dtype in reversed(FLOATS)}  # the first is benchmarked
BASE_PEER = "extended op"

_MOST_OPS = 500
_NAME_LENGTH = 300
_BRACKETS = 200  # torch's parser recurses on each, in C++
_OP_KEYS = (
    *("family", "summary", "schema", "implementation", "reference", "cases"),
    *("dtypes", "default", "targets", "peers", "mixed_devices", "batch_invariant", "tolerance"),
)
_TARGET_KEYS = {
    "dispatcher": ("schema", "extras", "adapter", "define", "warm_up"),
    "function": ("adapter", "warm_up"),
    "layer": ("adapter", "compiled"),
    "hook": ("adapter", "warm_up"),
}
_BOUNDS = ("rtol", "atol")
_CODE = r"[\w.]+:[\w.]+", "module:attribute"
_NAME = r"[a-z][a-z0-9_]*", "a lower-case identifier"
_EXTRA = r"((Tensor!?|int|int\[\]|float|bool)\?? )?\w+", "a name, or a type and a name"
_RELEASES = r"(<|>=)[0-9]+\.[0-9]+", "a bound such as '<0.36' or '>=0.35'"
_TARGET_NAMES = dict.fromkeys(_TARGET_KEYS, _CODE) | {"dispatcher": (r"\w+::\w+", "namespace::op")}


def _text(field: Field, pattern: str, wanted: str) -> str:
    if not re.fullmatch(pattern, field.of(str)):
        field.fail(f"expected {wanted}, got {quoted(field.value)}")
    if len(field.value) > _NAME_LENGTH:
        field.fail(f"expected at most {_NAME_LENGTH} characters, got {len(field.value):,}")
    return field.value


def _code(field: Field) -> Code:
    return Code(_text(field, *_CODE), field.place)


def _schema(name: str, field: Field) -> Schema:
    text = " ".join(field.of(str).split())
    if (brackets := text.count("(") + text.count("[")) > _BRACKETS:
        field.fail(f"expected at most {_BRACKETS} brackets, got {brackets:,}")
    try:
        return Schema(name, text)
    except ValueError as error:
        field.fail(str(error))
    except IndexError:
        field.fail("not a torch schema: a number is out of range")


def _by_device(field: Field) -> dict[str, bool]:
    return {DEVICE_KINDS[kind]: on.of(bool) for kind, on in field.record(DEVICE_KINDS).items()}


def _target(op_name: str, field: Field) -> PatchTarget:
    kinds = [key.lower() for key in field.entries() if key.lower() in _TARGET_KEYS]
    if len(kinds) != 1:
        field.fail(f"expected exactly one of the keys {', '.join(_TARGET_KEYS)}")
    (kind,) = kinds
    entry = field.record((kind, "default", "releases", *_TARGET_KEYS[kind]))
    needs_adapter = kind != "dispatcher" or "schema" in entry
    extras: dict[str, Field] = {}
    types: dict[str, str] = {}
    for key, value in entry.field("extras", {}).entries().items():
        written, _, name = _text(Field(key, value.place), *_EXTRA).rpartition(" ")
        extras[name] = value
        types |= {name: written} if written else {}
    return PatchTarget(
        kind=kind,
        name=_text(entry[kind], *_TARGET_NAMES[kind]),
        schema=_schema(op_name, entry["schema"]) if "schema" in entry else None,
        extras={name: value.of(bool, int, type(None)) for name, value in extras.items()},
        adapter=_code(entry.field("adapter")) if needs_adapter or "adapter" in entry else None,
        define=entry.field("define", False).of(bool),
        warm_up=_code(entry["warm_up"]) if "warm_up" in entry else None,
        default=_by_device(entry.field("default", {})),
        compiled=frozenset(t for t, on in _by_device(entry.field("compiled", {})).items() if on),
        extra_types=types,
        releases=_text(entry["releases"], *_RELEASES) if "releases" in entry else "",
    )


def _bounds(field: Field) -> tuple[float, float]:
    """One number for both, or `rtol` and `atol`."""
    both = not isinstance(field.value, dict)
    given = [field] * 2 if both else [field.record(_BOUNDS).field(key, 0) for key in _BOUNDS]

    def number(item: Field) -> float:
        with contextlib.suppress(ValueError, OverflowError):
            value = float(item.of(float, int, str))  # YAML reads 1e-3 as text
            if 0 <= value < math.inf:
                return value
        item.fail(f"expected a number of at least 0, got {quoted(item.value)}")

    return number(given[0]), number(given[1])


def _tolerance(field: Field) -> dict[torch.dtype, tuple[float, float]]:
    if isinstance(field.value, dict) and field.record((*DTYPES, *_BOUNDS)).keys() & DTYPES.keys():
        return {DTYPES[name]: _bounds(own) for name, own in field.record(DTYPES).items()}
    return dict.fromkeys(DTYPES.values(), _bounds(field))


def _op(name: str, field: Field, base: str, written: Any) -> Op:
    _text(Field(name, field.place), *_NAME)
    if name == "name" or keyword.iskeyword(name):  # torch.ops.flagops.name is taken
        field.fail("expected a name that neither Python nor torch reserves")
    entry = field.record(_OP_KEYS)
    default = _by_device(entry.field("default", {}))
    dtypes = entry.field("dtypes", list(DTYPES))
    if not dtypes.items():
        dtypes.fail("expected at least one dtype")
    return Op(
        name=name,
        family=_text(entry.field("family"), *_NAME),
        summary=entry.field("summary", "").of(str),
        schema=_schema(name, entry.field("schema")),
        implementation=_code(entry.field("implementation")),
        reference_code=_code(entry.field("reference")),
        cases_code=_code(entry.field("cases")),
        dtypes=tuple(DTYPES[item.choice(DTYPES)] for item in dtypes.items()),
        default=frozenset(t for t in DEVICE_KINDS.values() if default.get(t, True)),
        targets=tuple(_target(name, item) for item in entry.field("targets", []).items()),
        peers={peer: _code(code) for peer, code in entry.field("peers", {}).entries().items()},
        mixed_devices=entry.field("mixed_devices", False).of(bool),
        tolerance=_tolerance(entry["tolerance"]) if "tolerance" in entry else {},
        batch_invariant=entry.field("batch_invariant", False).of(bool),
        base=base,
        written=written,
        fields=field.value,
    )


def _inherit(ops: Field, known: Mapping[str, Op]) -> list[tuple[str, Field, str]]:
    """Each op's name, its fields with those inherited, and its base."""
    if (count := len(ops.entries())) > _MOST_OPS:
        ops.fail(f"expected at most {_MOST_OPS} ops, got {count:,}")
    written = {name: op.fields for name, op in known.items()}
    found, inherited_size = [], 0
    for name, field in ops.entries().items():
        if name in written:
            field.fail(f"this op exists; give yours another name, with `extends: {name}`")
        fields = {key.strip().lower(): value for key, value in field.entries().items()}
        values = {key: value.value for key, value in fields.items() if key != "extends"}
        base = fields["extends"].choice(written) if "extends" in fields else ""
        if base:
            if "schema" in fields:
                fields["schema"].fail(f"expected none, since it is that of {base}")
            # These two were measured for our kernel.
            inherited = {**written[base], "default": {}, "batch_invariant": False}
            inherited.pop("implementation", None)
            if (inherited_size := inherited_size + len(repr(inherited))) > YAML_BYTES:
                fields["extends"].fail("expected the file's ops to inherit at most 1 MiB")
            values = inherited | values
            peers = Field(values.get("peers"), f"{field.place}: peers").entries()
            values["peers"] = {peer: code.value for peer, code in peers.items()}
            values["peers"][BASE_PEER] = f"torch:ops.flagops.{base}"
        written[name] = values
        found.append((name, Field(values, field.place), base))
    return found


def load(path: PathLike, known: Mapping[str, Op] = {}) -> dict[str, Op]:
    """A file's ops, which may extend `known` ones. It imports none of the code that they name."""
    top = read_yaml(path).record(("version", "ops"))
    top.field("version").version(1)
    ops, written = dict(known), top.field("ops").entries()
    for name, field, base in _inherit(top.field("ops"), known):
        ops[name] = _op(name, field, base, written[name].value)
        if name in {op.family for op in ops.values()}:
            field.fail("expected a name that no family has")
        if (family := ops[name].family) in ops:
            field.fail(f"family: expected a name that no op has, got {family!r}")
    return {name: ops[name] for name in written}
