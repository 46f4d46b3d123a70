"""Models that cannot start on a CPU. An engine and `flagops doctor --model` both ask here.

vLLM would find most of this out halfway through building the model, and name only a kernel.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from flagops import families
from flagops.errors import UnsupportedError
from flagops.families import Config
from flagops.patch import functions
from flagops.vllm import installed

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


def _is_mxfp8(format_: Config) -> bool:
    groups = map(_table, _table(format_.get("config_groups")).values())
    keys = "type", "num_bits", "group_size"
    kinds = [[*map(_table(group.get("weights")).get, keys)] for group in groups]
    named = f"{format_.get('quant_method')} {format_.get('quant_algo')}".upper()
    return "MXFP8" in named or ["float", 8, 32] in kinds


def obstacles(config: Config, has_more_kernels: bool) -> Iterator[Obstacle]:
    """For a config.json. vLLM's CPU builds have more kernels on some CPUs."""
    text, format_ = families.text_part(config), quantisation(config)
    is_served = has_more_kernels and text.get("model_type") == "deepseek_v4"
    if text.get("index_topk") and not is_served:
        yield Obstacle("it has sparse attention, which vLLM lacks on a CPU", "serve it on a GPU")
    if _is_mxfp8(format_):
        yield Obstacle("its weights are MXFP8, which no kernel here multiplies", _UNQUANTISED)


def _refuse(name: str, *found: Obstacle) -> None:
    if found:
        reasons, cures = ("; ".join(part) for part in zip(*found, strict=True))
        raise UnsupportedError(f"{name} cannot start on this CPU: {reasons}. Cure: {cures}")


def _check(original: Callable[[Any], Any], arguments: Any) -> Any:
    model = original(arguments)
    found = list(obstacles(config := model.hf_config.to_dict(), installed.has_more_kernels()))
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
