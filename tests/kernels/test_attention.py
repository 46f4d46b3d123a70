"""Named cases of paged_attention, against torch's own attention."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import flagops
from flagops.cases import Inputs
from flagops.registry import OPS
from flagops.runtime.plan import Target

OP = OPS["paged_attention"]


def batch(device, **sizes):
    arguments = OP.cases.make(Inputs(torch.float32, device), **{**OP.cases.accuracy[0], **sizes})
    return dict(zip((p.name for p in OP.schema.parameters), arguments, strict=True))


def dense(call, seq, rows, mask):
    keys, values = (
        call[name][call["block_tables"][seq].long()].flatten(0, 1)[: mask.shape[1]].transpose(0, 1)
        for name in ("key_cache", "value_cache")
    )
    query = call["query"][rows].transpose(0, 1)
    return scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True).transpose(0, 1)


@pytest.mark.parametrize("window", [0, 20])
def test_a_prefill_chunk_equals_dense_attention(tiles, device, window):
    call = batch(device, tokens=50, seqs=1, context=700, window=window)
    flagops.ops.paged_attention(**call)
    age = torch.arange(650, 700, device=device)[:, None] - torch.arange(700, device=device)
    wanted = dense(call, 0, slice(None), (age >= 0) & (age < (window or 700)))
    torch.testing.assert_close(call["out"], wanted)


@pytest.mark.parametrize("context", [32, 1024])  # the longer table is split across programs
def test_stale_nan_never_leaks_and_an_empty_sequence_gets_zeros(tiles, device, context):
    call = batch(device, tokens=2, context=context)
    call["seq_lens"][:] = torch.tensor([17, 0])
    wanted = dense(call, 0, slice(1), torch.ones(1, 17, dtype=torch.bool, device=device))
    first, second = call["block_tables"][0, :2].tolist()
    for cache in (call["key_cache"], call["value_cache"]):
        kept = cache[first].clone(), cache[second, 0].clone()
        cache.fill_(torch.nan)
        cache[first], cache[second, 0] = kept
    call["lse"] = torch.empty(2, 6, device=device)
    flagops.ops.paged_attention(**call)
    torch.testing.assert_close(call["out"][:1], wanted)
    assert (call["out"][1] == 0).all() and call["lse"][1].isneginf().all()


def exact(call):
    """In float64: the output, the log-sum-exp and the keys' weights of one sequence."""
    length, query = int(call["seq_lens"]), call["query"].double()
    keys, values = (
        call[name][call["block_tables"][0].long()].double().flatten(0, 1)[:length]
        .repeat_interleave(query.shape[1] // call[name].shape[2], 1)
        * (1 if call[scale] is None else call[scale])
        for name, scale in (("key_cache", "k_scale"), ("value_cache", "v_scale"))
    )  # fmt: skip
    slots = torch.arange(length, device=query.device)
    age = (slots[length - len(query) :, None] - slots)[:, None]
    weights = (torch.einsum("thd,nhd->thn", query, keys) * call["scale"]).exp()
    weights *= (age >= 0) & (age < (call["window"] or length))
    total = weights.sum(-1) + (0 if call["sinks"] is None else call["sinks"].double().exp())
    weights /= total[..., None]
    return torch.einsum("thn,nhd->thd", weights, values).float(), total.log().float(), weights


@pytest.mark.parametrize(("tokens", "window"), [(1, 0), (1, 600), (40, 0), (40, 20)])
def test_a_sink_joins_each_softmax_once(tiles, device, tokens, window):
    call = batch(device, tokens=tokens, seqs=1, context=1100, window=window, cache="fp8_e4m3")
    call["sinks"] = torch.tensor([7, -torch.inf, 0, 3, 90, -90], device=device)
    call["lse"] = torch.empty(tokens, 6, device=device)
    flagops.ops.paged_attention(**call)
    torch.testing.assert_close((call["out"], call["lse"]), exact(call)[:2])

    call["seq_lens"].zero_()
    flagops.ops.paged_attention(**call)
    assert (call["out"] == 0).all()
    torch.testing.assert_close(call["lse"], call["sinks"].expand(tokens, 6))


@pytest.mark.parametrize("tokens", [3, 40])  # a CPU has a kernel for a few
def test_a_sink_takes_its_share_of_the_mass(device, tokens):
    call = batch(device, tokens=tokens, seqs=1, context=64, sinks=True)
    mass = torch.zeros(1, 6, 64, device=device)
    names = [parameter.name for parameter in OPS["attention_mass"].schema.parameters]
    flagops.ops.attention_mass(mass, **{name: call[name] for name in names if name in call})
    torch.testing.assert_close(mass[0], exact(call)[2].sum(0).float())


@pytest.mark.parametrize("tokens", [1, 20])
def test_heads_of_512(tiles, device, tokens):
    call = batch(device, tokens=tokens, seqs=1, context=600, heads=4, kv_heads=1, head_size=512)
    flagops.ops.paged_attention(**call)
    torch.testing.assert_close(call["out"], exact(call)[0])


def test_a_negative_block_is_a_hole(device):
    call = batch(device, tokens=1, context=48)
    seen = torch.arange(48, device=device)[None] // 16 != 1
    wanted = dense(call, 0, slice(None), seen)
    call["block_tables"][0, 1] = -1
    flagops.ops.paged_attention(**call)
    torch.testing.assert_close(call["out"], wanted)


@pytest.mark.parametrize("context", [32, 1024])
def test_rows_beyond_the_last_start_are_left_alone(device, context):
    call = batch(device, tokens=3, context=context)
    call["query_starts"][3] = 2
    flagops.ops.paged_attention(**call)
    assert (call["out"][2] == 1).all() and not (call["out"][:2] == 1).any()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("block_tables", 58, "block_tables: expected values below 58, got 58"),
        ("seq_lens", 305, r"seq_lens: expected values in \[0, 305\), got 305"),
        (
            "query_starts",
            2,
            r"query_starts: expected rising values in \[0, 3\], got \[2, 1, 2, 3\]",
        ),
    ],
)
def test_an_index_out_of_range_is_refused(refused, name, value, message):
    call = batch("cpu")
    call[name].view(-1)[0] = value
    refused(OP.name, tuple(call.values()), message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window": -1}, "window: expected a positive value"),
        ({"soft_cap": float("nan")}, "soft_cap: expected a positive value"),
        ({"soft_cap": float("inf")}, "soft_cap: expected .* or 0 for none, got inf"),
        ({"query_positions": torch.arange(3)}, "query_positions and key_positions together"),
        ({"sinks": torch.ones(2)}, r"sinks: expected shape \(6,\), got \(2,\)"),
        ({"query": torch.ones(3, 5, 32)}, "KV heads that divide the 5 query heads"),
    ],
)
def test_bad_arguments_are_refused(refused, changes, message):
    refused(OP.name, tuple((batch("cpu") | changes).values()), message)


