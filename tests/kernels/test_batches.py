"""What must not depend on the batch: a row's bits, and the kernels that a worker has compiled."""

import itertools
from typing import Any, NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from calling import binary_key

from flagops import ops
from flagops.bench.ops.accuracy import duplicate, same_memory
from flagops.cases import Inputs
from flagops.lowering import triton_api
from flagops.lowering.triton_gpu import OfflineKernel, Pointer
from flagops.lowering.tuples import varying
from flagops.registry import OPS
from flagops.runtime import settings
from flagops.runtime.plan import Launch, Target

PATCHING = [name for name, op in OPS.items() if op.targets]
INVARIANT = [name for name, op in OPS.items() if op.batch_invariant]
ROWS = 37  # no other axis of a case has this size
CUTS = (0, 1, 3, 19, 20, ROWS)
# Rows that stand alone: no drafts that follow other rows, and a block for each.
INDEPENDENT = {"apply_packed_penalties": {"drafts": 0}, "convert_fp8": {"tokens": 16 * ROWS}}
INDEPENDENT |= {name: {"block_size": 1} for name in ("copy_blocks", "swap_blocks")}
TABLES = {"block_table", "block_mapping", "prompt_tokens", "output_tokens", "topk_ids"}


def binaries(op, arguments):
    steps, _ = op.runner.launches(arguments, Target("sm_90", True, 132))
    return {binary_key(step) for step in steps if isinstance(step, Launch)}


def rows(value, first, end):
    if isinstance(value, torch.Tensor) and ROWS in value.shape:
        return value.narrow(value.shape.index(ROWS), first, end - first)
    return value


@pytest.mark.parametrize("gpu_tiles", [False, True])
@pytest.mark.parametrize("name", INVARIANT)
def test_a_batch_gives_the_bits_of_its_pieces(name, gpu_tiles, device):
    op = OPS[name]
    for shape in op.cases.accuracy:
        shape = {**shape, "tokens": ROWS, **INDEPENDENT.get(name, {})}
        shape.pop("padding", None)
        whole = op.cases.make(Inputs(torch.float32, device), **shape)
        before, pieces = duplicate(whole), duplicate(whole)
        assert any(rows(value, 0, 1) is not value for value in whole)
        with settings.configured(gpu_tiles=gpu_tiles):
            op.runner.call(*whole)
            for first, end in itertools.pairwise(CUTS):
                op.runner.call(*(rows(value, first, end) for value in pieces))
        assert same_memory(whole, pieces) and not same_memory(whole, before), shape


@pytest.mark.parametrize("name", INVARIANT)
def test_a_gpu_runs_one_binary_for_any_batch(name):
    op = OPS[name]
    shape = next(iter(op.cases.benchmark.values()))
    inputs = Inputs(op.dtypes[0], "meta")
    first, *others = (
        binaries(op, op.cases.make(inputs, **{**shape, "tokens": tokens}))
        for tokens in (1, 2, 16, 37, 240, 4096)
    )
    assert first and all(other == first for other in others)


@pytest.mark.parametrize("gpu_tiles", [False, True])
def test_other_requests_filters_leave_a_row_alone(gpu_tiles, device):
    logits = Inputs(torch.float32, device).normal(2, 9001, std=3)
    k = torch.tensor([9001, 40], dtype=torch.int32, device=device)
    p = torch.tensor([0.9, 1.0], device=device)
    alone = logits.clone()
    with settings.configured(gpu_tiles=gpu_tiles):
        ops.apply_top_k_top_p(logits, k, p)
        ops.apply_top_k_top_p(alone[:1], None, p[:1])
        ops.apply_top_k_top_p(alone[1:], k[1:], None)
    assert torch.equal(logits, alone)


@pytest.mark.parametrize("name", PATCHING)
def test_a_gpu_takes_indices_and_settings_from_any_address(name):
    """vLLM slices them out of longer tensors, unlike its weights."""
    op = OPS[name]

    def moved(parameter, value):
        if not isinstance(value, torch.Tensor):
            return value
        listed = value.ndim <= 1 and not parameter.mutated and "weight" not in parameter.name
        if not (listed or parameter.name in TABLES or parameter.name.endswith("_lse")):
            return value
        room = value.new_empty(value.untyped_storage().nbytes() + 1)
        return room.as_strided(value.shape, value.stride(), 1)

    for shape in op.cases.accuracy:
        arguments = op.schema.complete(op.cases.make(Inputs(op.dtypes[0]), **shape))
        shifted = tuple(map(moved, op.schema.parameters, arguments))
        assert binaries(op, shifted) == binaries(op, arguments)


@varying("ptr", "size")
class Span(NamedTuple):
    ptr: Any
    size: int
    step: int


@triton.jit(do_not_specialize=["sizes"])
def _read(span, sizes):
    tl.store(span.ptr, span.size * span.step + sizes[0])


def test_only_what_is_marked_in_a_tuple_shares_a_build():
    def builds(address=0, size=5, step=5, other=5):
        arguments = Span(Pointer(address, torch.int32), size, step), (other,)
        on_cpu, _ = triton_api.specialise(_read, arguments)
        return on_cpu, OfflineKernel("sm_90", _read, {}, arguments).key

    for same in ({"address": 4}, {"size": 1}, {"size": 16}, {"other": 1}, {"other": 16}):
        assert builds(**same) == builds()
    for other in ({"step": 1}, {"size": 2**31}):
        assert all(a != b for a, b in zip(builds(**other), builds(), strict=True))
