"""What a model's weights are now, and which ones a cache's keys were computed with."""

from flagops.hf._fingerprint.rows import check_loaded, check_rows, mark_rows
from flagops.hf._fingerprint.values import is_plain
from flagops.hf._fingerprint.watch import ATTRIBUTE, Source, Watch

__all__ = ["ATTRIBUTE", "Source", "Watch", "check_loaded", "check_rows", "is_plain", "mark_rows"]
