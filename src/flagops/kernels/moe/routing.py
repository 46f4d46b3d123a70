"""Choosing each token's experts.

Either by softmax alone or, as DeepSeek does, by scores that a bias may steer, from the best groups.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flagops.checks import expected
from flagops.kernels.common import INF, as_vector, element, rows_for_wide_loads
from flagops.runtime.plan import Launch, Launches, Target, ceil_div, power_of_two
from flagops.runtime.spec import FLOATS, INDICES, TensorSpec

HUGE = tl.constexpr(1.5e38)  # twice this is finite
_TAKEN = tl.constexpr(-0x7F800000)  # -inf, flipped


class _Routes(NamedTuple):
    """The tensors that every router takes."""

    weights: TensorSpec
    indices: TensorSpec
    sources: TensorSpec | None
    logits: TensorSpec
    is_padding: TensorSpec | None

    def arguments(self, candidates: int) -> dict[str, Any]:
        """For a launch that chooses among so many experts. The logits are checked already."""
        tokens = self.logits.shape[0]
        _, k = self.weights.expect(torch.float32, tokens, "k")
        if not 1 <= k <= candidates:
            raise self.weights.error(f"1 to {candidates} experts per token", k)
        self.indices.expect((*INDICES, torch.uint32), tokens, k)
        if self.sources:
            self.sources.expect(INDICES, tokens, k)
        if self.is_padding:
            self.is_padding.expect(torch.bool, tokens)
        sizes = {"num_tokens": tokens, "k": k, "RANKS": power_of_two(k), "num_warps": 1}
        return self._asdict() | {"is_padding": as_vector(self.is_padding), **sizes}


@triton.jit
def _finite(x):
    """Only padding and what is already taken are -inf, so that ids are distinct for any input."""
    return tl.where(x > -HUGE, tl.minimum(x, HUGE), -HUGE)


@triton.jit
def _flipped(bits):
    """A float's bits as an integer of like order, and back. Warps reduce integers faster."""
    return tl.where(bits < 0, -(2**31) - bits, bits)


@triton.jit(do_not_specialize=["num_tokens"])
def _topk_softmax_kernel(
    weights_ptr,  # [num_tokens, k] float32, overwritten
    indices_ptr,  # [num_tokens, k], overwritten
    sources_ptr,  # [num_tokens, k], overwritten
    logits_ptr,  # [num_tokens, NUM_EXPERTS]
    is_padding,  # a Vector [num_tokens] bool, or None; such a token gets expert -1
    num_tokens,
    k,
    weights_strides,
    indices_strides,
    sources_strides,
    logits_strides,
    RENORMALISE: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
):
    """One program covers TOKENS tokens."""
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    experts, ranks = tl.arange(0, EXPERTS)[None, :], tl.arange(0, RANKS)[None, :]
    at = tokens * logits_strides[0] + experts.to(tl.int64) * logits_strides[1]
    x = tl.load(logits_ptr + at, (tokens < num_tokens) & (experts < NUM_EXPERTS), 0.0)
    x = tl.where(experts < NUM_EXPERTS, _finite(x.to(tl.float32)), -INF)
    keys = _flipped(x.to(tl.int32, bitcast=True))
    best = _flipped(tl.max(keys, 1)).to(tl.float32, bitcast=True)[:, None]
    if not RENORMALISE:
        total = tl.sum(tl.exp(x - best), 1)[:, None]
    chosen, ids = tl.full((TOKENS, RANKS), _TAKEN, tl.int32), tl.zeros((TOKENS, RANKS), tl.int32)
    for rank in range(k):
        top = tl.max(keys, 1)[:, None]
        expert = tl.min(tl.where(keys == top, experts, EXPERTS), 1)[:, None]
        chosen, ids = tl.where(ranks == rank, top, chosen), tl.where(ranks == rank, expert, ids)
        keys = tl.where(experts == expert, _TAKEN, keys)
    weights = tl.exp(_flipped(chosen).to(tl.float32, bitcast=True) - best)
    if RENORMALISE:
        total = tl.sum(weights, 1)[:, None]
    mask = (tokens < num_tokens) & (ranks < k)
    if is_padding is not None:
        ids = tl.where(tl.load(element(is_padding, tokens), tokens < num_tokens), -1, ids)
    weights /= total
    tl.store(weights_ptr + tokens * weights_strides[0] + ranks * weights_strides[1], weights, mask)
    tl.store(indices_ptr + tokens * indices_strides[0] + ranks * indices_strides[1], ids, mask)
    sources = ranks * num_tokens + tokens.to(tl.int32)
    tl.store(sources_ptr + tokens * sources_strides[0] + ranks * sources_strides[1], sources, mask)


