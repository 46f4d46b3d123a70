"""Puts what `tune` found into a config file, and keeps all else that the file says."""

from __future__ import annotations

import io
import re
from contextlib import suppress
from typing import Any

import torch
import yaml

from flagops import registry
from flagops.bench.tune.search import Tuning
from flagops.errors import FileFormatError
from flagops.files import PathLike, expanded, read_text, read_yaml, replacing
from flagops.patch.config import CONFIG_VERSION, Config, read_config
from flagops.runtime import hardware

_COMMENT = re.compile(r"(?<!\S)#.*\S")


def read(path: PathLike) -> Config:
    return read_config(path) if expanded(path).exists() else Config()


def _key(mapping: Any, name: str) -> Any:
    """`name` as the file spells it."""
    return next((key for key in mapping if str(key).strip().lower() == name.lower()), name)


def _items(value: Any) -> list[str]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _include(written: list[str], wins: dict[str, bool]) -> list[str]:
    """A family stays as written, unless one of its ops has to go."""
    names = []
    for item in written:
        ops = [op.name for op in registry.select(item)]
        staying = [name for name in ops if wins.get(name, True)]
        names += [item] if staying == ops else staying
    listed = {op.name for op in registry.select(",".join(names))}
    return names + [name for name, won in wins.items() if won and name not in listed]


def _update(values: Any, before: Config, found: Tuning, device: torch.device) -> None:
    """Changes the plain content of a file that says `before`."""
    values.setdefault(_key(values, "version"), CONFIG_VERSION)
    values[_key(values, "device")] = hardware.name(device)
    known = {str(path.resolve()) for path in before.register}
    if files := [file for file in registry.FILES if file not in known]:
        key = _key(values, "register")
        values[key] = _items(values.get(key)) + files
    key, wins = _key(values, "include"), found.wins
    written = _items(values.get(key))
    if before.include is None:
        written = [name for name, op in registry.OPS.items() if device.type in op.default]
    if before.named:  # all targets of a listed op are on, which tuning cannot vouch for
        wins = {name: won for name, won in wins.items() if not won}
    if before.named or _key(values, "named") in values:
        values[_key(values, "named")] = before.named
    if (names := _include(written, wins)) != written or before.include is None:
        values[key] = names
    if not before.named and (wins or before.include is None or not before.device):
        known_ops = registry.OPS if before.known is None else before.known
        values[_key(values, "known")] = list(dict.fromkeys([*known_ops, *wins]))
    key = _key(values, "tiles")
    by_op = values[key] = values.get(key) or {}
    for name, measured in found.tiles.items():
        name = _key(by_op, name)
        tiles = by_op.get(name) or {}
        tiles |= {_key(tiles, tile): size for tile, size in measured.items()}
        by_op[name] = {tile: size for tile, size in tiles.items() if size is not None}
        if not by_op[name]:
            del by_op[name]
    if found.evidence:
        key = _key(values, "evidence")
        by_op = values[key] = values.get(key) or {}
        by_op |= {_key(by_op, name): entry for name, entry in found.evidence.items()}


def _unshared(value: Any) -> Any:
    """A copy in which a change to an aliased value reaches only one place."""
    if isinstance(value, dict):
        return {key: _unshared(item) for key, item in value.items()}
    return [_unshared(item) for item in value] if isinstance(value, list) else value


def _as_text(value: Any) -> Any:
    """ruamel writes YAML 1.2, and would leave bare what we read as no text, such as `no`."""
    from ruamel.yaml.scalarstring import SingleQuotedScalarString

    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    if isinstance(value, str) and yaml.safe_dump(value).startswith("'"):
        return SingleQuotedScalarString(value)
    return value


def _comments(text: str) -> list[str]:
    """A `#` between quotes starts none."""
    characters = list(text)
    with suppress(yaml.YAMLError):
        for token in yaml.scan(text):
            if isinstance(token, yaml.ScalarToken) and token.style in ("'", '"'):
                assert token.start_mark and token.end_mark
                start, end = token.start_mark.index, token.end_mark.index
                characters[start:end] = "'" * (end - start)
    return _COMMENT.findall("".join(characters))


def _mend(node: Any, wanted: Any) -> Any:
    """Makes ruamel's `node` equal `wanted`, in place where it can: comments hang on its parts."""
    if isinstance(node, dict) and isinstance(wanted, dict):
        for key in [key for key in node if key not in wanted]:
            del node[key]
        for key, value in wanted.items():
            # ruamel reads YAML 1.2, where `yes` is text. We never change a switch.
            if key not in node or (node[key] != value and not isinstance(value, bool)):
                node[key] = _mend(node.get(key), value)
        return node
    if isinstance(node, list) and isinstance(wanted, list):
        for item in [item for item in node if item not in wanted]:
            node.remove(item)
        for index, item in enumerate(wanted):
            if index == len(node) or node[index] != item:
                node.insert(index, item)
        return node
    return _as_text(wanted)


def _restyled(old: str, values: Any) -> str:
    """`values` in the layout of `old`, with all its comments."""
    from ruamel.yaml import YAML, YAMLError  # here, since the other commands do without it

    editor, stream, text = YAML(), io.StringIO(), yaml.safe_dump(values, sort_keys=False)
    editor.preserve_quotes, editor.width = True, 10_000
    editor.indent(sequence=4, offset=2)
    with suppress(YAMLError, yaml.YAMLError, KeyError):
        editor.dump(_mend(editor.load(old), values), stream)
        if yaml.safe_load(stream.getvalue()) == values:  # not if a changed value has an alias
            text = stream.getvalue()
    kept = set(_comments(text))
    return text + "".join(f"{words}\n" for words in _comments(old) if words not in kept)


def _replace(path: PathLike, old: str, values: Any) -> bool:
    """Unless that takes it past the limits on files, since `enable()` would then refuse it."""
    text = _restyled(old.replace("\r\n", "\n"), values)
    with suppress(FileFormatError), replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="\r\n" if "\r\n" in old else "\n")
        read_yaml(temporary)
        return True
    return False


def write(path: PathLike, found: Tuning, device: torch.device) -> list[str]:
    """Updates the file as it is now, or creates it. Returns notes for the user."""
    before, old = read(path), read_text(path) if expanded(path).exists() else ""
    values = _unshared(read_yaml(path).value if old else {})
    _update(values, before, found, device)
    unrecorded = []
    if not _replace(path, old, values):
        key, unrecorded = _key(values, "evidence"), list(found.evidence)
        by_op = values.get(key) or {}
        for name in unrecorded:
            del by_op[_key(by_op, name)]
        if not by_op:
            values.pop(key, None)
        if not _replace(path, old, values):
            raise FileFormatError(f"{path}: the results would take it past the limits on files")
    winners = [name for name, won in found.wins.items() if won]
    listed = (before.include or []) if before.named else winners
    moved = before.device not in ("", hardware.name(device))
    notes = {
        "the file has no room for the evidence of": unrecorded,
        "these win, but your `include` or `exclude` leaves them out": [
            name for name in winners if name not in listed or name in before.exclude
        ],
        f"these keep the tiles that were tuned for {before.device}": [
            name for name in before.tiles if moved and not found.tiles.get(name)
        ],
    }
    return [f"{words}: {', '.join(names)}" for words, names in notes.items() if names]
