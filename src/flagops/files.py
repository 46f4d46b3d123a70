"""Reading the files that users write, and writing files without ever leaving half of one."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import yaml

from flagops.checks import suggestion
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


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """YAML lets the last of two equal keys win in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"{key.value!r} appears twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError, ValueError):  # such as from the date 2026-13-01
            problem = f"{node.value!r} is not a valid {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(None, None, problem, node.start_mark) from None


def expanded(path: PathLike) -> Path:
    """With `~` expanded. Unlike pathlib, it leaves the `~name` of an unknown user as it is."""
    return Path(os.path.expanduser(path))


def read_text(path: PathLike) -> str:
    """UTF-8 or UTF-16, with or without a byte order mark."""
    content = expanded(path).read_bytes()
    try:
        return content.decode(
            "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        )
    except UnicodeDecodeError as error:
        raise FileFormatError(f"{path}: expected UTF-8 text: {error}") from None


def read_yaml(path: PathLike) -> Field:
    text = read_text(path)
    try:
        content = yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"line {mark.line + 1}: " if mark else ""
        problem = getattr(error, "problem", error)
        hints = "".join(f"; {hint}" for mark, hint in _PASTED.items() if mark in text)
        raise FileFormatError(f"{path}: {place}not valid YAML: {problem}{hints}") from None
    return Field({} if content is None else content, str(path))


class Field:
    """A value from a file, with the path to it for error messages."""

    def __init__(self, value: Any, place: str) -> None:
        self.value = value
        self.place = place

    def fail(self, problem: str) -> NoReturn:
        raise FileFormatError(f"{self.place}: {problem}")

    def of(self, *kinds: type) -> Any:
        if type(self.value) not in kinds:
            self.fail(f"expected {' or '.join(_KINDS[kind] for kind in kinds)}, got {self.value!r}")
        return self.value

    def entries(self) -> dict[str, Field]:
        """A mapping with its keys as written."""
        return {str(key): Field(v, f"{self.place}: {key}") for key, v in self.of(dict).items()}

    def record(self, keys: Collection[str]) -> Record:
        """A mapping whose keys, in any letter case, are among `keys`."""
        fields: dict[str, Field] = {}
        for written, field in self.entries().items():
            key = written.strip().lower()
            if key not in keys:
                self.fail(f"unknown key {written!r}; {suggestion(key, keys)}")
            if key in fields:
                self.fail(f"{key!r} appears twice")
            fields[key] = field
        return Record(fields, self.place)

    def items(self) -> list[Field]:
        """A list. One value stands for a list of one, and nothing for an empty list."""
        if not isinstance(self.value, list):
            return [] if self.value is None else [self]
        return [Field(item, f"{self.place}[{i}]") for i, item in enumerate(self.value)]

    def choice(self, choices: Collection[str]) -> str:
        word = self.of(str).strip().lower()
        if word not in choices:
            self.fail(f"unknown name {self.value!r}; {suggestion(word, choices)}")
        return word

    def version(self, newest: int) -> int:
        if str(self.value).strip() not in map(str, range(1, newest + 1)):
            self.fail(f"expected a format version up to {newest}, got {self.value!r}")
        return int(self.value)


class Record(dict[str, Field]):
    def __init__(self, fields: dict[str, Field], place: str) -> None:
        super().__init__(fields)
        self.place = place

    def field(self, key: str, default: Any = _REQUIRED) -> Field:
        if key not in self and default is _REQUIRED:
            raise FileFormatError(f"{self.place}: {key}: this field is required")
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


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary path that replaces `path` if the block ends normally."""
    final = writable(path)
    temporary = final.with_name(f".{final.name}.{secrets.token_hex(4)}")
    try:
        yield temporary
        with open(temporary, "rb") as written:
            os.fsync(written.fileno())
        if final.exists():
            shutil.copymode(final, temporary)
        os.replace(temporary, final)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
