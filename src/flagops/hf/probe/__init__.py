"""Finds out what a model does, from its settings and from a few calls on a dozen tokens.

A model can be served if its tokens meet only in plain causal attention, through transformers'
attention interface. It can be shifted if positions enter only as a rotation of queries and keys.
"""

from flagops.hf.probe.rotations import Rotation
from flagops.hf.probe.running import lock, undisturbed, with_attention
from flagops.hf.probe.settings import check_config, check_modules, windows
from flagops.hf.probe.traits import ModelTraits, check_head, probe

__all__ = [
    "ModelTraits",
    "Rotation",
    "check_config",
    "check_head",
    "check_modules",
    "lock",
    "probe",
    "undisturbed",
    "windows",
    "with_attention",
]
