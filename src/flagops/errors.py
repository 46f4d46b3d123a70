"""The exceptions that flagops raises on purpose. Each is also a built-in one."""

__all__ = [
    "ArgumentError",
    "CacheFullError",
    "FileFormatError",
    "FlagopsError",
    "KernelError",
    "UnsupportedError",
]


class FlagopsError(Exception):
    """The base of the others."""


class ArgumentError(FlagopsError, ValueError):
    """A call that no implementation could serve. Nothing was written."""


class UnsupportedError(FlagopsError, NotImplementedError):
    """Valid input that flagops cannot serve here. Nothing was written."""


class KernelError(FlagopsError, RuntimeError):
    """A kernel failed an assertion, or the checked mode caught it."""


class FileFormatError(FlagopsError, ValueError):
    """A registry, config, shapes, results or state file is wrong."""


class CacheFullError(FlagopsError, RuntimeError):
    """Too few pages are free. The cache is as it was."""
