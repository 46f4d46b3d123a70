"""Cases for expert routing."""

from typing import Any

import torch
from torch import Tensor

from flagops.cases import Arguments, Cases, Inputs, Model, Shape, at_sizes
from flagops.kernels.moe.routing import in_best_groups_ref, scores_ref

_DEEPSEEK = {"DeepSeek-V3": (32, 1, 4096)}


def has_experts(model: Model) -> bool:
    return model.experts > 0


def _router(model: Model) -> Shape:
    return {"experts": model.experts, "k": model.top_k}


def _route(
    inputs: Inputs,
    tokens: int,
    experts: int,
    k: int,
    renormalize: bool = False,
    padding: bool = False,
) -> Arguments:
    dtypes = (torch.float32, torch.int64 if renormalize else torch.int32, torch.int32)
    outputs = (inputs.output(tokens, k, dtype=dtype) for dtype in dtypes)
    arguments = *outputs, inputs.normal(tokens, experts, std=2), renormalize
    return (*arguments, inputs.place(torch.arange(tokens) % 3 == 1)) if padding else arguments


def _open_routes(
    weights: Tensor,
    ids: Any,
    sources: Any,
    logits: Tensor,
    renormalize: bool = False,
    is_padding: Any = None,
    *,
    ties: bool,
) -> dict[str, Tensor]:
    """Others rank the rounded probabilities, and route uninitialised rows anywhere."""
    if not ties:
        return {}
    best = logits.float().softmax(1).sort(descending=True).values[:, : weights.shape[1] + 1]
    tied = (best[:, 1:] >= best[:, :-1] * (1 - 1e-6)).any(1, keepdim=True)
    garbage = ~logits.isfinite().all(1, keepdim=True)
    if is_padding is not None:  # its weights are never used
        garbage = garbage | is_padding[:, None]
        return {"topk_weights": garbage, "topk_indices": (garbage | tied) & ~is_padding[:, None]}
    return {"topk_weights": garbage, "topk_indices": garbage | tied}


topk_softmax = Cases(
    make=_route,
    accuracy=[
        {"tokens": 5, "experts": 128, "k": 8},
        {"tokens": 19, "experts": 60, "k": 6, "renormalize": True},
        {"tokens": 7, "experts": 8, "k": 2, "padding": True},
    ],
    benchmark=at_sizes(_router, {"Qwen3-30B-A3B": (32, 1, 4096)}, needs=has_experts),
    ranges={"tokens": range(12), "k": range(5, 9)},
    undecided=_open_routes,
)


def _grouped(
    inputs: Inputs,
    tokens: int,
    experts: int,
    k: int,
    groups: int = 1,
    kept: int = 1,
    scoring: str = "sigmoid",
    biased: bool = True,
    renormalize: bool = True,
    padding: bool = False,
) -> Arguments:
    weights, ids = (inputs.output(tokens, k, dtype=x) for x in (torch.float32, torch.int32))
    return (
        *(weights, ids, inputs.normal(tokens, experts, std=2)),
        *(renormalize, groups, kept, scoring, 2.5),
        inputs.normal(experts, std=0.1, dtype=torch.float32) if biased else None,
        inputs.place(torch.arange(tokens) % 3 == 1) if padding else None,
    )


def _open_grouped(
    weights: Tensor,
    ids: Any,
    logits: Tensor,
    renormalize: bool,
    groups: int,
    kept: int,
    scoring: str = "softmax",
    scaling: float = 1.0,
    bias: Any = None,
    is_padding: Any = None,
    *,
    ties: bool,
) -> dict[str, Tensor]:
    """Rows with scores so close that rounding may reorder them. Others score in their dtype."""
    if bias is None and not ties:
        return {}
    scores = scores_ref(logits, scoring)
    margin = 4 * torch.finfo(logits.dtype if ties else torch.float32).eps
    keys = scores if bias is None else scores + bias
    margins = margin * keys.abs().amax(1, keepdim=True)
    keys, merits = in_best_groups_ref(keys, groups, kept, bias is not None)
    best = keys.sort(descending=True).values[:, : weights.shape[1] + 1]
    edge = merits.sort(descending=True).values[:, kept - 1 : kept + 1]
    rows = (torch.cat([best.diff(), edge.diff()], 1) >= -margins).any(1, keepdim=True)
    rows |= ~logits.isfinite().all(1, keepdim=True)
    if is_padding is None:
        return {"topk_weights": rows, "topk_indices": rows}
    padding = is_padding[:, None]  # others may leave its weights, which are never used
    return {"topk_weights": rows | (padding & ties), "topk_indices": rows & ~padding}


def _by_id(weights: Tensor, ids: Tensor, logits: Tensor, *_: Any) -> dict[str, Tensor]:
    """vLLM leaves a token's experts in any order, and may score in the logits' dtype."""
    ids, order = ids.long().sort(dim=1)
    return {"topk_weights": weights.gather(1, order).to(logits.dtype), "topk_indices": ids}


