"""What to patch: from `enable()`'s arguments, a config file or the environment."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from flagops import registry
from flagops.checks import shortened
from flagops.errors import ArgumentError
from flagops.files import Field, PathLike, expanded, read_yaml
from flagops.patch import host
from flagops.registry.records import PatchTarget

Names = str | Iterable[str] | None
CONFIG_VERSION = 1
# What `tune` knew before its files said so in `known`. This is history: never add to it.
_FIRST_OPS = """
    apply_repetition_penalties apply_penalties apply_top_k_top_p reshape_and_cache
    reshape_and_cache_flash copy_blocks swap_blocks rotary_embedding rotary_shift
    paged_attention attention_mass pooled_scores mean_key_similarity key_similarity
    key_redundancy rms_norm fused_add_rms_norm gemma_rms_norm fused_qk_norm_rope
    rms_norm_static_fp8_quant silu_and_mul mul_and_silu gelu_and_mul gelu_tanh_and_mul
    fatrelu_and_mul swigluoai_and_mul gelu_new gelu_fast gelu_quick static_scaled_fp8_quant
    dynamic_scaled_fp8_quant dynamic_per_token_scaled_fp8_quant per_token_group_fp8_quant
    static_scaled_int8_quant dynamic_scaled_int8_quant concat_and_cache_mla convert_fp8
    gather_and_maybe_dequant_cache merge_attn_states topk_softmax moe_sum moe_align_block_size
    apply_min_p sample_tokens apply_packed_penalties
"""


@dataclass(frozen=True)
class Selection:
    devices: dict[str, list[str]]  # op name -> the torch device types to patch it on
    verify: bool | None = None  # None: where the kernels are unproven
    tiles: dict[str, dict[str, int]] = field(default_factory=dict)
    tuned_for: str = ""  # the device that `tiles` and the choice of ops were measured on
    files: list[str] = field(default_factory=list)  # users' registry files, for workers to load
    named: bool = False  # a person listed the ops, so all their targets are on, in graphs too
    eviction: dict[str, Any] | None = None  # as the host has checked it

    def devices_for(self, op_name: str, target: PatchTarget) -> list[str]:
        wanted = self.devices[op_name]
        if self.named:
            return wanted
        return [kind for kind in device_types() if target.default.get(kind, kind in wanted)]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> Selection:
        selection = Selection(**json.loads(text))
        for file in selection.files:
            registry.register(file)
        return selection


def device_types() -> list[str]:
    """Those that this build of torch has, found without touching a GPU."""
    return ["cpu", "cuda"] if torch.version.cuda or torch.version.hip else ["cpu"]


def _names(listed: Field) -> list[str]:
    try:
        return [op.name for item in listed.items() for op in registry.select(item.of(str))]
    except ArgumentError as error:
        listed.fail(str(error))


def _tiles(by_op: Field) -> dict[str, dict[str, int]]:
    return {
        name: {tile.upper(): size.of(int) for tile, size in tiles.entries().items()}
        for name, tiles in by_op.record(registry.OPS).items()
    }


def _eviction(section: Field) -> dict[str, Any] | None:
    try:
        return _checked_eviction(section.value)
    except ArgumentError as error:
        section.fail(str(error).removeprefix("eviction: "))


def _checked_eviction(given: Any) -> dict[str, Any] | None:
    return None if given is None or given is False else host.current.check_eviction(given)


@dataclass(frozen=True)
class Config:
    """What a config file says, with families spelled out."""

    register: list[Path] = field(default_factory=list)
    include: list[str] | None = None
    exclude: list[str] = field(default_factory=list)
    verify: bool | None = None
    device: str = ""
    tiles: dict[str, dict[str, int]] = field(default_factory=dict)
    named: bool = False
    eviction: dict[str, Any] | None = None
    known: list[str] | None = None  # the ops that `include` decides on; None for all


@registry.all_or_nothing()
def read_config(path: PathLike) -> Config:
    """Checks the file, and registers the ops that it brings."""
    keys = ("version", "register", "include", "exclude", "verify", "device", "tiles", "named")
    file = read_yaml(path).record((*keys, "eviction", "known", "evidence"))
    file.field("version", CONFIG_VERSION).version(CONFIG_VERSION)
    file.field("evidence", None).entries()
    register, own = [], []
    for item in file.field("register", None).items():
        if "\0" in item.of(str):
            item.fail("expected a path, got text with a null character")
        register.append(expanded(path).parent / expanded(item.value))
        own += registry.register(register[-1])
    listed, device = file.field("include", None), file.field("device", "").of(str)
    if "include" in file and listed.value is None:
        logging.getLogger("flagops").warning(
            "flagops: %s lists nothing, so the defaults apply; write [] for no ops", listed.place
        )
    include = None if listed.value is None else _names(listed)
    # `flagops tune` lists ops too, but it has timed no compiled model.
    named = file.field("named", not device).of(bool) and include is not None
    known = [*_FIRST_OPS.split(), *own] if device and include else None
    if "known" in file:  # unchecked, since a newer release may have had more ops
        known = [item.of(str).strip().lower() for item in file["known"].items()]
    return Config(
        register,
        include,
        _names(file.field("exclude", None)),
        file["verify"].of(bool) if "verify" in file else None,
        shortened(device, 400),
        _tiles(file.field("tiles", None)),
        named,
        _eviction(file.field("eviction", None)),
        None if named or include is None else known,
    )


@registry.all_or_nothing()
def choose(
    include: Names,
    exclude: Names,
    config: PathLike | None,
    verify: bool | None,
    eviction: Any = None,
) -> Selection:
    """`include` and `eviction` replace the file's; exclusions add up."""
    file = Config() if config is None else read_config(config)
    eviction = file.eviction if eviction is None else _checked_eviction(eviction)
    named = include is not None or file.named
    include = file.include if include is None else include
    excluded = registry.select(file.exclude) + registry.select(exclude or ())
    listed = registry.select(() if include is None else include)
    decided = registry.OPS if named or file.known is None else file.known
    by_default = [op for op in registry.OPS.values() if include is None or op.name not in decided]
    devices = {
        op.name: [kind for kind in device_types() if op in listed or kind in op.default]
        for op in registry.OPS.values()
        if (op in listed or op in by_default) and op not in excluded
    }
    # Of one op's implementations, the last to be registered takes a device's targets.
    taken: set[tuple[str, str]] = set()
    for name, kinds in reversed(list(devices.items())):
        devices[name] = [kind for kind in kinds if (registry.origin(name), kind) not in taken]
        taken.update((registry.origin(name), kind) for kind in kinds)
        if kinds and not devices[name]:
            del devices[name]
    verify = file.verify if verify is None else verify or bool(file.verify)
    files = list(registry.FILES)
    return Selection(devices, verify, file.tiles, file.device, files, named, eviction)
