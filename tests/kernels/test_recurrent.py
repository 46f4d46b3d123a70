"""The recurrent ops against transformers' functions, and the rules of their states.

The sizes are those of the ops' plainest cases, whose builds these tests share.
"""

import itertools

import pytest
import torch
from torch.nn.functional import softplus
from transformers.models.granitemoehybrid import modeling_granitemoehybrid as granite
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from flagops import ops
from flagops.bench.ops.accuracy import Expectation, duplicate, same_memory
from flagops.cases import Inputs
from flagops.registry import OPS
from flagops.runtime import settings
from flagops.runtime.cpu.program import CpuProgram
from flagops.runtime.plan import Target

STEPS = {
    "causal_conv1d_fn": "causal_conv1d_update",
    "chunk_gated_delta_rule": "fused_recurrent_gated_delta_rule",
    "mamba_chunk_scan_combined_varlen": "selective_state_update",
}
CONV, DELTA, MAMBA = STEPS
BY_TOKEN = {"out", "x", "q", "k", "v", "a", "b", "dt", "B", "C"}
each_op = pytest.mark.parametrize("name", STEPS)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def named(name, dtype=torch.float32, **sizes):
    op = OPS[name]
    arguments = op.cases.make(Inputs(dtype), **op.cases.accuracy[0] | sizes)
    return dict(zip((p.name for p in op.schema.parameters), arguments, strict=True))


def copied(given):
    return dict(zip(given, duplicate(list(given.values())), strict=True))


