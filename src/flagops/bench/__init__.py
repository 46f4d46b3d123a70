"""Accuracy checks, timing, tuning and reports for the registry's ops."""

import importlib as _importlib


def __getattr__(name: str) -> object:
    """The first release's demo imports these two reports from here, and so may its copies."""
    if name in ("html", "text"):
        return _importlib.import_module(f"flagops.bench.reports.{name}")
    raise AttributeError(f"module 'flagops.bench' has no attribute {name!r}")
