"""Models that cannot start on a CPU. An engine and `flagops doctor --model` both ask here.

vLLM would find most of this out halfway through building the model, and name only a kernel.
"""

from __future__ import annotations

import importlib.util
import platform
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from flagops import families
from flagops.errors import UnsupportedError
from flagops.families import Config, listed
from flagops.patch import functions
from flagops.vllm import installed

_BLOCK_FP8, _MXFP4, _MXFP8, _NVFP4 = "fp8 in blocks", "MXFP4", "MXFP8", "NVFP4"
_WITH_EXPERTS = ("awq", "gptq", "compressed-tensors", "fp8", "modelopt", "auto-round")
_LEFT_OUT = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "dynamic")
_COVERS_EXPERTS = re.compile(r"(?<!shared_)experts|(mlp|moe|feed_forward|mixer)\W*$")
_UNQUANTISED = "serve an unquantised checkpoint, if need be with --quantization flagops_int8"


class Obstacle(NamedTuple):
    reason: str
    cure: str


def _table(value: Any) -> Config:
    return value if isinstance(value, Mapping) else {}


def quantisation(config: Config) -> Config:
    parts = (config, families.text_part(config))
    found = next(filter(None, (_table(x.get("quantization_config")) for x in parts)), {})
    nested = _table(found.get("quantization"))  # as in ModelOpt's own file
    return {"quant_method": "modelopt", **nested} if nested else found


def _groups(format_: Config) -> list[Config]:
    return list(map(_table, _table(format_.get("config_groups")).values()))


def _narrow_floats(format_: Config) -> Iterator[str]:
    named = f"{format_.get('quant_method')} {format_.get('quant_algo')}".upper()
    yield from (name for name in (_MXFP4, _MXFP8, _NVFP4) if name in named)
    if format_.get("weight_block_size"):
        yield _BLOCK_FP8
    for weights in (_table(group.get("weights")) for group in _groups(format_)):
        if weights.get("type") == "float":
            if weights.get("num_bits") == 4:
                yield _NVFP4 if weights.get("group_size") == 16 else _MXFP4
            elif weights.get("strategy") == "block":
                yield _BLOCK_FP8
            elif weights.get("group_size") == 32:
                yield _MXFP8


def _quantises_experts(format_: Config) -> bool:
    """Only if that is sure: a doubtful checkpoint gets its try."""
    targets = [name for group in _groups(format_) for name in listed(group.get("targets"))]
    targets += listed(format_.get("modules_in_block_to_quantize"))
    left_out = [name for key in (*_LEFT_OUT, "extra_config") for name in listed(format_.get(key))]
    return (
        str(format_.get("quant_method")).lower() in _WITH_EXPERTS
        and (not targets or any(x == "Linear" or _COVERS_EXPERTS.search(x) for x in targets))
        and not any(map(_COVERS_EXPERTS.search, left_out))
        and format_.get("config_groups", True) not in (None, {})  # or only its cache is quantised
    )


def obstacles(config: Config, has_more_kernels: bool) -> Iterator[Obstacle]:
    """For a config.json. vLLM's CPU builds have more kernels on some CPUs."""
    text, format_ = families.text_part(config), quantisation(config)
    is_served = has_more_kernels and text.get("model_type") == "deepseek_v4"
    if text.get("index_topk") and not is_served:
        yield Obstacle("it has sparse attention, which vLLM lacks on a CPU", "serve it on a GPU")
    floats = [x for x in _narrow_floats(format_) if x in (_MXFP8, _NVFP4) or not has_more_kernels]
    has_experts = families.EXPERTS in families.layers_of(text)
    if floats:
        reason = f"its weights are {floats[0]}, which no kernel here multiplies"
        yield Obstacle(reason, _UNQUANTISED)
    elif has_experts and not has_more_kernels and _quantises_experts(format_):
        reason = f"it has quantised experts ({format_['quant_method']}), which no kernel here runs"
        yield Obstacle(reason, _UNQUANTISED)


def _has_more_kernels() -> bool:
    is_plain = platform.machine() == "x86_64" and not importlib.util.find_spec("zentorch")
    return installed.has_amx_kernels() or not (is_plain or installed.has_our_platform())


def _refuse(name: str, *found: Obstacle) -> None:
    if found:
        reasons, cures = ("; ".join(part) for part in zip(*found, strict=True))
        raise UnsupportedError(f"{name} cannot start on this CPU: {reasons}. Cure: {cures}")


def _check(original: Callable[[Any], Any], arguments: Any) -> Any:
    model = original(arguments)
    found = list(obstacles(config := model.hf_config.to_dict(), _has_more_kernels()))
    cache = _table(quantisation(config).get("kv_cache_scheme"))
    if cache.get("strategy") == "attn_head" and installed.has_our_platform():
        found.append(Obstacle("its KV cache has a scale for each head", _UNQUANTISED))
    _refuse(model.architecture, *found)
    return model


def _explain(original: Callable[..., None], registry: Any, architectures: list[str]) -> None:
    """vLLM has given up on these, and would only point to its log."""
    for name in filter(registry.models.__contains__, architectures):
        try:
            registry.models[name].load_model_cls()
        except Exception as error:  # a foreign module may raise anything while it is imported
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            if isinstance(cause, ModuleNotFoundError) and (module := cause.name):
                if not importlib.util.find_spec(package := module.partition(".")[0]):
                    reason = f"vLLM's code for it imports {package}, which is not installed"
                    _refuse(name, Obstacle(reason, f"install {package}"))
            reason = f"vLLM's code for it fails to import ({cause!r})"
            _refuse(name, Obstacle(reason, "install a release of vLLM that has it for CPUs"))
    original(registry, architectures)


def hook(undo: ExitStack | None = None) -> None:
    functions.wrap(
        *functions.find("vllm.engine.arg_utils:EngineArgs.create_model_config"), _check, undo
    )
    place = "vllm.model_executor.models.registry:_ModelRegistry._raise_for_unsupported"
    functions.wrap(*functions.find(place), _explain, undo)
