"""The package's exceptions. Users catch their built-in bases."""

import difflib
from collections.abc import Iterable


class ArgumentError(ValueError):
    """A call that no implementation could serve. Nothing was written."""


class UnsupportedError(NotImplementedError):
    """Valid input that our kernels cannot serve on this device. Nothing was written."""


class LoweringError(UnsupportedError):
    """A kernel did not compile: a construct has no translation to C, or a compiler failed."""


class KernelError(RuntimeError):
    """A kernel failed an assertion, or the checked mode caught it."""


class FileFormatError(ValueError):
    """A registry, config, shapes, results or state file is wrong."""


def expected(name: str, wanted: object, got: object) -> ArgumentError:
    return ArgumentError(f"{name}: expected {wanted}, got {got}")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    choices = list(choices)
    if close := difflib.get_close_matches(word, choices, n=1):
        return f"did you mean {close[0]!r}?"
    return f"choose from {', '.join(choices)}"
