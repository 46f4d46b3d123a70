"""The results of the original implementations, index for index. See data/README.md."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import flagops
from flagops.eviction import CacheEvictor, Eviction, Evictor
from flagops.kv import Batch, KVCache

DATA = Path(__file__).with_name("data")
CASES = json.loads((DATA / "cases.json").read_text())
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])


def inputs(case, device):
    with np.load(DATA / case["inputs"]) as arrays:
        return [torch.from_numpy(arrays[name]).float().to(device) for name in ("queries", "keys")]


def steps(case):
    prompt = case["prompt_length"]
    return [(0, prompt), *((t, t + 1) for t in range(prompt, case["total_length"]))]


def wanted(case):
    if "evictions" not in case:
        return {case["total_length"]: case["kept_per_kv_head"]}
    return {eviction["tokens_seen"]: eviction["kept"] for eviction in case["evictions"]}


@every_case
@pytest.mark.parametrize("chunk", [1000, 67])
def test_evictor(case, chunk, device):
    queries, keys = inputs(case, device)
    evictor, found = Evictor(Eviction(**case["settings"])), {}
    held = torch.arange(0, device=device)
    for first, last in steps(case):
        for start in range(first, last, chunk):
            end = min(start + chunk, last)
            held = torch.cat([held, torch.arange(start, end, device=device)])
            keep = evictor.step(queries[:, start:end], keys[:, held], more=end < last)
            if keep is not None:
                assert keep.dtype == torch.int64
                held = held[keep]
                found[end] = held.tolist()
    assert found == wanted(case)
    assert held.tolist() == case.get("final_kept", case.get("kept_per_kv_head"))


@every_case
@pytest.mark.parametrize("n_ubatch", [1000, 67])
def test_paged_cache(case, n_ubatch, device):
    """The case runs in layer 1, beside a layer that has its inputs reversed."""
    queries, keys = inputs(case, device)
    cache = KVCache(2, 2, 16, num_blocks=20, device=device)
    evictor, found, count = CacheEvictor(cache, Eviction(**case["settings"])), {}, 0

    def compute(ubatch):
        with evictor.watch(ubatch):
            for layer, at in enumerate([-1 - ubatch.positions, ubatch.positions]):
                query, key = (x[:, at].transpose(0, 1).contiguous() for x in (queries, keys))
                ubatch.attend(layer, query, key, -key)

    for start, end in steps(case):
        cache.decode(Batch([0] * (end - start)), compute, n_ubatch)
        kept = evictor.kept_positions(0, 1)
        if kept.shape[-1] < count + end - start:
            found[end] = kept.tolist()
        count = kept.shape[-1]
    assert found == wanted(case)
    assert cache.free_blocks == 20 - -(-count // 16)
    _, stored, values = cache.read(0, layer=1)
    survivors = keys.gather(1, kept.expand(2, -1)[..., None].expand(-1, -1, 16)).transpose(0, 1)
    assert torch.equal(stored, survivors) and torch.equal(values, -survivors)


@pytest.mark.parametrize(
    ("name", "ops"),
    [
        ("rkv_diverse_fixed_group", {"mean_key_similarity", "key_similarity"}),
        ("rkv_paper", {"key_redundancy"}),
        ("h2o_group", set()),
    ],
)
def test_each_kernel_runs_once_for_all_layers(name, ops, device):
    def calls():
        names = ["mean_key_similarity", "key_similarity", "key_redundancy"]
        return {
            op: flagops.status()[op].calls for op in ["attention_mass", "pooled_scores", *names]
        }

    case = next(case for case in CASES if case["name"] == name)
    for run in (test_evictor, test_paged_cache):
        before = calls()
        run(case, 1000, device)
        made = {op: count - before[op] for op, count in calls().items() if count > before[op]}
        assert made == dict.fromkeys(ops | {"attention_mass", "pooled_scores"}, 1)
