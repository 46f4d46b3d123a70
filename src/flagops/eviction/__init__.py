"""Token eviction: a policy scores the cached tokens, and a fixed budget of them survives."""

from flagops.eviction._evictor import CacheEvictor, Evictor
from flagops.eviction.paged import choose_survivors
from flagops.eviction.policies.base import (
    H2O,
    RKV,
    Policy,
    Random,
    Recent,
    RKVPaper,
    SnapKV,
    Traits,
)
from flagops.eviction.policies.published import TOVA, ExpectedAttention, KeyDiff, KNorm, PyramidKV
from flagops.eviction.settings import Eviction
from flagops.eviction.tokens import Tokens

__all__ = [
    "H2O",
    "RKV",
    "TOVA",
    "CacheEvictor",
    "Eviction",
    "Evictor",
    "ExpectedAttention",
    "KNorm",
    "KeyDiff",
    "Policy",
    "PyramidKV",
    "RKVPaper",
    "Random",
    "Recent",
    "SnapKV",
    "Tokens",
    "Traits",
    "choose_survivors",
]
