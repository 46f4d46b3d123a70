"""Delta nets, Mamba2 and short convolutions, from the convolution to the end of the recurrence.

A layer is ours while all of its ops are patched. Otherwise it launches vLLM's Triton kernels, which
keep the same states, so the two can take turns. A call that an op declines goes to its reference.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor

from flagops import families, registry
from flagops.patch import functions, verification
from flagops.patch.calls import Request, Skip, alone, by_reference
from flagops.vllm import installed
from flagops.vllm.recurrent.batches import NULL, Batch, Part, described

_MAMBA = "vllm.model_executor.layers.mamba"
_calls: dict[str, Callable[..., Any]] = {}  # by op, while it is patched
_names: dict[str, str] = {}  # a user's op may stand in for one of ours


def _run(step: str, scan: str, part: Part, *arguments: Any) -> None:
    """The ops for one token and for many differ only in how they are told of the sequences."""
    if part.starts is None:
        _calls[step](*arguments, part.slots, None, None, NULL)
    else:
        _calls[scan](*arguments, part.slots, part.starts, part.resumes, None, NULL, part.accepted)


def _convolved(layer: Any, convolution: Any, x: Tensor, silu: bool, part: Part) -> Tensor:
    states, out = layer.kv_cache[0], x.new_empty(x.shape)
    if not _has_channels_first():
        states = states.transpose(1, 2)
    if part.accepted is not None:  # one state has room for all the drafts
        part = part._replace(slots=part.slots[:, 0])
    arguments = out, x, convolution.weight[:, 0], convolution.bias, silu, states
    _run("causal_conv1d_update", "causal_conv1d_fn", part, *arguments)
    return out


def _delta_rule(layer: Any, part: Part, out: Tensor, qkv: Tensor, b: Tensor, a: Tensor) -> None:
    states = layer.kv_cache[1]
    qkv, values = _convolved(layer, layer.conv1d, qkv, True, part), out[0].numel()
    q, k = qkv[:, :-values].unflatten(1, (2, -1, layer.head_k_dim)).unbind(1)
    arguments = out, q, k, qkv[:, -values:].view(out.shape), a, b, layer.A_log, layer.dt_bias
    _run("fused_recurrent_gated_delta_rule", "chunk_gated_delta_rule", part, *arguments, states)


def _scan(layer: Any, part: Part, out: Tensor, xbc: Tensor, dt: Tensor) -> None:
    states = layer.kv_cache[1]
    _, heads, size, dims = states.shape
    xbc, out = _convolved(layer, layer.conv1d, xbc, True, part), out.view(-1, heads, size)
    b, c = xbc[:, heads * size :].unflatten(1, (2, -1, dims)).unbind(1)
    x = xbc[:, : heads * size].view(out.shape)
    arguments = out, x, dt, layer.A, b, c, layer.D, layer.dt_bias, states
    _run("selective_state_update", "mamba_chunk_scan_combined_varlen", part, *arguments)


def _gated_convolution(layer: Any, part: Part, out: Tensor, bcx: Tensor) -> None:
    b, c, x = bcx.chunk(3, 1)
    out.copy_(_convolved(layer, layer.conv, b * x, False, part).mul_(c))


def _by_parts(mix: Callable[..., None], layer: Any, out: Tensor, *inputs: Tensor) -> None:
    metadata = (_context().attn_metadata or {}).get(layer.prefix)
    batch = Batch([]) if metadata is None else described(metadata)
    if not batch.parts:  # a run that only measures memory
        out.zero_()
    for part in batch.parts:
        rows = out[part.rows]
        mix(layer, part, rows, *(x[part.rows] for x in inputs))
        if isinstance(part.rows, Tensor):
            out[part.rows] = rows
    if batch.sources is not None:
        out.copy_(out.flatten(1).index_select(0, batch.sources).view(out.shape))


def _delta_net(layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
    _by_parts(_delta_rule, layer, core_attn_out, mixed_qkv, b, a)


def _mamba2(layer: Any, projected_states: Tensor, output: Tensor) -> None:
    sizes = layer.tped_conv_size, layer.tped_dt_size
    _by_parts(_scan, layer, output, *projected_states[:, -sum(sizes) :].split(sizes, 1))


def _short_convolution(layer: Any, hidden_states: Tensor, output: Tensor) -> None:
    bcx, _ = layer.in_proj(hidden_states)
    mixed = bcx.new_empty(len(bcx), bcx.shape[1] // 3)
    _by_parts(_gated_convolution, layer, mixed, bcx)
    output.copy_(layer.out_proj(mixed)[0])


class _Kind(NamedTuple):
    method: str
    ours: Callable[..., None]  # it takes that method's arguments


_KINDS = {
    families.DELTA: _Kind(
        "gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention._forward_core", _delta_net
    ),
    families.MAMBA2: _Kind("mamba_mixer2:MambaMixer2.conv_ssm_forward", _mamba2),
    families.CONVOLUTION: _Kind("short_conv:ShortConv.forward_cuda", _short_convolution),
}
_needs: dict[type, list[str]] = {}  # the ops of each class that has been reached


@functools.cache
def _has_channels_first() -> bool:
    return functions.value(f"{_MAMBA}.mamba_utils:is_conv_state_dim_first")()


def _context() -> Any:
    from vllm.forward_context import get_forward_context

    return get_forward_context()


def _is_ours(layer: Any) -> bool:
    """A subclass may compute something else."""
    return (
        type(layer) in _needs
        and all(x in _calls and _names[x] not in verification.retired for x in _needs[type(layer)])
        and getattr(layer, "activation", "silu") in ("silu", "swish")
        and getattr(layer, "beta_scale", 1) == 1
    )


def _choose(ours: Any, original: Any, layer: Any, *arguments: Any, **keywords: Any) -> Any:
    return (ours if _is_ours(layer) else original)(layer, *arguments, **keywords)


def reach() -> None:
    """For good, since whether our ops are patched is asked at each call."""
    for name, (method, ours) in _KINDS.items():
        with alone(f"our ops in the {name} layer"):
            layer, attribute = functions.find(f"{_MAMBA}.{method}")
            functions.wrap(layer, attribute, functools.partial(_choose, ours))
            _needs[layer] = [x for x in families.LAYERS[name] if x != "rms_norm_gated"]


def served_layers(config: Any) -> list[str]:
    """Those that read no more of their metadata than a `Batch` holds."""
    layers = config.compilation_config.static_forward_context
    return [name for name, layer in layers.items() if _is_ours(layer)]


def serve(request: Request, undo: ExitStack) -> None:
    """Gives the layers one of their ops."""
    if "cpu" not in request.devices or not installed.has_our_platform():
        raise Skip("this hook is for the official wheel on a CPU")
    op, name = request.op, registry.origin(request.op.name)
    undo.callback(_calls.pop, name)
    _calls[name] = request.wrap(op, None, functools.partial(by_reference, op))
    _names[name] = op.name
