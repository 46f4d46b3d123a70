"""Choosing experts by scores that a bias may steer, from the best groups, as DeepSeek does."""

import torch
import triton
import triton.language as tl

from flagops.checks import expected
from flagops.kernels.moe.routing import HUGE, INF
from flagops.runtime.plan import Launch, Launches, Target, power_of_two
from flagops.runtime.spec import FLOATS, INDICES, TensorSpec


@triton.jit
def _finite(x):
    """Only padding and what is already taken are -inf, so that ids are distinct for any input."""
    return tl.where(x > -HUGE, tl.minimum(x, HUGE), -HUGE)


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


@triton.jit(
    do_not_specialize=["num_tokens", "k", "kept_groups"],
    do_not_specialize_on_alignment=["bias_ptr", "padding_ptr"],
)
def _scored_topk_kernel(
    weights_ptr,  # [num_tokens, k] float32, overwritten
    indices_ptr,  # [num_tokens, k], overwritten
    sources_ptr,  # [num_tokens, k] or None, overwritten
    logits_ptr,  # [num_tokens, NUM_GROUPS * GROUP_SIZE]
    bias_ptr,  # [NUM_GROUPS * GROUP_SIZE] or None; it steers the choice, but not the weights
    padding_ptr,  # [num_tokens] bool or None; such a token gets expert -1 and weight 0
    num_tokens,
    k,
    kept_groups,
    scaling,
    weights_strides,
    indices_strides,
    sources_strides,
    logits_strides,
    bias_strides,
    padding_strides,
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
    if bias_ptr is not None:  # otherwise the logits rank alike, and never saturate
        bias = tl.load(bias_ptr + experts * bias_strides[0], real, 0.0).to(tl.float32)
        keys = tl.where(real, _finite(_scores(keys, best, total, SIGMOID) + bias), -INF)
    if NUM_GROUPS > 1:
        keys = _in_best_groups(keys, kept_groups, bias_ptr is not None)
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
    if padding_ptr is not None:
        is_padding = tl.load(padding_ptr + token * padding_strides[0])
        weights, ids = tl.where(is_padding, 0.0, weights), tl.where(is_padding, -1, ids)
    tl.store(weights_ptr + token * weights_strides[0] + ranks * weights_strides[1], weights, mask)
    tl.store(indices_ptr + token * indices_strides[0] + ranks * indices_strides[1], ids, mask)
    if sources_ptr is not None:
        sources_ptr += token * sources_strides[0]
        tl.store(sources_ptr + ranks * sources_strides[1], ranks * num_tokens + token, mask)


def _launch(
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
    sources: TensorSpec | None = None,
) -> Launch:
    tokens, experts = gating_output.expect(FLOATS, "tokens", "experts")
    if num_expert_group < 1 or experts % num_expert_group:
        raise expected("num_expert_group", f"a divisor of {experts}", num_expert_group)
    if not 1 <= topk_group <= num_expert_group:
        raise expected("topk_group", f"1 to {num_expert_group}", topk_group)
    if scoring_func not in ("softmax", "sigmoid"):
        raise expected("scoring_func", "softmax or sigmoid", repr(scoring_func))
    _, k = topk_weights.expect(torch.float32, tokens, "k")
    if not 1 <= k <= (candidates := experts // num_expert_group * topk_group):
        raise topk_weights.error(f"1 to {candidates} experts per token", k)
    topk_indices.expect((*INDICES, torch.uint32), tokens, k)
    if sources:
        sources.expect(INDICES, tokens, k)
    if is_padding:
        is_padding.expect(torch.bool, tokens)
    groups = num_expert_group if topk_group < num_expert_group else 1
    if bias:
        bias.expect(FLOATS, experts)
        if groups == experts > 1:
            raise expected("num_expert_group", "groups of 2 or more, with a bias", groups)
    return Launch(
        _scored_topk_kernel,
        (tokens,),
        work=gating_output.numel * (k + 4),
        num_warps=1,
        weights=topk_weights,
        indices=topk_indices,
        sources=sources,
        logits=gating_output,
        bias=bias,
        padding=is_padding,
        num_tokens=tokens,
        k=k,
        kept_groups=topk_group,
        scaling=routed_scaling_factor,
        SIGMOID=scoring_func == "sigmoid",
        RENORMALISE=renormalize,
        NUM_GROUPS=groups,
        GROUP_SIZE=experts // groups,
        GROUPS=power_of_two(groups),
        MEMBERS=power_of_two(experts // groups),
        RANKS=power_of_two(k),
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
    settings = renormalize, num_expert_group, topk_group, scoring_func, routed_scaling_factor
    yield _launch(target, topk_weights, topk_indices, gating_output, *settings, bias, is_padding)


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
    yield _launch(
        target,
        topk_weights,
        topk_indices,
        gating_output,
        renormalize,
        num_expert_group=1,
        topk_group=1,
        scoring_func="sigmoid",
        routed_scaling_factor=routed_scaling_factor,
        bias=bias,
        is_padding=is_padding,
        sources=token_expert_indices,
    )


def scores_ref(logits: torch.Tensor, scoring_func: str) -> torch.Tensor:
    return logits.float().sigmoid() if scoring_func == "sigmoid" else logits.float().softmax(1)


def _ranked(keys: torch.Tensor) -> torch.Tensor:
    return keys.sort(dim=1, descending=True, stable=True).indices


def in_best_groups_ref(
    keys: torch.Tensor, groups: int, kept: int, by_two: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys, with -inf outside the best groups, and what the groups were ranked by."""
    grouped = keys.unflatten(1, (groups, -1))
    merits = grouped.topk(min(1 + by_two, grouped.shape[2])).values.sum(2)
    dropped = torch.ones_like(merits, dtype=torch.bool).scatter(1, _ranked(merits)[:, :kept], False)
    return grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1), merits


def grouped_topk_ref(
    topk_weights: torch.Tensor,
    topk_indices: torch.Tensor,
    gating_output: torch.Tensor,
    renormalize: bool,
    num_expert_group: int,
    topk_group: int,
    scoring_func: str = "softmax",
    routed_scaling_factor: float = 1.0,
    bias: torch.Tensor | None = None,
    is_padding: torch.Tensor | None = None,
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
    topk_weights: torch.Tensor,
    topk_indices: torch.Tensor,
    token_expert_indices: torch.Tensor,
    gating_output: torch.Tensor,
    renormalize: bool = False,
    bias: torch.Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    is_padding: torch.Tensor | None = None,
) -> None:
    settings = renormalize, 1, 1, "sigmoid", routed_scaling_factor, bias, is_padding
    grouped_topk_ref(topk_weights, topk_indices, gating_output, *settings)
    places = torch.arange(topk_weights.numel(), device=gating_output.device)
    token_expert_indices.copy_(places.view(topk_weights.T.shape).T)
