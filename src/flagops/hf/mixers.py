"""Recurrent layers on the cache's states.

transformers has no interface for them, as it has for attention. So in a cached call, a function
here is each one's `forward`. It calls the layer's own projections and norm around our ops.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar, copy_context
from functools import partial
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from flagops import ops
from flagops.errors import UnsupportedError
from flagops.kv import State
from flagops.kv.guard import finishing

Shapes = dict[str, tuple[int, ...]]  # of a layer's states, by name
_Open = Callable[[str], AbstractContextManager[State]]
_T = TypeVar("_T")
_RECUR: ContextVar[Callable[..., None]] = ContextVar("recur")
# What the layers' own code would call.
_REPLACED = (
    "apply_mask_to_padding_states",
    *("causal_conv1d_forward", "causal_conv1d_fn", "causal_conv1d_update", "l2norm"),
    *("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    *("mamba2_scan_forward", "mamba2_chunk_scan", "mamba2_selective_state_update"),
)
_STEPS = {
    "causal_conv1d_fn": "causal_conv1d_update",
    "chunk_gated_delta_rule": "fused_recurrent_gated_delta_rule",
    "mamba_chunk_scan_combined_varlen": "selective_state_update",
}


class States(NamedTuple):
    """One layer's, in one micro-batch."""

    open: _Open
    op: Callable[[str], Callable[..., None]] = partial(getattr, ops)

    def advance(self, name: str, op: str, out: Tensor, *inputs: Any, more: Any = ()) -> Tensor:
        with self.open(name) as (pool, sources, starts, resumes, destinations):
            pool = pool.mT if name == "conv" else pool  # its channels lie side by side
            if len(out) == len(sources):
                self.op(_STEPS[op])(out, *inputs, pool, sources, resumes, destinations, -1, *more)
            else:
                addressing = sources, starts, resumes, destinations, -1, None
                self.op(op)(out, *inputs, pool, *addressing, *more)
        return out

    def convolve(self, conv: Any, silu: bool, out: Tensor, x: Tensor) -> Tensor:
        weight = conv.weight.squeeze(1)
        return self.advance("conv", "causal_conv1d_fn", out, x, weight, conv.bias, silu)


Recurrence = Callable[..., Any]  # of `States`, the result to write, and inputs by token


def _recur(module: Any, recurrence: Recurrence, shape: Sequence[int], *inputs: Tensor) -> Tensor:
    """From [1, tokens, ...] to [tokens, *shape]."""
    out = inputs[0].new_empty(inputs[0].shape[1], *shape)
    _RECUR.get()(module.layer_idx, partial(recurrence, module), out, *(x[0] for x in inputs))
    return out


def _delta_rule(
    module: Any, states: States, out: Tensor, qkv: Tensor, a: Tensor, b: Tensor
) -> None:
    mixed = states.convolve(module.conv1d, True, qkv.new_empty(qkv.shape), qkv)
    q, k, v = mixed.split([module.key_dim, module.key_dim, module.value_dim], 1)
    q, k = (x.view(len(x), -1, module.head_k_dim) for x in (q, k))
    inputs = q, k, v.view(out.shape), a, b, module.A_log, module.dt_bias
    states.advance("matrix", "chunk_gated_delta_rule", out, *inputs)


