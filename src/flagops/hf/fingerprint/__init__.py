"""What a model's weights are now, and which ones a cache's keys were computed with."""

from flagops.hf.fingerprint.following import ATTRIBUTE, Fingerprinter, Source
from flagops.hf.fingerprint.rows import check_loaded, check_rows, mark_rows
from flagops.hf.fingerprint.values import is_plain

__all__ = [
    "ATTRIBUTE",
    "Fingerprinter",
    "Source",
    "check_loaded",
    "check_rows",
    "is_plain",
    "mark_rows",
]
