"""The gated delta rule and Mamba2's scan: their gates, and references that go token by token."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from flagops.checks import expected
from flagops.kernels.common import Vector, check_not_negative, strided
from flagops.kernels.recurrent.batch import Addressing, runs
from flagops.kernels.recurrent.scan import L2_EPSILON, DeltaGates, MambaGates, check_heads, scan
from flagops.runtime.plan import Launches, Target
from flagops.runtime.spec import FLOATS, TensorSpec


def _by_head(x: TensorSpec, heads: int) -> Vector:
    x.expect(FLOATS, heads)
    return Vector(x, x.strides[0])


def _scan_ref(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    states: Tensor,
    log_decays: Tensor,
    strengths: Tensor,
    skips: Tensor | None,
    given: Addressing,
) -> None:
    """Mamba2's with `skips`, and otherwise the delta rule."""
    q, k = (x.float().repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    v = v.float()
    for run in runs(given):
        if run.source < 0:
            out[run.tokens.start : run.tokens.stop] = 0
            continue
        state = states[run.source].float()
        state = state if run.resumes else torch.zeros_like(state)
        for place, t in enumerate(run.tokens):
            state = state * log_decays[t, :, None, None].exp()
            missing = v[t] - (state * k[t, :, None]).sum(-1) if skips is None else v[t]
            state = state + (strengths[t, :, None] * missing)[..., None] * k[t, :, None]
            result = (state * q[t, :, None]).sum(-1)
            out[t] = result if skips is None else result + skips.float()[:, None] * v[t]
            if given.num_accepted is not None:
                if (slot := run.destinations[place]) < 0:
                    out[t + 1 : run.tokens.stop] = 0
                    break
                states[slot] = state
                state = states[slot].float()
        if given.num_accepted is None and run.destinations[0] >= 0:
            states[run.destinations[0]] = state


def chunk_gated_delta_rule(
    target: Target,
    out: TensorSpec,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    a: TensorSpec,
    b: TensorSpec,
    A_log: TensorSpec,
    dt_bias: TensorSpec,
    states: TensorSpec,
    state_indices: TensorSpec,
    query_starts: TensorSpec | None,
    has_initial_state: TensorSpec | None,
    dst_indices: TensorSpec | None,
    null_index: int,
    num_accepted: TensorSpec | None,
) -> Launches:
    tokens, heads = check_heads(out, q, k, v)
    a.expect(FLOATS, tokens, heads)
    b.expect(FLOATS, tokens, heads)
    gates = DeltaGates(strided(a), _by_head(dt_bias, heads), _by_head(A_log, heads), strided(b))
    given = Addressing(
        state_indices, query_starts, has_initial_state, dst_indices, null_index, num_accepted
    )
    yield from scan(target, out, q, k, v, states, gates, given)


def chunk_gated_delta_rule_ref(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    state_indices: Tensor,
    query_starts: Tensor | None,
    has_initial_state: Tensor | None = None,
    dst_indices: Tensor | None = None,
    null_index: int = -1,
    num_accepted: Tensor | None = None,
) -> None:
    q, k = (x.float() for x in (q, k))
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPSILON.value) for x in (q, k))
    log_decays = -A_log.float().exp() * softplus(a.float() + dt_bias.float())
    given = Addressing(
        state_indices, query_starts, has_initial_state, dst_indices, null_index, num_accepted
    )
    q = q * q.shape[-1] ** -0.5
    _scan_ref(out, q, k, v, states, log_decays, b.float().sigmoid(), None, given)


def fused_recurrent_gated_delta_rule(
    target: Target,
    out: TensorSpec,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    a: TensorSpec,
    b: TensorSpec,
    A_log: TensorSpec,
    dt_bias: TensorSpec,
    states: TensorSpec,
    state_indices: TensorSpec,
    has_initial_state: TensorSpec | None,
    dst_indices: TensorSpec | None,
    null_index: int,
) -> Launches:
    yield from chunk_gated_delta_rule(
        target, out, q, k, v, a, b, A_log, dt_bias, states,
        state_indices, None, has_initial_state, dst_indices, null_index, None,
    )  # fmt: skip


