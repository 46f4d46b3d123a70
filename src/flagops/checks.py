"""The wording of refusals, and checks of the plain arguments that many calls share."""

import difflib
import math
import operator
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

from flagops.errors import ArgumentError


def expected(name: str, wanted: object, got: object) -> ArgumentError:
    return ArgumentError(f"{name}: expected {wanted}, got {got}")


def shortened(text: str, most: int) -> str:
    """Without its middle, if it has over `most` characters."""
    half = (most - 5) // 2
    return text if len(text) <= most else f"{text[:half]} ... {text[-half:]}"


def printable(text: str) -> str:
    """With a question mark for each character that could drive a terminal or break a line."""
    return "".join(c if c.isprintable() else "?" for c in text)


def quoted(value: object) -> str:
    """A `repr` that is short and quick, whatever a file holds."""
    brief = reprlib.Repr()
    brief.maxlevel, brief.maxstring, brief.maxother = 3, 200, 200
    return shortened(brief.repr(value), 200)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    choices = list(choices)
    if close := difflib.get_close_matches(word[:200], choices, n=1):
        return f"did you mean {close[0]!r}?"
    return f"choose from {', '.join(choices)}"


def one_of(name: str, value: Any, choices: Sequence[str], other: str = "") -> None:
    if value not in choices:
        hint = suggestion(str(value), choices)
        got = f"{value!r}; {hint}" if "?" in hint else repr(value)
        raise expected(name, f"one of {', '.join(choices)}{other}", got)


def whole(name: str, value: Any, least: int | None = 0) -> int:
    """`value` as an int. A tensor of one integer counts as one."""
    try:
        number = operator.index(value)
    except TypeError:
        raise expected(name, "a whole number", repr(value)) from None
    if least is not None and number < least:
        raise expected(name, f"a whole number of at least {least}", number)
    return number


def positive(name: str, value: Any) -> float:
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise expected(name, "a positive number", repr(value))


def listed(name: str, values: Any) -> list[Any]:
    """The items of a list, a range or a tensor."""
    try:
        return list(values.tolist() if hasattr(values, "tolist") else values)
    except TypeError:
        raise expected(name, "a list", repr(values)) from None


def per_layer(name: str, value: Any, num_layers: int) -> list[Any]:
    """One value for every layer, or a list with a value for each."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        return [value] * num_layers
    if len(value) != num_layers:
        raise expected(name, f"one value, or one for each of {num_layers} layers", len(value))
    return list(value)
