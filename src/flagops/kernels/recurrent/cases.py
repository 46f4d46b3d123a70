"""Cases for the recurrent layers. States fade slowly here, so that a wrong one shows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flagops.cases import Arguments, Cases, Inputs, Shape, sized, tensors_in, with_sizes_of
from flagops.kernels.recurrent.batch import Addressing, runs

DRAFTS = 3
# By model: the channels of its convolution, and its heads.
QWEN, GRANITE, NEMOTRON = "Qwen3.5-9B", "Granite-4.0-H-Tiny", "Nemotron-H-8B"
CONVOLUTIONS = {
    QWEN: {"channels": 8192, "biased": False},
    GRANITE: {"channels": 3328},
    "LFM2-1.2B": {"channels": 2048, "width": 3, "biased": False, "silu": False},
}
DELTA_NETS = {QWEN: {"heads": 32, "groups": 16, "rows": 128, "dims": 128}}
STATE_SPACES = {
    GRANITE: {"heads": 48, "groups": 1, "rows": 64, "dims": 128},
    NEMOTRON: {"heads": 128, "groups": 8, "rows": 64, "dims": 128},
}


def _addressing(
    inputs: Inputs, tokens: int, sequences: int | None, mode: str, slots_each: int = 1
) -> tuple[int, Arguments]:
    """How many slots are needed, and the arguments from `state_indices` on.

    Without `sequences` each token is one. The mode "awkward" has padding, fresh states and
    destinations, and "drafts" has short sequences with `num_accepted`.
    """
    if sequences is None:
        starts = list(range(tokens + 1))
    elif mode == "drafts":
        starts = [*(t for t in range(tokens) if t % 6 in (0, 3, 4)), tokens]
    elif mode == "awkward" and tokens > 3:
        starts = [0, 1, 3, 3, *(3 + (tokens - 3) * (n + 1) // sequences for n in range(sequences))]
    else:
        starts = [tokens * n // sequences for n in range(sequences + 1 if tokens else 1)]
    count = len(starts) - 1
    slots = count * (2 if mode == "awkward" else slots_each) + 2
    free = (inputs.distinct(slots - 1, slots - 1) + 1).int()
    indices, resumes, destinations, accepted = free[:count], None, None, None
    if mode == "awkward":
        indices[1::4], indices[6::8] = 0, -1
        resumes = inputs.place(torch.arange(count) % 3 != 1)
        destinations = inputs.place(free[count : 2 * count].clone())
    if mode == "drafts":
        accepted = inputs.integers(1, DRAFTS + 1, count, dtype=torch.int32)
        indices = free[: count * slots_each].view(count, slots_each).squeeze(1)
    shared = resumes, destinations, 0 if mode == "awkward" else -1
    if sequences is None:
        return slots, (inputs.place(indices.clone()), *shared)
    ragged = inputs.place(torch.tensor(starts, dtype=torch.int32))
    return slots, (inputs.place(indices.clone()), ragged, *shared, accepted)


def _convolution(
    inputs: Inputs,
    tokens: int,
    channels: int,
    width: int = 4,
    biased: bool = True,
    silu: bool = True,
    sequences: int | None = None,
    mode: str = "plain",
) -> Arguments:
    """An awkward state is float32, and has each channel's inputs together."""
    slots, addressing = _addressing(inputs, tokens, sequences, mode)
    length = width - 1 + (DRAFTS - 1) * (mode == "drafts")
    if mode == "awkward":
        states = inputs.normal(slots, channels, length, dtype=torch.float32)
    else:
        states = inputs.normal(slots, length, channels).mT
    x, weight = inputs.normal(tokens, channels), inputs.normal(channels, width, std=0.5)
    bias = inputs.normal(channels) if biased else None
    return inputs.output(tokens, channels), x, weight, bias, silu, states, *addressing


def _heads(
    inputs: Inputs,
    tokens: int,
    heads: int,
    groups: int,
    rows: int,
    dims: int,
    sequences: int | None = None,
    mode: str = "plain",
) -> Arguments:
    """The output, q, k, v, the steps, their bias, and the states with their addressing."""
    slots, addressing = _addressing(
        inputs, tokens, sequences, mode, DRAFTS if mode == "drafts" else 1
    )
    q, k = (inputs.normal(tokens, groups, dims, std=dims**-0.5) for _ in range(2))
    state_dtype = inputs.dtype if mode == "awkward" else torch.float32
    return (
        *(inputs.output(tokens, heads, rows), q, k, inputs.normal(tokens, heads, rows)),
        *(inputs.normal(tokens, heads), inputs.uniform(-3, 0, heads)),
        *(inputs.normal(slots, heads, rows, dims, dtype=state_dtype), *addressing),
    )


@with_sizes_of(_heads)
def _delta(inputs: Inputs, **shape: Any) -> Arguments:
    out, q, k, v, a, bias, *rest = _heads(inputs, **shape)
    b, log_rates = inputs.normal(*a.shape, std=2), inputs.uniform(-4, 0, *bias.shape)
    return out, q, k, v, a, b, log_rates, bias.to(inputs.dtype), *rest