def from_transformers(name, given):
    """The output and the last state of a lone sequence."""
    state = given["states"][given["state_indices"]]
    x = {key: value[None] if key in BY_TOKEN else value for key, value in given.items()}
    if name == CONV:
        out = qwen.causal_conv1d_update(x["x"].mT, state, x["weight"], x["bias"], "silu").mT
    elif name == DELTA:
        out, state = qwen.torch_recurrent_gated_delta_rule(
            *(x[key].repeat_interleave(2, 2) for key in "qk"),
            x["v"],
            -x["A_log"].exp() * softplus(x["a"] + x["dt_bias"]),
            x["b"].sigmoid(),
            initial_state=state.mT,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        state = state.mT
    else:
        out, state = granite.mamba2_chunk_scan(
            *(x[key] for key in ("x", "dt", "A", "B", "C")),
            *(8, x["D"], x["dt_bias"], state, True, (x["dt_min"], x["dt_max"] or torch.inf), True),
        )
    return out[0], state[0]


def assert_as_transformers(name, given):
    wanted = from_transformers(name, given)
    for function in (OPS[name].reference, getattr(ops, name)):
        own = copied(given)
        function(**own)
        actual = own["out"], own["states"][own["state_indices"][0]]
        torch.testing.assert_close(actual, wanted, rtol=1e-5, atol=1e-5)


@each_op
def test_kernel_and_reference_match_transformers(name):
    limits = {"dt_min": 0.1, "dt_max": 0.5} if name == MAMBA else {}
    assert_as_transformers(name, named(name, tokens=53, sequences=1) | limits)


def test_a_repeated_key_that_never_fades_stays_accurate():
    given = named(DELTA, tokens=64, sequences=1)
    given["k"][:], given["a"][:], given["b"][:] = given["k"][0].clone(), -30, 9
    assert_as_transformers(DELTA, given)


def test_gates_at_their_extremes():
    given = named(DELTA, tokens=40, sequences=1)
    given["a"][3::7], given["a"][5::7], given["b"][::5] = 3000, -200, -200
    given["a"][20], given["k"][9], given["q"][11] = torch.inf, 0, 0
    assert_as_transformers(DELTA, given)


def test_the_gated_norm_matches_transformers():
    inputs = Inputs(torch.float32)
    x, z = inputs.normal(3, 4, 16), inputs.normal(3, 4, 16)
    layers = {
        (0, True): qwen.Qwen3_5RMSNormGated(16, 1e-5),
        (8, False): granite.GraniteMoeHybridRMSNormGated(16, 8, 1e-5),
    }
    for options, layer in layers.items():
        layer.requires_grad_(False).weight.copy_(inputs.normal(16))
        for function in (OPS["rms_norm_gated"].reference, ops.rms_norm_gated):
            out = torch.empty_like(x)
            function(out, x, z, layer.weight, 1e-5, *options)
            torch.testing.assert_close(out, layer(x, z))


@each_op
def test_float16(name):
    arguments = tuple(named(name, torch.float16, tokens=3).values())
    assert Expectation(OPS[name], arguments).compare(getattr(ops, name)).passed


@each_op
def test_pieces_and_steps_give_what_one_pass_does_in_a_reused_slot(name):
    whole = named(name, tokens=60, sequences=1)
    pieces = copied(whole)
    whole["states"][:], pieces["states"][:] = 0, torch.nan
    getattr(ops, name)(**whole)
    for number, (first, end) in enumerate(itertools.pairwise((0, 0, 1, 3, 4, 5, 22, 38, 39, 60))):
        piece = {key: x[first:end] if key in BY_TOKEN else x for key, x in pieces.items()}
        piece["query_starts"] = ints(0, end - first)
        piece["has_initial_state"] = torch.tensor([number > 0])
        if is_step := end - first == 1 and first != 4:
            del piece["query_starts"], piece["num_accepted"]
        getattr(ops, STEPS[name] if is_step else name)(**piece)
    slot = whole["state_indices"]
    torch.testing.assert_close(pieces["out"], whole["out"], rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(pieces["states"][slot], whole["states"][slot], rtol=1e-5, atol=1e-5)


@each_op
def test_fresh_and_padded_sequences_never_show_an_old_state(name):
    given = named(name, tokens=24, sequences=4) | {"null_index": 0}
    given["query_starts"], given["state_indices"] = ints(0, 1, 2, 4, 24), ints(1, 0, -1, 2)
    clean = copied(given)
    clean["states"][:], given["states"][:] = 0, torch.nan
    getattr(ops, name)(**clean)
    getattr(ops, name)(**given | {"has_initial_state": torch.zeros(4, dtype=torch.bool)})
    assert torch.equal(given["out"], clean["out"]) and not given["out"][1:4].any()
    assert torch.equal(given["states"][1:3], clean["states"][1:3])
    assert given["states"][[0, 3, 4, 5]].isnan().all()


@each_op
def test_forks_read_one_slot_and_leave_it(name):
    given = named(name) | {"state_indices": ints(1, 1), "dst_indices": ints(2, 3)}
    apart = copied(given) | {"state_indices": ints(2, 3), "dst_indices": None}
    apart["states"][2:] = apart["states"][1]
    getattr(ops, name)(**given)
    getattr(ops, name)(**apart)
    assert torch.equal(given["out"], apart["out"]) and torch.equal(given["states"], apart["states"])


@each_op
@pytest.mark.parametrize("accepted", [1, 2, 3])
def test_rejected_drafts_leave_no_trace(name, accepted):
    given = named(name, tokens=6, mode="drafts")
    given["state_indices"] = ints(1) if name == CONV else ints([1, 2, 3])
    plain, kept = copied(given), [*range(accepted), 3, 4, 5]
    for first, count in ((0, 1), (3, accepted)):
        piece = {key: x[first : first + 3] if key in BY_TOKEN else x for key, x in given.items()}
        getattr(ops, name)(**piece | {"query_starts": ints(0, 3), "num_accepted": ints(count)})
    plain = {key: x[kept] if key in BY_TOKEN else x for key, x in plain.items()}
    plain |= {"state_indices": ints(1), "query_starts": ints(0, len(kept)), "num_accepted": None}
    OPS[name].reference(**plain)
    torch.testing.assert_close(given["out"][kept], plain["out"], rtol=1e-5, atol=1e-5)


BAD_VALUES = [
    ({"state_indices": ints(1, 4)}, "state_indices: expected values below 4, got 4"),
    ({"state_indices": ints(2, 2)}, "state_indices: expected distinct slots, got slot 2 twice"),
    ({"dst_indices": ints(1, 99)}, "dst_indices: expected values below 4, got 99"),
    ({"dst_indices": ints(3, 3)}, "dst_indices: expected distinct slots"),
    (
        {"state_indices": ints(1, 2), "dst_indices": ints(2, 3)},
        "no other sequence reads, got slot 2",
    ),
    (
        {"query_starts": ints(0, 5, 38)},
        r"query_starts: expected rising values in \[0, 37\], got 38",
    ),
    ({"query_starts": ints(0, 9, 5)}, "query_starts: expected rising values .*got 5"),
    ({"query_starts": ints(-1, 9, 37)}, "query_starts: expected rising values .*got -1"),
]


@each_op
def test_bad_indices_are_refused(name, refused):
    for changes, message in BAD_VALUES:
        refused(name, tuple((named(name) | changes).values()), message)
    drafts = named(name, tokens=6, mode="drafts")
    for changes, message in (
        ({"num_accepted": ints(1, 4, 1)}, r"num_accepted: expected values in \[1, 3\], got 4"),
        ({"num_accepted": ints(0, 1, 1)}, "num_accepted: .*got 0"),
        ({"query_starts": ints(0, 4, 5, 6)}, "query_starts: expected at most 3 tokens"),
        ({"dst_indices": ints(1, 2, 3)}, "dst_indices: expected None with num_accepted"),
    ):
        refused(name, tuple((drafts | changes).values()), message)


def test_bad_sizes_are_refused(refused):
    conv, mamba, norm = named(CONV), named(MAMBA), named("rms_norm_gated")
    three = torch.zeros(37, 3, 16)
    for name, given, message in (
        (CONV, conv | {"states": conv["states"][..., :2]}, "states: expected room for 3 inputs"),
        (CONV, conv | {"weight": conv["weight"][:, :0]}, "weight: expected a width of 1 or more"),
        (MAMBA, mamba | {"B": three, "C": three}, "B: expected heads .* divides 4"),
        (MAMBA, mamba | {"dt_min": 0.5, "dt_max": 0.25}, "dt_max: expected 0.5 or more"),
        ("rms_norm_gated", norm | {"group_size": 5}, "group_size: expected 0 or a divisor of 16"),
    ):
        refused(name, tuple(given.values()), message)


@each_op
def test_without_the_hosts_checks_bad_indices_touch_no_state(name):
    """As on a GPU. The checked mode would raise at an access outside any tensor."""
    for changes in (
        {"state_indices": ints(4, 2**31 - 1)},
        {"dst_indices": ints(4, 2**31 - 1)},
        {"query_starts": ints(-3, 38, 5)},
    ):
        given = named(name) | {"query_starts": ints(0, 1, 37)} | changes
        before = duplicate(given["states"])
        with settings.configured(checked=True, gpu_tiles=True):
            steps, _ = OPS[name].runner.launches(tuple(given.values()), Target("sm_90", True, 2))
        CpuProgram(steps, checked=True)([x for x in given.values() if isinstance(x, torch.Tensor)])
        assert same_memory([given["states"]], [before])