def topk_softmax(
    target: Target,
    topk_weights: TensorSpec,
    topk_indices: TensorSpec,
    token_expert_indices: TensorSpec,
    gating_output: TensorSpec,
    renormalize: bool,
    is_padding: TensorSpec | None = None,
) -> Launches:
    tokens, experts = gating_output.expect(FLOATS, "tokens", "experts")
    routes = _Routes(topk_weights, topk_indices, token_expert_indices, gating_output, is_padding)
    shared, padded = routes.arguments(experts), power_of_two(experts)
    row_bytes = padded * gating_output.dtype.itemsize
    rows = rows_for_wide_loads(target, 1 if target.gpu_tiles else 4, row_bytes)
    yield Launch(
        _topk_softmax_kernel,
        (ceil_div(tokens, rows),),
        work=gating_output.numel * (shared["k"] + 2),
        RENORMALISE=renormalize,
        NUM_EXPERTS=experts,
        TOKENS=rows,
        EXPERTS=padded,
        **shared,
    )


def topk_softmax_ref(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    is_padding: Tensor | None = None,
) -> None:
    (tokens, k), x = topk_weights.shape, gating_output.float()
    ids = x.sort(dim=1, descending=True, stable=True).indices[:, :k]
    weights = x.softmax(1).gather(1, ids)
    topk_weights.copy_(weights / weights.sum(1, keepdim=True) if renormalize else weights)
    topk_indices.copy_(ids if is_padding is None else ids.masked_fill(is_padding[:, None], -1))
    token_expert_indices.copy_(torch.arange(k * tokens, device=x.device).view(k, tokens).T)


@triton.jit
def _first_best(keys):
    lanes = tl.arange(0, keys.shape[0])
    return tl.min(tl.where(keys == tl.max(keys), lanes, keys.shape[0]))


@triton.jit
def _in_best_groups(keys, count, BY_TWO: tl.constexpr):
    """[groups, members] keys, with -inf outside `count` groups, ranked by their best one or two."""
    groups, members = tl.arange(0, keys.shape[0]), tl.arange(0, keys.shape[1])[None, :]
    merits = tl.max(keys, 1)
    if BY_TWO:
        first = tl.min(tl.where(keys == merits[:, None], members, keys.shape[1]), 1)
        merits += tl.max(tl.where(members == first[:, None], -INF, keys), 1)
    for _ in range(count):
        merits = tl.where(groups == _first_best(merits), -INF, merits)
    return tl.where((merits == -INF)[:, None], keys, -INF)


@triton.jit
def _scores(x, best, total, SIGMOID: tl.constexpr):
    return 1 / (1 + tl.exp(-x)) if SIGMOID else tl.exp(x - best) / total