grouped_topk = Cases(
    make=_grouped,
    accuracy=[
        {"tokens": 5, "experts": 256, "k": 8, "groups": 8, "kept": 4},
        {"tokens": 7, "experts": 60, "k": 6, "groups": 3, "kept": 2, "scoring": "softmax"}
        | {"biased": False, "renormalize": False, "padding": True},
    ],
    benchmark=at_sizes(
        lambda model: {**_router(model), "groups": model.expert_groups, "kept": model.kept_groups},
        _DEEPSEEK,
        needs=has_experts,
    ),
    ranges={"tokens": range(12), "k": range(5, 8), "kept": range(1, 8)},
    undecided=_open_grouped,
    streams=False,
    canonical=_by_id,
)


def _sigmoid(
    inputs: Inputs, tokens: int, experts: int, k: int, biased: bool = True, padding: bool = False
) -> Arguments:
    """With a bias, the weights are renormalised too."""
    weights, ids, logits, *_, scaling, bias, is_padding = _grouped(
        inputs, tokens, experts, k, biased=biased, padding=padding
    )
    sources = inputs.output(tokens, k, dtype=torch.int32)
    return weights, ids, sources, logits, biased, bias, scaling, is_padding


def _open_sigmoid(
    weights: Tensor, ids: Any, sources: Any, logits: Tensor, *rest: Any, ties: bool
) -> dict[str, Tensor]:
    renormalize, bias, scaling, is_padding = rest
    settings = renormalize, 1, 1, "sigmoid", scaling, bias, is_padding
    return _open_grouped(weights, ids, logits.float(), *settings, ties=ties)


topk_sigmoid = Cases(
    make=_sigmoid,
    accuracy=[
        {"tokens": 5, "experts": 256, "k": 8},
        {"tokens": 7, "experts": 60, "k": 3, "biased": False, "padding": True},
    ],
    benchmark=at_sizes(_router, _DEEPSEEK, "without groups", needs=has_experts),
    ranges={"tokens": range(12), "k": range(5, 8)},
    undecided=_open_sigmoid,
    streams=False,
)


def _expert_map(inputs: Inputs, experts: int) -> Tensor:
    """This rank holds every other expert."""
    ids = torch.arange(experts, dtype=torch.int32)
    return inputs.place((ids // 2).masked_fill(ids % 2 == 0, -1))


def _sum(inputs: Inputs, tokens: int, k: int, hidden: int, mapped: bool = False) -> Arguments:
    arguments = inputs.normal(tokens, k, hidden), inputs.output(tokens, hidden)
    if not mapped:
        return arguments
    return *arguments, inputs.integers(-1, 9, tokens, k, dtype=torch.int32), _expert_map(inputs, 8)


moe_sum = Cases(
    make=_sum,
    accuracy=[
        {"tokens": 3, "k": 2, "hidden": 576},
        {"tokens": 2, "k": 7, "hidden": 5003},
        {"tokens": 5, "k": 4, "hidden": 576, "mapped": True},
    ],
    benchmark=at_sizes(
        lambda model: {"k": model.top_k, "hidden": model.hidden},
        {"DeepSeek-V3": (32, 1, 512)},
        needs=has_experts,
    ),
    ranges={"tokens": range(6), "hidden": range(2, 9000)},
)


def _align(
    inputs: Inputs,
    tokens: int,
    experts: int,
    k: int,
    block_size: int = 16,
    strays: int = 0,
    mapped: bool = False,
) -> Arguments:
    """With `strays`, so many ids on either side name no expert."""
    capacity = tokens * k + experts * (block_size - 1)
    sizes = (capacity, -(-capacity // block_size), 1)
    ids = inputs.integers(-strays, experts + strays, tokens, k, dtype=torch.int32)
    outputs = [inputs.output(size, dtype=torch.int32) for size in sizes]
    return ids, experts, block_size, *outputs, *([_expert_map(inputs, experts)] if mapped else ())


def _by_expert(
    ids: Tensor,
    experts: int,
    block_size: int,
    places: Tensor,
    owners: Tensor,
    total: Tensor,
    *_: Any,
) -> dict[str, Tensor]:
    """An expert's tokens come in any order, and nothing reads past `total`."""
    at = torch.arange(max(len(places), len(owners)), device=places.device)
    owners = owners.masked_fill(at[: len(owners)] * block_size >= total, -1)
    at = at[: len(places)]
    places, order = places.clamp(max=ids.numel()).masked_fill(at >= total, ids.numel()).sort()
    # `places` may be longer than `owners` has blocks for.
    owner = torch.nn.functional.pad(owners, (0, 1))[(at // block_size).clamp(max=len(owners))]
    by_owner = owner.masked_fill(at >= total, experts)[order].argsort(stable=True)
    return {"sorted_token_ids": places[by_owner], "experts_ids": owners}


moe_align_block_size = Cases(
    make=_align,
    accuracy=[
        {"tokens": 9, "experts": 8, "k": 2},
        {"tokens": 700, "experts": 60, "k": 6, "block_size": 48, "strays": 3},
        {"tokens": 40, "experts": 8, "k": 2, "strays": 1, "mapped": True},
    ],
    benchmark=at_sizes(
        lambda model: {**_router(model), "block_size": 64}, _DEEPSEEK, needs=has_experts
    ),
    ranges={
        "tokens": range(200),
        "experts": range(5, 9),
        "k": (2, 3),
        "block_size": (2, 16),
        "strays": (0, 2),
    },
    exact=True,
    streams=False,
    canonical=_by_expert,
)
