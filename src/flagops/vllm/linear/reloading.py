"""Makes what we derive from a weight follow it: through a reload, and into a saved state.

vLLM's layerwise reload gives a layer its checkpoint's shapes again, loads it, and has it processed
as at the start. Here it is made to wait until everything has been read and checked, and tied heads,
which it passes over, are renewed. Engines outlive `disable()`, so this is never undone. It leaves
alone a model that has none of our layers.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from flagops.errors import ArgumentError, FlagopsError, UnsupportedError
from flagops.patch import calls, functions
from flagops.vllm import installed

Renew = Callable[[Any, Tensor], None]  # of a head and its table

_LOADER = "vllm.model_executor.model_loader"
_LAYERWISE = f"{_LOADER}.reload.layerwise"
_HELPERS = (
    "get_layerwise_info",
    "is_deferred_attention_layer",
    "_layerwise_process",
    "_place_kernel_tensors",
)
_DEBT = 1 << 62  # off a layer's count of loaded elements, which then never reaches its total

_replaced: weakref.WeakSet[Any] = weakref.WeakSet()
_heads: weakref.WeakKeyDictionary[Any, tuple[weakref.ref[Tensor], Renew]]
_heads = weakref.WeakKeyDictionary()
_mixed: weakref.WeakSet[Any] = weakref.WeakSet()  # layers that an unfinished reload has written


def follow(layer: Any) -> None:
    """For a layer whose weight has been packed or freed."""
    install()
    _replaced.add(layer)


def follow_table(head: Any, renew: Renew) -> None:
    """For a head that has quantised its weight, which may be the embeddings' too."""
    _heads.setdefault(head, (weakref.ref(head.weight), renew))


def _is_ours(model: Any) -> bool:
    return any(layer in _replaced for layer in model.modules())


def _loading(model: Any) -> list[tuple[str, Any, Any]]:
    """The layers that wait for weights, each with its name and vLLM's record of what has come."""
    record = functions.value(f"{_LAYERWISE}:get_layerwise_info")
    layers = [(name, layer, record(layer)) for name, layer in model.named_modules()]
    return [entry for entry in layers if entry[2].can_load()]


def _unpadded(layer: Any, size: int) -> int:
    """How many of so many elements a checkpoint has."""
    if hasattr(layer, "num_org_embeddings_per_partition"):
        return size * layer.num_org_embeddings_per_partition // layer.num_embeddings_per_partition
    moe: Any = getattr(layer, "moe_config", None)
    if hasattr(moe, "hidden_dim_unpadded"):
        size *= moe.hidden_dim_unpadded * moe.intermediate_size_per_partition_unpadded
        return size // (moe.hidden_dim * moe.intermediate_size_per_partition)
    return size


def _check_whole(model: Any, reported: Iterable[str] = ()) -> None:
    """vLLM would take zeros, or any bytes, for the rest of a layer that it got a part of."""
    is_attention = functions.value(f"{_LAYERWISE}:is_deferred_attention_layer")
    reported = set(reported)
    for name, layer, record in _loading(model):
        if is_attention(layer):
            continue
        given = {key for key, _ in record.loaded_weights}
        tensors = dict(layer.named_parameters(recurse=False))
        # A bias is loaded in place, and may stay as it is.
        blank = {key for key, x in tensors.items() if x.is_meta and key != "weight_shape"}
        lost = [key for key in blank - given if f"{name}.{key}" in reported]
        if lost and not hasattr(layer, "embedding_dim"):
            raise UnsupportedError(
                f"reload_weights: {name}.{lost[0]}: expected a model that loads it through its "
                "weight_loader, got one that writes it directly. Start another engine."
            )
        if all(key in tensors and key not in blank for key in given):
            record.load_numel = 0
            continue
        wanted = _unpadded(layer, sum(x.numel() for k, x in tensors.items() if k in blank | given))
        if record.load_numel < wanted:
            raise ArgumentError(
                f"reload_weights: {name}: expected all of a layer or none of it, with every part "
                f"that vLLM fuses into it, got {record.load_numel} of {wanted} elements"
            )


def _load_then_write(model: Any, load: Callable[..., Any], weights: Iterable[Any]) -> Any:
    """Stands in for the model's `load_weights`. Bad weights are found before any is written."""
    if not isinstance(weights, list | tuple):  # it may fill one buffer again and again
        weights = ((name, tensor.detach().clone()) for name, tensor in weights)
    waiting = _loading(model)
    in_place = [(x.data, x.data.clone()) for x in model.parameters() if not x.is_meta]
    for *_, record in waiting:
        record.load_numel -= _DEBT
    try:
        names = load(weights)
        for *_, record in waiting:
            record.load_numel %= _DEBT
        _check_whole(model, names or ())
    except BaseException:
        for tensor, before in in_place:
            tensor.copy_(before)
        raise
    is_attention = functions.value(f"{_LAYERWISE}:is_deferred_attention_layer")
    write = functions.value(f"{_LAYERWISE}:_layerwise_process")
    _mixed.update(layer for _, layer, record in waiting if record.load_numel)
    for _, layer, record in waiting:
        if record.load_numel and not is_attention(layer):
            write(layer, record)
    return names


def _renew(head: Any, model: Any) -> None:
    """A tied head gets no weight of its own, yet its table has changed."""
    if head in _heads:
        source, renew = _heads[head]
        table = source()
        if table is not None and any(table is parameter for parameter in model.parameters()):
            renew(head, table)
    elif hasattr(head, "cpu_linear") and not hasattr(head, "process_weights_after_loading"):
        choose = functions.value("vllm.model_executor.layers.utils:dispatch_cpu_unquantized_gemm")
        choose(head, False)