def _delta_net(module: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    x = hidden_states
    if hasattr(module, "in_proj_qkvz"):  # Qwen3-Next's are interleaved by head
        projected = module.in_proj_qkvz(x), module.in_proj_ba(x)
        *parts, z, b, a = module.fix_query_key_value_ordering(*projected)
        qkv = torch.cat([part.flatten(2) for part in parts], 2)
    else:
        qkv, z = module.in_proj_qkv(x), module.in_proj_z(x)
        b, a = module.in_proj_b(x), module.in_proj_a(x)
    out = _recur(module, _delta_rule, (module.num_v_heads, module.head_v_dim), qkv, a, b)
    return module.out_proj(module.norm(out, z.reshape(out.shape)).view(1, len(out), -1))


def _scan(module: Any, states: States, out: Tensor, xbc: Tensor, dt: Tensor) -> None:
    mixed = states.convolve(module.conv1d, True, xbc.new_empty(xbc.shape), xbc)
    x, b, c = mixed.split([out[0].numel(), *[module.n_groups * module.ssm_state_size] * 2], 1)
    b, c = (y.view(len(y), module.n_groups, -1) for y in (b, c))
    inputs = x.view(out.shape), dt, -module.A_log.float().exp(), b, c, module.D, module.dt_bias
    limits = tuple(map(float, module.time_step_limit))
    states.advance("matrix", "mamba_chunk_scan_combined_varlen", out, *inputs, more=limits)


def _mamba2(module: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    sizes = [module.intermediate_size, module.conv_dim, module.num_heads]
    gate, xbc, dt = module.in_proj(hidden_states).split(sizes, 2)
    out = _recur(module, _scan, (module.num_heads, module.head_dim), xbc, dt)
    return module.out_proj(module.norm(out.view(gate.shape), gate).to(hidden_states.dtype))


def _convolution(module: Any, states: States, out: Tensor, x: Tensor) -> None:
    states.convolve(module.conv, False, out, x)


def _short_convolution(module: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    b, c, x = module.in_proj(hidden_states).chunk(3, 2)
    return module.out_proj(c * _recur(module, _convolution, x.shape[2:], b * x))


# By the name of transformers' class. The probe compares each with that class's `forward`.
_FORWARDS = {
    "Qwen3_5GatedDeltaNet": _delta_net,
    "Qwen3_5MoeGatedDeltaNet": _delta_net,
    "Qwen3NextGatedDeltaNet": _delta_net,
    "GraniteMoeHybridMambaLayer": _mamba2,
    "NemotronHMamba2Mixer": _mamba2,
    "Lfm2ShortConv": _short_convolution,
    "Lfm2MoeShortConv": _short_convolution,
}


def forward_of(kind: type) -> Callable[..., Tensor] | None:
    return _FORWARDS.get(kind.__name__) if kind.__module__.startswith("transformers.") else None


def shapes(module: Any) -> Shapes:
    forward = forward_of(type(module))
    channels, _, width = (
        module.conv if forward is _short_convolution else module.conv1d
    ).weight.shape
    found: Shapes = {"conv": (max(width - 1, 1), channels)}
    if forward is _delta_net:
        found["matrix"] = module.num_v_heads, module.head_v_dim, module.head_k_dim
    elif forward is _mamba2:
        found["matrix"] = module.num_heads, module.head_dim, module.ssm_state_size
    return found


def _is_stock(function: Any) -> bool:
    """With `kernels` installed, that wraps some of transformers' functions, or makes modules."""
    home = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    return function is None or home.startswith(("kernels.", "transformers."))


def obstacle(modules: Sequence[Any]) -> str | None:
    """What our ops would leave out of these layers. It is asked at every call."""
    kinds: set[Any] = set(map(type, modules))
    for kind in kinds:
        if not forward_of(kind):
            return f"a {kind.__name__} in place of a recurrent layer"
        home = vars(sys.modules[kind.__module__])
        code = {f"{kind.__name__}.forward": kind.forward} | {x: home.get(x) for x in _REPLACED}
        if name := next((name for name, x in code.items() if not _is_stock(x)), None):
            return f"a recurrent layer with patched code ({name})"
    for module in modules:
        if "forward" in vars(module):
            return f"a recurrent layer with a forward of its own (layer {module.layer_idx})"
        if (name := vars(module).get("activation", "silu")) not in ("silu", "swish"):
            return f"the activation {name!r} in a recurrent layer, and not SiLU"
    return None


@torch.compiler.disable  # a layer may be compiled by itself
def _forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    return _FORWARDS[type(module).__name__](module, *args, **kwargs)


def replacing(modules: Sequence[Any], work: Callable[[], _T]) -> _T:
    """In `work`, these layers run our `forward`."""
    if not modules:
        return work()
    if what := obstacle(modules):
        raise UnsupportedError(
            f"the paged cache cannot serve {what}: undo that, or call flagops.hf.disable(model)"
        )

    def replaced() -> _T:
        for module in modules:
            vars(module)["forward"] = MethodType(_forward, module)
        return work()

    def restore() -> None:
        for module in modules:
            vars(module).pop("forward", None)

    return finishing(replaced, restore)


def recurring(recur: Callable[..., None], work: Callable[[], _T]) -> _T:
    """In `work`, our `forward` calls `recur` with its layer, its `Recurrence` and those tensors."""
    context = copy_context()
    context.run(_RECUR.set, recur)
    return context.run(work)


def on_states(ubatch: Any, layer: int, recurrence: Recurrence, *tensors: Tensor) -> None:
    recurrence(States(partial(ubatch.state, layer)), *tensors)
