"""An attention back end for vLLM on a CPU, on `paged_attention` and `reshape_and_cache_flash`.

It extends the back end that vLLM would have chosen, which keeps the layers that ours cannot serve.
It has the cache layout of vLLM's Triton attention, which can therefore take over any call. The
C++ of vLLM's CPU builds has another, as have our int8 rows. There the ops' references stand in for
the original.
"""

from __future__ import annotations

import functools
import itertools
import pkgutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from flagops import registry
from flagops.errors import UnsupportedError
from flagops.kernels.pages import LARGEST_HEAD
from flagops.patch import functions
from flagops.patch.calls import Request, Skip, alone
from flagops.runtime.plan import ceil_div, power_of_two
from flagops.vllm import installed
from flagops.vllm.adapters import Run

_TRITON, _CPP = "TRITON_ATTN", "CPU_ATTN"
_CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3")  # vLLM's Triton attention stores no e5m2
_INT8 = "int8_per_token_head"  # its rows have our shape, but vLLM's kernels do not rotate them
FEWEST_SLOTS = 256  # that a table is cut to
_REGISTRY = "vllm.v1.attention.backends.registry"


def _write(
    run: Run, impl: Any, layer: Any, key: Tensor, value: Tensor, cache: Tensor, slots: Tensor
) -> None:
    stored = "int8" if impl.kv_cache_dtype == _INT8 else impl.kv_cache_dtype
    run(key, value, *impl.halves(cache), slots, stored, *scales_of(layer))


def scales_of(layer: Any) -> tuple[Tensor, Tensor]:
    return layer._k_scale, layer._v_scale  # noqa: SLF001 (every back end reads them)


def table(batch: Any, block_size: int) -> Tensor:
    """The blocks in use, since the op shares out its work by the table's width."""
    if (used := getattr(batch, "flagops_table", None)) is None:
        # Few widths make few plans and recordings.
        width = power_of_two(ceil_div(max(batch.max_seq_len, FEWEST_SLOTS), block_size))
        used = batch.flagops_table = batch.block_table[:, :width]
    return used


def is_causal(batch: Any) -> bool:
    """The tokens of an image may see each other, but those that follow it are as any others."""
    if (known := getattr(batch, "flagops_is_causal", None)) is None:
        known = batch.causal is True
        if known and any((images := getattr(batch, "mm_prefix_range", None) or {}).values()):
            firsts = (batch.seq_lens - batch.query_start_loc.diff()).tolist()
            known = all(last < firsts[i] for i, spans in images.items() for _, last in spans)
        batch.flagops_is_causal = known
    return known


def _attend(
    run: Run,
    impl: Any,
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    batch: Any,
    output: Tensor,
) -> Tensor:
    keys, values = impl.halves(cache)
    pages = table(batch, keys.shape[1]), batch.seq_lens, batch.query_start_loc
    run(output, query, keys, values, *pages, *impl.settings, *scales_of(layer), None, impl.sinks)
    return output


def _stock(name: str, adapter: Callable[..., Any], method: str) -> Callable[..., Any]:
    def call(impl: Any, *arguments: Any) -> Any:
        if impl.shares_layout:
            return getattr(super(_Impl, impl), method)(*arguments)
        return adapter(registry.OPS[name].reference, impl, *arguments)

    return call


_ADAPTERS: dict[str, tuple[Callable[..., Any], str]] = {
    "reshape_and_cache_flash": (_write, "do_kv_cache_update"),
    "paged_attention": (_attend, "forward"),
}
_calls = {name: _stock(name, *entry) for name, entry in _ADAPTERS.items()}


def suits(config: Any, shares_layout: bool) -> bool:
    """For an engine's config. A back end that its user has named wins."""
    model, chosen = config.model_config, config.attention_config
    return not (
        chosen.backend
        or chosen.backend_per_kind
        or chosen.use_non_causal
        or config.parallel_config.decode_context_parallel_size > 1
        or (model and (model.rswa_window or (model.is_mm_prefix_lm and not shares_layout)))
    )


class _Impl:
    """Comes before the `AttentionImpl` of the back end that is extended."""

    shares_layout: bool
    kv_cache_dtype: str
    sinks: Tensor | None  # the model's own parameter, so it follows a reload

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        _, head_size, scale, _, alibi_slopes, window, dtype, soft_cap, kind, *_ = arguments
        config = functions.value("vllm.config:get_current_vllm_config")()
        # A connector might hand the pages to an engine that reads them with vLLM's kernels.
        takes_int8 = dtype == _INT8 and self.shares_layout and not config.kv_transfer_config
        self.shares_layout &= not takes_int8
        self.serves = (
            kind == "decoder"
            and alibi_slopes is None
            and head_size <= LARGEST_HEAD
            and (dtype in _CACHE_DTYPES or takes_int8)
            and keywords.get("chunk_lookback", -1) < 0
            and suits(config, self.shares_layout)
        )
        self.settings = float(scale), None, None, window or 0, float(soft_cap or 0)
        self._cache = torch.empty(0)
        self._halves: tuple[Tensor, ...] = ()

    def halves(self, cache: Tensor) -> tuple[Tensor, ...]:
        """The keys and values of a [blocks, heads, block_size, 2 * head_size] cache."""
        if (
            cache is not self._cache
            or cache.untyped_storage() is not self._halves[0].untyped_storage()
        ):
            stored = (
                cache if self.kv_cache_dtype in ("auto", _INT8) else cache.view(torch.float8_e4m3fn)
            )
            self._cache, self._halves = cache, stored.transpose(1, 2).chunk(2, -1)
        return self._halves

    def do_kv_cache_update(self, *arguments: Any) -> None:
        if self.serves:
            _calls["reshape_and_cache_flash"](self, *arguments)
        else:
            super().do_kv_cache_update(*arguments)  # type: ignore[misc]

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        call = layer, query, key, value, kv_cache, attn_metadata, output
        if self.serves and attn_metadata is not None:
            if is_causal(attn_metadata) and output_scale is None:
                return _calls["paged_attention"](self, *call)
            if not self.shares_layout:
                raise UnsupportedError(
                    "paged_attention: expected causal attention with a plain output; exclude "
                    "this op for this model"
                )
        return super().forward(*call, output_scale, output_block_scale)  # type: ignore[misc]


