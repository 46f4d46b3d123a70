"""Token eviction: a policy scores the cached tokens, and a fixed budget of them survives."""

from flagops.eviction._evictor import CacheEvictor, Evictor
from flagops.eviction.paged import choose_survivors
from flagops.eviction.policies.base import Policy, Traits
from flagops.eviction.policies.baselines import Random, Recent
from flagops.eviction.policies.expected_attention import ExpectedAttention
from flagops.eviction.policies.h2o import H2O, SnapKV
from flagops.eviction.policies.keys import KeyDiff, KNorm
from flagops.eviction.policies.kvzip import KVzip
from flagops.eviction.policies.pyramidkv import PyramidKV
from flagops.eviction.policies.rkv import RKV
from flagops.eviction.policies.rkv_paper import RKVPaper
from flagops.eviction.policies.tova import TOVA
from flagops.eviction.policies.triattention import TriAttention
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
    "KVzip",
    "KeyDiff",
    "Policy",
    "PyramidKV",
    "RKVPaper",
    "Random",
    "Recent",
    "SnapKV",
    "Tokens",
    "Traits",
    "TriAttention",
    "choose_survivors",
]
