"""Reading the files that users write, and writing files without ever leaving half of one."""

from __future__ import annotations

import itertools
import json
import os
import re
import stat
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import yaml

from flagops.checks import printable, quoted, shortened, suggestion
from flagops.errors import FileFormatError

PathLike = str | os.PathLike[str]
_REQUIRED: Any = object()
_KINDS = {dict: "a mapping", list: "a list", str: "text", bool: "true or false"}
_KINDS |= {int: "a whole number", float: "a number", type(None): "nothing"}
# What editors and web pages slip in, and the parser's own message does not name.
_PASTED = {
    "\t": "indent with spaces, not tabs",
    "\xa0": "replace the file's non-breaking spaces with plain ones",
    "```": "remove the ``` lines",
}

# Far above what real files need. docs/configuration.md lists them.
YAML_BYTES = 1 << 20
_JSON_BYTES = 8 << 20
_TEXT_BYTES = 32 << 20
_YAML_VALUES = 50_000
_JSON_VALUES = 500_000
_DEPTH = 32
_VALUE_LENGTH = 10_000
_NUMBER_LENGTH = 100  # Python cannot print much longer ones, or turn them into floats
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]|[^\s"\[\]{},:]+')


def _refuse(place: object, problem: str) -> NoReturn:
    """The message is one line, of under 2,000 characters."""
    line = f"{shortened(str(place), 400)}: {shortened(problem, 1400)}"
    raise FileFormatError(printable(line)) from None


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """YAML lets the last of two equal keys win in silence."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._flattened: set[yaml.Node] = set()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if node in self._flattened:  # it now holds merged keys too, which its own may override
            return
        self._flattened.add(node)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                problem = f"{quoted(key.value)} appears twice"
                raise yaml.MarkedYAMLError(None, None, problem, key.start_mark)
            seen.add(key.value)
        super().flatten_mapping(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.rpartition(":")[2]
        if kind in ("int", "float") and len(node.value) > _NUMBER_LENGTH:
            problem = f"a number of over {_NUMBER_LENGTH} characters"
            raise yaml.MarkedYAMLError(None, None, problem, node.start_mark)
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError, TypeError, ValueError):  # as from the date 2026-13-01
            value = quoted(node.value) if isinstance(node, yaml.ScalarNode) else "a collection"
            problem = f"{value} is not a valid {kind}"
            raise yaml.MarkedYAMLError(None, None, problem, node.start_mark) from None


def expanded(path: PathLike) -> Path:
    """With `~` expanded. Unlike pathlib, it leaves the `~name` of an unknown user as it is."""
    return Path(os.path.expanduser(path))


def read_text(path: PathLike, most: int = _TEXT_BYTES) -> str:
    """UTF-8 or UTF-16, with or without a byte order mark, of at most `most` bytes."""
    try:
        with expanded(path).open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size  # a device or a pipe has none, nor an end
            content = stream.read(most + 1) if size <= most else b""
    except OSError as error:
        error.filename = shortened(str(expanded(path)), 400)
        raise
    if max(size, len(content)) > most:
        _refuse(path, f"expected a text file of at most {most >> 20} MiB, got a larger one")
    try:
        return content.decode(
            "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        )
    except UnicodeDecodeError as error:
        _refuse(path, f"expected UTF-8 text: {error}")


@dataclass
class _Extent:
    """Of a YAML value, with its aliases written out."""

    values: int = 1
    characters: int = 0
    depth: int = 0

    def hold(self, item: _Extent) -> None:
        self.values += item.values
        self.characters += item.characters
        self.depth = max(self.depth, item.depth + 1)


def _check_yaml_limits(path: PathLike, text: str) -> None:
    """On the parser's events, which take no recursion and expand no alias or merge key."""
    total, around = _Extent(values=0), list[_Extent]()
    anchors: dict[str | None, _Extent] = {}
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            finished = around.pop()
            if around:
                around[-1].hold(finished)
        if not isinstance(event, yaml.NodeEvent):
            continue
        excess, opens = "", isinstance(event, yaml.CollectionStartEvent)
        if isinstance(event, yaml.AliasEvent):
            item = anchors.get(event.anchor, _Extent())  # loading names an unknown anchor
            if any(item is outer for outer in around):
                excess = "no value that holds itself"
        else:
            item = anchors[event.anchor] = _Extent(1, len(getattr(event, "value", "")), int(opens))
            if item.characters > _VALUE_LENGTH:
                excess = f"at most {_VALUE_LENGTH:,} characters in one value"
        total.hold(item)
        if len(around) + item.depth > _DEPTH:
            excess = f"at most {_DEPTH} levels of nesting"
        if total.values > _YAML_VALUES or total.characters > YAML_BYTES:
            excess = f"at most {_YAML_VALUES:,} values and 1 MiB, with aliases written out"
        if excess:
            _refuse(path, f"line {event.start_mark.line + 1}: expected {excess}")  # type: ignore[union-attr]
        if opens:
            around.append(item)
        elif around:
            around[-1].hold(item)


def read_yaml(path: PathLike) -> Field:
    text = read_text(path, YAML_BYTES)
    try:
        _check_yaml_limits(path, text)
        content = yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"line {mark.line + 1}: " if mark else ""
        problem = " ".join(str(getattr(error, "problem", error)).split())
        hints = "".join(f"; {hint}" for mark, hint in _PASTED.items() if mark in text)
        _refuse(path, f"{place}not valid YAML: {problem}{hints}")
    return Field({} if content is None else content, str(path))


def read_json(path: PathLike) -> Field:
    return parsed_json(path, read_text(path, _JSON_BYTES))


def lines(path: PathLike, text: str, most: int) -> dict[int, str]:
    """Those that are not blank, by number."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    found, number, end = {}, 1, 0
    for match in itertools.islice(re.finditer(r"\S.*", text), most + 1):
        number += text.count("\n", end, match.start())
        end = match.end()
        found[number] = text[text.rfind("\n", 0, match.start()) + 1 : end]
    if len(found) > most:
        _refuse(path, f"expected at most {most:,} lines, got more")
    return found


def json_lines(path: PathLike, lines: dict[int, str]) -> Iterator[Field]:
    """One at a time, since a value takes many times the memory of its text."""
    return (parsed_json(f"{path}: line {number}", line) for number, line in lines.items())


def parsed_json(path: PathLike, text: str) -> Field:
    depth = values = 0
    for match in _JSON_TOKEN.finditer(text):  # before the parser, which recurses
        token = match[0]
        depth += (token in "[{") - (token in "]}")
        values += token not in "]}"
        if depth > _DEPTH:
            _refuse(path, f"expected at most {_DEPTH} levels of nesting")
        if values > _JSON_VALUES:
            _refuse(path, f"expected at most {_JSON_VALUES:,} values")
        if len(token) > _NUMBER_LENGTH and token[0] in "-0123456789":
            _refuse(path, f"expected numbers of at most {_NUMBER_LENGTH} characters")
        if depth <= 0:
            break  # the parser stops here too
    try:
        return Field(json.loads(text), str(path))
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}: " * ("\n" in text or ": line " not in str(path))
        there = quoted(text[error.pos : error.pos + 20]) if text[error.pos :] else "the end"
        _refuse(path, f"{line}not valid JSON: {error.msg.removesuffix(' at')}, at {there}")


class Field:
    """A value from a file, with the path to it for error messages."""

    def __init__(self, value: Any, place: str) -> None:
        self.value = value
        self.place = place

    def fail(self, problem: str) -> NoReturn:
        _refuse(self.place, problem)

    def of(self, *kinds: type) -> Any:
        if type(self.value) not in kinds:
            wanted = " or ".join(_KINDS[kind] for kind in kinds)
            self.fail(f"expected {wanted}, got {quoted(self.value)}")
        return self.value

    def entries(self) -> dict[str, Field]:
        """A mapping with its keys as written. Nothing stands for an empty one."""
        mapping = {} if self.value is None else self.of(dict)
        return {
            str(key): Field(value, f"{self.place}: {shortened(str(key), 100)}")
            for key, value in mapping.items()
        }

    def record(self, keys: Collection[str]) -> Record:
        """A mapping whose keys, in any letter case, are among `keys`."""
        fields: dict[str, Field] = {}
        for written, field in self.entries().items():
            key = written.strip().lower()
            if key not in keys:
                self.fail(f"unknown key {quoted(written)}; {suggestion(key, keys)}")
            if key in fields:
                self.fail(f"{key!r} appears twice")
            fields[key] = field
        return Record(fields, self.place)

    def items(self) -> list[Field]:
        """A list. One value stands for a list of one, and nothing for an empty list."""
        if not isinstance(self.value, list):
            return [] if self.value is None else [self]
        return [Field(item, f"{self.place}[{i}]") for i, item in enumerate(self.value)]

    def count(self) -> int:
        """Of `items`, without making them."""
        return len(self.value) if isinstance(self.value, list) else int(self.value is not None)

    def choice(self, choices: Collection[str]) -> str:
        word = self.of(str).strip().lower()
        if word not in choices:
            self.fail(f"unknown name {quoted(self.value)}; {suggestion(word, choices)}")
        return word

    def version(self, newest: int) -> int:
        if str(self.value).strip() not in map(str, range(1, newest + 1)):
            self.fail(f"expected a format version up to {newest}, got {quoted(self.value)}")
        return int(self.value)


class Record(dict[str, Field]):
    def __init__(self, fields: dict[str, Field], place: str) -> None:
        super().__init__(fields)
        self.place = place

    def field(self, key: str, default: Any = _REQUIRED) -> Field:
        if key not in self and default is _REQUIRED:
            _refuse(self.place, f"{key}: this field is required")
        return self.get(key) or Field(default, f"{self.place}: {key}")


def writable(path: PathLike) -> Path:
    """Where `path` leads, if a file can be put there. Lets long work fail before it starts."""
    final = expanded(path).resolve()
    if not final.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {final.parent} does not exist")
    if final.exists() and not final.is_file():  # renaming over a device would destroy it
        kind = IsADirectoryError if final.is_dir() else OSError
        raise kind(f"cannot write {path}: it is not a regular file")
    if not os.access(final.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: the folder {final.parent} is read-only")
    return final


def _copy_access(old: os.stat_result, path: Path) -> None:
    for owner in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):  # as far as this user may
            os.chown(path, *owner)
    # What one group was allowed is not for another.
    lost = 0 if path.stat().st_gid == old.st_gid else stat.S_IRWXG & ~(old.st_mode << 3)
    path.chmod(stat.S_IMODE(old.st_mode) & ~lost)


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary path that replaces `path` if the block ends normally.

    Its folder is private, so nobody opens it before it has the old file's permissions.
    """
    final = writable(path)
    with tempfile.TemporaryDirectory(prefix=".flagops-", dir=final.parent) as folder:
        yield (temporary := Path(folder, final.name))
        with open(temporary, "rb") as written:
            os.fsync(written.fileno())
        if final.exists():
            _copy_access(final.stat(), temporary)
        os.replace(temporary, final)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