def served_layers(config: Any) -> dict[str, int]:
    """The block size of each layer that reads no more of a batch than our ops take."""
    return {
        layer.layer_name: layer.impl.halves(layer.kv_cache)[0].shape[1]
        for layer in installed.attention_layers(config)
        if isinstance(layer.impl, _Impl) and layer.impl.serves and layer.kv_cache.numel()
    }


def _member() -> Any:
    """That of vLLM's list of back ends which this engine's platform chooses."""
    name = _TRITON if installed.has_our_platform() else _CPP
    return functions.value(f"{_REGISTRY}:AttentionBackendEnum.{name}")


@functools.cache
def _extended(path: str) -> type:
    stock = pkgutil.resolve_name(path)
    facts = {"shares_layout": stock.get_name() == _TRITON}
    impl = type("FlagopsAttentionImpl", (_Impl, stock.get_impl_cls()), facts)
    layouts = functions.value("vllm.v1.kv_cache_interface:KVCacheLayout")
    # A head's keys are read fastest where they lie together.
    preferred = stock.supported_kv_cache_layouts() or tuple(
        sorted(layouts, key=lambda layout: layout is not layouts.LBHNC)
    )
    methods = {
        "get_impl_cls": staticmethod(lambda: impl),
        "supported_kv_cache_layouts": staticmethod(lambda: preferred),
    }
    return type("Backend", (stock,), methods | {"__module__": __name__})


def __getattr__(name: str) -> type:
    """vLLM imports a back end when a layer needs it, which takes seconds."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _extended(_member().value)


def _forget_choices() -> None:
    """vLLM remembers the class that it chose for each kind of layer."""
    for function in vars(sys.modules.get("vllm.v1.attention.selector", object)).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()


def serve(request: Request, undo: ExitStack) -> None:
    """Gives the back end one of its two ops."""
    functions.find(request.variants[0].name)
    if "cpu" not in request.devices or not installed.runs_on_cpu():
        raise Skip("this back end is for engines on a CPU")
    name = registry.origin(request.op.name)
    undo.callback(_calls.__setitem__, name, _calls[name])
    _calls[name] = request.wrap(request.op, _ADAPTERS[name][0], _calls[name])


def _unforced(original: Callable[[Any], None], config: Any) -> None:
    """vLLM names its Triton attention for heads that differ in size. That is no user's choice."""
    chosen = config.attention_config
    before = chosen.backend
    original(config)
    if before is None and chosen.backend and chosen.backend.name == _TRITON:
        chosen.backend = None


def offer(request: Request, undo: ExitStack) -> None:
    """Layers built from now on get the back end."""
    register = functions.value(request.variants[0].name)
    if not (request.compiled or installed.has_our_platform()):
        raise Skip("off by default: this build has attention of its own")
    serve(request, undo)
    if (member := _member()).is_overridden():
        raise Skip(f"another plugin has replaced {member.name}")
    undo.callback(_forget_choices)
    undo.callback(member.clear_override)
    register(member, f"{__name__}.Backend")
    _forget_choices()
    with alone("our attention for heads that differ in size", undo) as own:
        place = functions.find("vllm.config:VllmConfig.try_verify_and_update_config")
        functions.wrap(*place, _unforced, own)


def warm_up(run: Run, worker: Any) -> None:
    """Not every release's dummy run attends, and none does at a great length."""
    dtype = worker.vllm_config.model_config.dtype
    for layer in installed.attention_layers(worker.vllm_config):
        if isinstance(impl := layer.impl, _Impl) and impl.serves:
            keys, values = impl.halves(layer.kv_cache)
            numbers = torch.zeros(2, 4096, dtype=torch.int32)
            for tokens, width in itertools.product((1, 2), (1, 4096)):
                out, query = torch.zeros(2, tokens, layer.num_heads, layer.head_size, dtype=dtype)
                pages = numbers[:1, :width], numbers[1, :1], numbers[1, :2]
                rest = *impl.settings, *scales_of(layer), None, impl.sinks
                run(out, query, keys, values, *pages, *rest)
