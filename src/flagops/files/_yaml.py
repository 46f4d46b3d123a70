"""Reads YAML 1.1, within limits.

Not with ruamel, which `tune` edits with: its parser in Python would add 0.16 s to
`import flagops`, and its parser in C refuses `{implementation: module:function}`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import yaml

from flagops.checks import quoted
from flagops.files._fields import Field, refuse
from flagops.files._reading import DEPTH, NUMBER_LENGTH, PathLike, read_text

# docs/configuration.md lists them.
YAML_BYTES = 1 << 20
_VALUES = 50_000
_VALUE_LENGTH = 10_000
# What editors and web pages slip in, and the parser's own message does not name.
_PASTED = {
    "\t": "indent with spaces, not tabs",
    "\xa0": "replace the file's non-breaking spaces with plain ones",
    "```": "remove the ``` lines",
}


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
        if kind in ("int", "float") and len(node.value) > NUMBER_LENGTH:
            problem = f"a number of over {NUMBER_LENGTH} characters"
            raise yaml.MarkedYAMLError(None, None, problem, node.start_mark)
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError, TypeError, ValueError):  # as from the date 2026-13-01
            value = quoted(node.value) if isinstance(node, yaml.ScalarNode) else "a collection"
            problem = f"{value} is not a valid {kind}"
            raise yaml.MarkedYAMLError(None, None, problem, node.start_mark) from None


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


def _check_limits(path: PathLike, text: str) -> None:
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
        if len(around) + item.depth > DEPTH:
            excess = f"at most {DEPTH} levels of nesting"
        if total.values > _VALUES or total.characters > YAML_BYTES:
            excess = f"at most {_VALUES:,} values and 1 MiB, with aliases written out"
        if excess:
            refuse(path, f"line {event.start_mark.line + 1}: expected {excess}")  # type: ignore[union-attr]
        if opens:
            around.append(item)
        elif around:
            around[-1].hold(item)


def read_yaml(path: PathLike) -> Field:
    text = read_text(path, YAML_BYTES)
    try:
        _check_limits(path, text)
        content = yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"line {mark.line + 1}: " if mark else ""
        problem = " ".join(str(getattr(error, "problem", error)).split())
        hints = "".join(f"; {hint}" for mark, hint in _PASTED.items() if mark in text)
        refuse(path, f"{place}not valid YAML: {problem}{hints}")
    return Field({} if content is None else content, str(path))