def _finish(original: Callable[..., None], model: Any, *arguments: Any, **keywords: Any) -> None:
    """Every layerwise reload ends here, a trainer's transfer too."""
    if not _is_ours(model):
        return original(model, *arguments, **keywords)
    _check_whole(model)
    idle = {layer for _, layer, record in _loading(model) if not record.load_numel}
    original(model, *arguments, **keywords)
    for layer in idle:
        if hasattr(layer, "embedding_dim"):
            _renew(layer, model)
    _mixed.difference_update({*model.modules()} - idle | {model})


def _refuse_step(*_: Any, **__: Any) -> None:
    raise FlagopsError(
        "a reload_weights failed halfway, so the model has both old and new weights: reload all "
        "of them before the next request, or start another engine"
    )


def _reload(
    original: Callable[..., None],
    worker: Any,
    weights_iterator: Any = None,
    weights_path: str | None = None,
    is_checkpoint_format: bool = True,
) -> None:
    model, undo = worker.get_model(), ExitStack()
    if not _is_ours(model):
        return original(worker, weights_iterator, weights_path, is_checkpoint_format)
    if not is_checkpoint_format:
        raise UnsupportedError(
            "reload_weights: is_checkpoint_format: expected True, since this model's linear layers "
            "are packed, got False"
        )
    load = functools.partial(_load_then_write, model, model.load_weights)
    functions.replace(model, "load_weights", load, undo)
    try:
        with undo:
            original(worker, weights_iterator, weights_path, True)
    except BaseException:
        if worker.vllm_config.parallel_config.world_size > 1:  # another rank may have succeeded
            _mixed.add(model)
        put_back = functions.value(f"{_LAYERWISE}:_place_kernel_tensors")
        for _, layer, record in _loading(model):
            put_back(layer, record)
            record.reset()
        raise
    finally:
        vars(worker).pop("execute_model", None)
        if any(layer in _mixed for layer in model.modules()):
            worker.execute_model = _refuse_step


def _reloads_directly(original: Callable[[Any], bool], model: Any) -> bool:
    """That loads into the checkpoint's own tensors, which we have freed."""
    return original(model) and not _is_ours(model)


def _unpacker(layer: Any) -> Callable[[Any], dict[str, Tensor]] | None:
    """A layer that can give its plain weights back says how."""
    if unpack := getattr(getattr(layer, "cpu_linear", None), "plain_weight", None):
        return lambda layer: {"weight": unpack(layer.weight)}
    return getattr(getattr(layer, "quant_method", None), "plain_weights", None)


def _has_plain_weights(layer: Any) -> bool:
    method = getattr(layer, "quant_method", None)
    if hasattr(method, "plain_weights"):
        return True
    if method and not type(method).__name__.startswith("Unquantized"):
        return False
    if hasattr(layer, "cpu_linear"):
        return layer.weight.ndim == 2 or _unpacker(layer) is not None
    is_repacked = hasattr(layer, "w13_weight") or hasattr(layer, "_cpu_unpacked_conv_weight")
    return not is_repacked or installed.has_our_platform()


def _save_shards(original: Callable[..., None], model: Any, *others: Any, **named: Any) -> None:
    """The files hold plain weights, which any CPU and any engine can load."""
    if not _is_ours(model):
        return original(model, *others, **named)
    for name, layer in model.named_modules():
        if not _has_plain_weights(layer):
            raise UnsupportedError(
                f"save_sharded_state: {name}: expected a layer that can give its weights back, got "
                "one that is quantised, or that vLLM has packed. Load the checkpoint instead."
            )

    def unpack(_: Any, state: dict[str, Tensor], *__: Any) -> None:
        packed = [layer for layer in model.modules() if layer in _replaced]
        plain = {layer: to(layer) for layer in packed if (to := _unpacker(layer))}
        for name, layer in model.named_modules(remove_duplicate=False):
            state.update({f"{name}.{key}": x for key, x in plain.get(layer, {}).items()})

    with model.register_state_dict_post_hook(unpack):
        original(model, *others, **named)


def _save_tensorized(original: Callable[..., None], model: Any, *others: Any, **named: Any) -> None:
    if _is_ours(model):
        raise UnsupportedError(
            "save_tensorized_model: expected a model with plain weights, got packed ones"
        )
    original(model, *others, **named)


@functools.cache
def install() -> None:
    places: dict[str, Callable[..., Any]] = {
        "vllm.v1.worker.gpu_worker:Worker.reload_weights": _reload,
        f"{_LAYERWISE}:finalize_layerwise_reload": _finish,
        f"{_LOADER}:ShardedStateLoader.save_model": _save_shards,
        f"{_LOADER}:TensorizerLoader.save_model": _save_tensorized,
    }
    if "VLLM_RELOAD_MODE" in dir(functions.value("vllm:envs")):
        places[f"{_LOADER}.reload.direct:reloads_directly"] = _reloads_directly
    for name, ours in places.items():
        with calls.alone(f"safe reloading and saving of packed weights at {name}"):
            functions.wrap(*functions.find(name), ours)
    with calls.alone("reloading packed weights"):  # said now, and not midway through a reload
        for name in _HELPERS:
            functions.find(f"{_LAYERWISE}:{name}")