@with_sizes_of(_heads)
def _mamba(inputs: Inputs, **shape: Any) -> Arguments:
    out, C, B, x, dt, bias, *rest = _heads(inputs, **shape)
    A, D = inputs.uniform(-1, -0.01, *bias.shape), inputs.normal(*bias.shape)
    limits = (0.05, 0.7) if shape.get("mode") == "awkward" else (0.0, None)
    return out, x, dt, A, B, C, D, bias.to(inputs.dtype), *rest, *limits


def _fixed(shape: Shape) -> Shape:
    """A `Model` knows no recurrent layers, so a user's has no shapes for these ops."""
    return sized(shape, lambda model: {})


def _stateful(
    make: Callable[..., Arguments],
    place: int,
    plain: Shape,
    odd: Shape,
    models: dict[str, Any],
    ragged: bool,
) -> Cases:
    """`place` is that of the states among the arguments."""

    def touched(*arguments: Any) -> dict[str, Any]:
        indices, *rest = arguments[place + 1 :]
        rest = rest if ragged else [None, *rest[:3]]
        given = Addressing(indices, *rest[:5])
        slots = [s for run in runs(given) if run.source >= 0 for s in run.destinations if s >= 0]
        return {"states": torch.tensor(slots, dtype=torch.int64, device=indices.device)}

    def traffic(*arguments: Any) -> int:
        states, indices = arguments[place : place + 2]
        activations = sum(x.nbytes for x in tensors_in(arguments[:place]))
        return activations + 2 * len(indices) * states[0].nbytes

    several = {"sequences": 2} if ragged else {}
    accuracy = [
        {"tokens": 37 if ragged else 3, **plain, **several},
        {"tokens": 70 if ragged else 7, **odd, **several, "mode": "awkward"},
        *[{"tokens": 11, **plain, **several, "mode": "drafts"}] * ragged,
    ]
    sizes = [("a prompt of 1024", 1024)] if ragged else [(f"a step of {n}", n) for n in (8, 1, 32)]
    return Cases(
        make=make,
        accuracy=accuracy,
        benchmark={
            f"{model}, {label}": _fixed({"tokens": tokens, **shape, **dict.fromkeys(several, 1)})
            for model, shape in models.items()
            for label, tokens in sizes
        },
        ranges={"tokens": range(70), "sequences": range(1, 5)} if ragged else {"tokens": range(6)},
        touched=touched,
        traffic=traffic,
        # Others round what goes into a state to the inputs' dtype.
        canonical=lambda *x: {"states": x[place][touched(*x)["states"]].to(x[0].dtype)},
    )


_CHANNELS = {"channels": 96}, {"channels": 601, "width": 3, "biased": False, "silu": False}
_HEADS = (
    {"heads": 4, "groups": 2, "rows": 16, "dims": 16},
    {"heads": 3, "groups": 1, "rows": 40, "dims": 24},
)
causal_conv1d_fn = _stateful(_convolution, 5, *_CHANNELS, CONVOLUTIONS, True)
causal_conv1d_update = _stateful(_convolution, 5, *_CHANNELS, CONVOLUTIONS, False)
chunk_gated_delta_rule = _stateful(_delta, 8, *_HEADS, DELTA_NETS, True)
fused_recurrent_gated_delta_rule = _stateful(_delta, 8, *_HEADS, DELTA_NETS, False)
mamba_chunk_scan_combined_varlen = _stateful(_mamba, 8, *_HEADS, STATE_SPACES, True)
selective_state_update = _stateful(_mamba, 8, *_HEADS, STATE_SPACES, False)


def _gated_norm(
    inputs: Inputs,
    tokens: int,
    hidden: int,
    heads: int = 0,
    group_size: int = 0,
    weighted: bool = True,
    sigmoid: bool = False,
) -> Arguments:
    """With `heads` it is a delta net's, whose gate comes last."""
    shape = (tokens, heads, hidden) if heads else (tokens, hidden)
    x, z = inputs.normal(*shape), inputs.normal(*shape, std=2)
    weight: Tensor | None = inputs.normal(hidden) if weighted else None
    return inputs.output(*shape), x, z, weight, 1e-5, group_size, bool(heads), sigmoid


rms_norm_gated = Cases(
    make=_gated_norm,
    accuracy=[
        {"tokens": 3, "heads": 4, "hidden": 16},
        {"tokens": 2, "hidden": 4102, "group_size": 2051, "weighted": False, "sigmoid": True},
    ],
    benchmark={
        f"{model}, {tokens} {'token' if tokens == 1 else 'tokens'}": _fixed(
            {"tokens": tokens, **shape}
        )
        for model, shape in {
            QWEN: {"heads": 32, "hidden": 128},
            GRANITE: {"hidden": 3072},
            NEMOTRON: {"hidden": 8192, "group_size": 1024},
        }.items()
        for tokens in (8, 1024)
    },
    ranges={"tokens": range(6), "hidden": range(17, 64)},
)