def fused_recurrent_gated_delta_rule_ref(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    state_indices: Tensor,
    has_initial_state: Tensor | None = None,
    dst_indices: Tensor | None = None,
    null_index: int = -1,
) -> None:
    chunk_gated_delta_rule_ref(
        out, q, k, v, a, b, A_log, dt_bias, states,
        state_indices, None, has_initial_state, dst_indices, null_index, None,
    )  # fmt: skip


def mamba_chunk_scan_combined_varlen(
    target: Target,
    out: TensorSpec,
    x: TensorSpec,
    dt: TensorSpec,
    A: TensorSpec,
    B: TensorSpec,
    C: TensorSpec,
    D: TensorSpec,
    dt_bias: TensorSpec,
    states: TensorSpec,
    state_indices: TensorSpec,
    query_starts: TensorSpec | None,
    has_initial_state: TensorSpec | None,
    dst_indices: TensorSpec | None,
    null_index: int,
    num_accepted: TensorSpec | None,
    dt_min: float,
    dt_max: float | None,
) -> Launches:
    tokens, heads = check_heads(out, C, B, x)
    dt.expect(FLOATS, tokens, heads)
    check_not_negative("dt_min", dt_min)
    if not (high := math.inf if dt_max is None else dt_max) >= dt_min:
        raise expected("dt_max", f"{dt_min} or more", dt_max)
    bias, rates, skips = (_by_head(vector, heads) for vector in (dt_bias, A, D))
    gates = MambaGates(strided(dt), bias, rates, skips, dt_min, high)
    given = Addressing(
        state_indices, query_starts, has_initial_state, dst_indices, null_index, num_accepted
    )
    yield from scan(target, out, C, B, x, states, gates, given)


def mamba_chunk_scan_combined_varlen_ref(
    out: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    state_indices: Tensor,
    query_starts: Tensor | None,
    has_initial_state: Tensor | None = None,
    dst_indices: Tensor | None = None,
    null_index: int = -1,
    num_accepted: Tensor | None = None,
    dt_min: float = 0.0,
    dt_max: float | None = None,
) -> None:
    steps = softplus(dt.float() + dt_bias.float()).clamp(dt_min, dt_max)
    given = Addressing(
        state_indices, query_starts, has_initial_state, dst_indices, null_index, num_accepted
    )
    _scan_ref(out, C, B, x, states, A.float() * steps, steps, D, given)


def selective_state_update(
    target: Target,
    out: TensorSpec,
    x: TensorSpec,
    dt: TensorSpec,
    A: TensorSpec,
    B: TensorSpec,
    C: TensorSpec,
    D: TensorSpec,
    dt_bias: TensorSpec,
    states: TensorSpec,
    state_indices: TensorSpec,
    has_initial_state: TensorSpec | None,
    dst_indices: TensorSpec | None,
    null_index: int,
    dt_min: float,
    dt_max: float | None,
) -> Launches:
    yield from mamba_chunk_scan_combined_varlen(
        target, out, x, dt, A, B, C, D, dt_bias, states,
        state_indices, None, has_initial_state, dst_indices, null_index, None, dt_min, dt_max,
    )  # fmt: skip


def selective_state_update_ref(
    out: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    state_indices: Tensor,
    has_initial_state: Tensor | None = None,
    dst_indices: Tensor | None = None,
    null_index: int = -1,
    dt_min: float = 0.0,
    dt_max: float | None = None,
) -> None:
    mamba_chunk_scan_combined_varlen_ref(
        out, x, dt, A, B, C, D, dt_bias, states,
        state_indices, None, has_initial_state, dst_indices, null_index, None, dt_min, dt_max,
    )  # fmt: skip
