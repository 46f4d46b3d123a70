"""Checks the values of a file, and names the place of a wrong one."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NoReturn

from flagops.checks import printable, quoted, shortened, suggestion
from flagops.errors import FileFormatError

_REQUIRED: Any = object()
_KINDS = {dict: "a mapping", list: "a list", str: "text", bool: "true or false"}
_KINDS |= {int: "a whole number", float: "a number", type(None): "nothing"}


def refuse(place: object, problem: str) -> NoReturn:
    """The message is one line, of under 2,000 characters."""
    line = f"{shortened(str(place), 400)}: {shortened(problem, 1400)}"
    raise FileFormatError(printable(line)) from None


class Field:
    """A value from a file, with the path to it for error messages."""

    def __init__(self, value: Any, place: str) -> None:
        self.value = value
        self.place = place

    def fail(self, problem: str) -> NoReturn:
        refuse(self.place, problem)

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
            refuse(self.place, f"{key}: this field is required")
        return self.get(key) or Field(default, f"{self.place}: {key}")