def test_merged_halves_equal_the_whole(device):
    call, parts = batch(device, tokens=2, context=64), []
    flagops.ops.paged_attention(**call)
    for tables in call["block_tables"].chunk(2, 1):
        out, lse = torch.empty_like(call["out"]), torch.empty(2, 6, device=device)
        half = {"block_tables": tables, "seq_lens": call["seq_lens"] // 2, "out": out, "lse": lse}
        flagops.ops.paged_attention(**call | half)
        parts += [out, lse.T]
    flagops.ops.merge_attn_states(parts[0], None, *parts)
    torch.testing.assert_close(parts[0], call["out"])


def test_a_gather_past_its_table_is_refused(refused):
    cache, table, starts = torch.ones(3, 4, 8), torch.tensor([[0, 1]]), torch.tensor([0, 6])
    arguments = (
        cache,
        torch.zeros(6, 8),
        table,
        starts,
        1,
        "auto",
        torch.ones(()),
        torch.tensor([3]),
    )
    refused("gather_and_maybe_dequant_cache", arguments, "spans within the table's 8 slots")


@pytest.mark.parametrize("workers", [2, 4, 6, 8])
def test_a_long_decode_gives_each_cpu_thread_as_many_programs(workers):
    shape = OP.cases.benchmark["SmolLM2-135M decode at 8,192, 1 token"]
    arguments = OP.cases.make(Inputs(torch.float32, "meta"), **shape)
    steps, _ = OP.runner.launches(arguments, Target("cpu", False, workers))
    (launch,) = (step for step in steps if step.kernel.__name__ == "_paged_attention_kernel")
    assert launch.grid[2] > 1 and math.prod(launch.grid) % workers == 0