@triton.jit(do_not_specialize=["num_tokens", "k", "kept_groups"])
def _scored_topk_kernel(
    weights_ptr,  # [num_tokens, k] float32, overwritten
    indices_ptr,  # [num_tokens, k], overwritten
    sources_ptr,  # [num_tokens, k] or None, overwritten
    logits_ptr,  # [num_tokens, NUM_GROUPS * GROUP_SIZE]
    biases,  # a Vector of the experts, or None; they steer the choice, but not the weights
    is_padding,  # a Vector [num_tokens] bool, or None; such a token gets expert -1 and weight 0
    num_tokens,
    k,
    kept_groups,
    scaling,
    weights_strides,
    indices_strides,
    sources_strides,
    logits_strides,
    SIGMOID: tl.constexpr,
    RENORMALISE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    RANKS: tl.constexpr,
):
    """One program covers one token."""
    token = tl.program_id(0).to(tl.int64)
    logits_ptr += token * logits_strides[0]
    groups, members = tl.arange(0, GROUPS)[:, None], tl.arange(0, MEMBERS)[None, :]
    experts = groups.to(tl.int64) * GROUP_SIZE + members
    real = (groups < NUM_GROUPS) & (members < GROUP_SIZE)
    x = tl.load(logits_ptr + experts * logits_strides[1], real, 0.0).to(tl.float32)
    keys, best, total = tl.where(real, _finite(x), -INF), 0.0, 1.0
    if not SIGMOID:
        best = tl.max(keys)
        total = tl.sum(tl.exp(keys - best))
    if biases is not None:  # otherwise the logits rank alike, and never saturate
        bias = tl.load(element(biases, experts), real, 0.0).to(tl.float32)
        keys = tl.where(real, _finite(_scores(keys, best, total, SIGMOID) + bias), -INF)
    if NUM_GROUPS > 1:
        keys = _in_best_groups(keys, kept_groups, biases is not None)
    left, lanes = tl.reshape(keys, (GROUPS * MEMBERS,)), tl.arange(0, GROUPS * MEMBERS)
    ranks, ids = tl.arange(0, RANKS).to(tl.int64), tl.zeros((RANKS,), tl.int32)
    for rank in range(k):
        lane = _first_best(left)
        ids = tl.where(ranks == rank, lane // MEMBERS * GROUP_SIZE + lane % MEMBERS, ids)
        left = tl.where(lanes == lane, -INF, left)
    mask = ranks < k
    chosen = tl.load(logits_ptr + ids.to(tl.int64) * logits_strides[1], mask, 0.0).to(tl.float32)
    weights = tl.where(mask, _scores(_finite(chosen), best, total, SIGMOID), 0.0)
    if RENORMALISE:
        total = tl.sum(weights)
        weights /= tl.where(total > 0, total, 1.0)
    weights *= scaling
    if is_padding is not None:
        is_unused = tl.load(element(is_padding, token))
        weights, ids = tl.where(is_unused, 0.0, weights), tl.where(is_unused, -1, ids)
    tl.store(weights_ptr + token * weights_strides[0] + ranks * weights_strides[1], weights, mask)
    tl.store(indices_ptr + token * indices_strides[0] + ranks * indices_strides[1], ids, mask)
    if sources_ptr is not None:
        sources_ptr += token * sources_strides[0]
        tl.store(sources_ptr + ranks * sources_strides[1], ranks * num_tokens + token, mask)


def _scored_topk(
    routes: _Routes,
    renormalize: bool,
    num_expert_group: int,
    topk_group: int,
    scoring_func: str,
    scaling: float,
    bias: TensorSpec | None,
) -> Launch:
    tokens, experts = routes.logits.expect(FLOATS, "tokens", "experts")
    if num_expert_group < 1 or experts % num_expert_group:
        raise expected("num_expert_group", f"a divisor of {experts}", num_expert_group)
    if not 1 <= topk_group <= num_expert_group:
        raise expected("topk_group", f"1 to {num_expert_group}", topk_group)
    if scoring_func not in ("softmax", "sigmoid"):
        raise expected("scoring_func", "softmax or sigmoid", repr(scoring_func))
    shared = routes.arguments(experts // num_expert_group * topk_group)
    groups = num_expert_group if topk_group < num_expert_group else 1
    if bias:
        bias.expect(FLOATS, experts)
        if groups == experts > 1:
            raise expected("num_expert_group", "groups of 2 or more, with a bias", groups)
    return Launch(
        _scored_topk_kernel,
        (tokens,),
        work=routes.logits.numel * (shared["k"] + 4),
        biases=as_vector(bias),
        kept_groups=topk_group,
        scaling=scaling,
        SIGMOID=scoring_func == "sigmoid",
        RENORMALISE=renormalize,
        NUM_GROUPS=groups,
        GROUP_SIZE=experts // groups,
        GROUPS=power_of_two(groups),
        MEMBERS=power_of_two(experts // groups),
        **shared,
    )


def grouped_topk(
    target: Target,
    topk_weights: TensorSpec,
    topk_indices: TensorSpec,
    gating_output: TensorSpec,
    renormalize: bool,
    num_expert_group: int,
    topk_group: int,
    scoring_func: str,
    routed_scaling_factor: float,
    bias: TensorSpec | None,
    is_padding: TensorSpec | None,
) -> Launches:
    routes = _Routes(topk_weights, topk_indices, None, gating_output, is_padding)
    settings = renormalize, num_expert_group, topk_group, scoring_func, routed_scaling_factor
    yield _scored_topk(routes, *settings, bias)


def topk_sigmoid(
    target: Target,
    topk_weights: TensorSpec,
    topk_indices: TensorSpec,
    token_expert_indices: TensorSpec,
    gating_output: TensorSpec,
    renormalize: bool,
    bias: TensorSpec | None,
    routed_scaling_factor: float,
    is_padding: TensorSpec | None,
) -> Launches:
    routes = _Routes(topk_weights, topk_indices, token_expert_indices, gating_output, is_padding)
    yield _scored_topk(routes, renormalize, 1, 1, "sigmoid", routed_scaling_factor, bias)


def scores_ref(logits: Tensor, scoring_func: str) -> Tensor:
    return logits.float().sigmoid() if scoring_func == "sigmoid" else logits.float().softmax(1)


def _ranked(keys: Tensor) -> Tensor:
    return keys.sort(dim=1, descending=True, stable=True).indices


def in_best_groups_ref(keys: Tensor, groups: int, kept: int, by_two: bool) -> tuple[Tensor, Tensor]:
    """The keys, with -inf outside the best groups, and what the groups were ranked by."""
    grouped = keys.unflatten(1, (groups, -1))
    merits = grouped.topk(min(1 + by_two, grouped.shape[2])).values.sum(2)
    dropped = torch.ones_like(merits, dtype=torch.bool).scatter(1, _ranked(merits)[:, :kept], False)
    return grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1), merits


def grouped_topk_ref(
    topk_weights: Tensor,
    topk_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool,
    num_expert_group: int,
    topk_group: int,
    scoring_func: str = "softmax",
    routed_scaling_factor: float = 1.0,
    bias: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> None:
    scores = scores_ref(gating_output, scoring_func)
    keys = gating_output.float() if bias is None else scores + bias
    keys, _ = in_best_groups_ref(keys, num_expert_group, topk_group, bias is not None)
    ids = _ranked(keys)[:, : topk_weights.shape[1]]
    weights = scores.gather(1, ids)
    if renormalize:
        total = weights.sum(1, keepdim=True)
        weights = weights / total.where(total > 0, 1)
    if is_padding is not None:
        padding = is_padding[:, None]
        weights, ids = weights.masked_fill(padding, 0), ids.masked_fill(padding, -1)
    topk_weights.copy_(weights * routed_scaling_factor)
    topk_indices.copy_(ids)


def topk_sigmoid_ref(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    bias: Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    is_padding: Tensor | None = None,
) -> None:
    settings = renormalize, 1, 1, "sigmoid", routed_scaling_factor, bias, is_padding
    grouped_topk_ref(topk_weights, topk_indices, gating_output, *settings)
    places = torch.arange(topk_weights.numel(), device=gating_output.device)
    token_expert_indices.copy_(places.view(topk_weights.T.shape).T)
