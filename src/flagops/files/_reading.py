"""Reads text and JSON, within limits."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from flagops.checks import quoted, shortened
from flagops.files._fields import Field, refuse

PathLike = str | os.PathLike[str]
# Far above what real files need. docs/configuration.md lists them.
DEPTH = 32
NUMBER_LENGTH = 100  # Python cannot print much longer ones, or turn them into floats
_JSON_BYTES = 8 << 20
_TEXT_BYTES = 32 << 20
_JSON_VALUES = 500_000
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]|[^\s"\[\]{},:]+')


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
        refuse(path, f"expected a text file of at most {most >> 20} MiB, got a larger one")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        refuse(path, f"expected UTF-8 text: {error}")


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
        refuse(path, f"expected at most {most:,} lines, got more")
    return found


def json_lines(path: PathLike, lines: dict[int, str]) -> Iterator[Field]:
    """One at a time, since a value takes many times the memory of its text."""
    return (parsed_json(f"{path}: line {number}", line) for number, line in lines.items())


def parsed_json(path: PathLike, text: str) -> Field:
    """Counts first: `json.loads` takes 20 times the text's memory before anyone can refuse it."""
    depth = values = 0
    for match in _JSON_TOKEN.finditer(text):
        token = match[0]
        depth += (token in "[{") - (token in "]}")
        values += token not in "]}"
        if depth > DEPTH:
            refuse(path, f"expected at most {DEPTH} levels of nesting")
        if values > _JSON_VALUES:
            refuse(path, f"expected at most {_JSON_VALUES:,} values")
        if len(token) > NUMBER_LENGTH and token[0] in "-0123456789":
            refuse(path, f"expected numbers of at most {NUMBER_LENGTH} characters")
        if depth <= 0:
            break  # the parser stops here too
    try:
        return Field(json.loads(text), str(path))
    except json.JSONDecodeError as error:
        is_named = "\n" not in text and ": line " in str(path)
        line = "" if is_named else f"line {error.lineno}: "
        there = quoted(text[error.pos : error.pos + 20]) if text[error.pos :] else "the end"
        refuse(path, f"{line}not valid JSON: {error.msg.removesuffix(' at')}, at {there}")
