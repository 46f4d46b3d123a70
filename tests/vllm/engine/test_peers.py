"""Each op against the code of this vLLM build that it stands in for."""

import pytest
import torch

import flagops
from flagops import registry
from flagops.bench import peers
from flagops.bench.ops.accuracy import duplicate
from flagops.cases import Inputs, compare
from flagops.errors import UnsupportedError


def arguments_for(op, dtype):
    """Accuracy shapes hold input that vLLM refuses; the first benchmark shape is a real model's."""
    shape = next(iter(op.cases.benchmark.values()))
    arguments = op.cases.make(Inputs(dtype), **shape | {"tokens": min(shape["tokens"], 4)})
    if op.name == "scaled_mm":  # without VNNI, vLLM's sums saturate on weights of over 7 bits
        arguments[2].bitwise_right_shift_(1)
    return arguments


def peer_of(op):
    if peers.VLLM not in op.peers:
        return None
    try:
        peer = peers.load(op, peers.VLLM, torch.device("cpu"))
        peer(*arguments_for(op, op.dtypes[0]))  # an adapter finds out only when it is called
    except UnsupportedError:
        return None
    return peer


PEERS = {name: peer for name, op in registry.OPS.items() if (peer := peer_of(op))}


def test_this_build_has_the_peers_that_the_engine_calls():
    assert {"apply_penalties", "apply_top_k_top_p", "rotary_embedding"} <= PEERS.keys()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", PEERS)
def test_op_agrees_with_vllm(name, dtype):
    op = registry.OPS[name]
    if dtype not in op.dtypes:
        dtype = op.dtypes[-1]
    ours = arguments_for(op, dtype)
    undecided = op.cases.undecided(*ours, ties=True) if op.cases.undecided else {}
    theirs, before = duplicate(ours), op.runner.calls
    PEERS[name](*theirs)
    getattr(flagops.ops, name)(*ours)
    assert op.runner.calls == before + 1
    regions = [compare.written_regions(op.schema, op.cases, x) for x in (ours, theirs)]
    values = map(compare.canonical, [op.cases] * 2, regions, (ours, theirs))
    for region, mine, wanted in zip(regions[0], *values, strict=True):
        miss = compare.difference(mine, wanted, undecided.get(region.name), foreign=True)
        assert miss.passed, f"{region.name} is off by {miss.error}"


def test_no_target_has_an_unknown_signature_in_this_build():
    with flagops.enabled(include=list(registry.OPS)):
        status = flagops.status()
    for name in PEERS:
        assert status[name].patched or not registry.OPS[name].targets, status[name].skipped


@pytest.mark.parametrize("p", [None, 0.9])
def test_the_patched_top_k_keeps_the_ties_that_vllm_keeps(p):
    from vllm.v1.sample.ops import topk_topp_sampler as sampler

    logits = torch.randn(4, 3000, generator=torch.Generator().manual_seed(0)).mul(4).round() / 2
    k, p = torch.tensor([1, 20, 500, 3000], dtype=torch.int32), p and torch.full((4,), p)
    wanted = sampler.apply_top_k_top_p(logits.clone(), k.clone(), p)
    with flagops.enabled():
        actual = sampler.apply_top_k_top_p(logits.clone(), k, p)
        assert flagops.status()["apply_top_k_top_p"].calls
    # Which of equal logits top-p keeps is left to an unstable sort in vLLM.
    assert torch.equal(actual.sort().values, wanted.sort().values)
    assert p is not None or torch.equal(actual, wanted)
