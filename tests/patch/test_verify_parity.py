"""`verify` and the benchmark's check compare what an op defines, and nothing else."""

import pytest
import torch
from calling import arguments_of

from flagops.bench.ops.accuracy import Expectation, duplicate
from flagops.patch import verification
from flagops.registry import OPS

pytestmark = pytest.mark.usefixtures("pristine")

FP8 = torch.float8_e4m3fn


def agrees(name, original, arguments):
    verification.retired.clear()
    verification.checked.clear()
    verification.verified(OPS[name], None, original)(*duplicate(arguments))
    assert sum(verification.checked.values()) == 1
    kept = not verification.retired
    verification.retired.clear()
    assert Expectation(OPS[name], arguments).compare(original, foreign=True).passed == kept
    return kept


def align(ids, experts, block_size, places, owners, total):
    """Like vLLM's CUDA, whose atomics give any order, and whose padding varies by release."""
    listed, blocks = [], []
    for expert in range(experts):
        own = [place for place, id_ in enumerate(ids.flatten().tolist()) if id_ == expert][::-1]
        own += [ids.numel()] * (-len(own) % block_size)
        listed += own
        blocks += [expert] * (len(own) // block_size)
    places.fill_(-12345)[: len(listed)] = torch.tensor(listed)
    owners.fill_(0)[: len(blocks)] = torch.tensor(blocks)
    total.fill_(len(listed))


@pytest.mark.parametrize(
    "fault",
    [
        None,
        lambda places, owners, total: places.__setitem__([0, 4], places[[4, 0]]),
        lambda places, owners, total: places.__setitem__(0, places[1]),
        lambda places, owners, total: places.__setitem__(3, 0),  # a token in place of padding
        lambda places, owners, total: owners.__setitem__(1, 1),
        lambda places, owners, total: total.sub_(4),
    ],
)
def test_the_order_within_an_expert_is_free(fault):
    def original(*arguments):
        align(*arguments)
        if fault:
            fault(*arguments[3:])

    ids = torch.tensor([[0, 2], [2, 0], [2, 3], [0, 2], [2, 3]], dtype=torch.int32)
    outputs = (torch.zeros(size, dtype=torch.int32) for size in (22, 6, 1))
    assert agrees("moe_align_block_size", original, (ids, 4, 4, *outputs)) == (fault is None)


def quantise_groups(x, codes, scales, size, eps, low, high, power_of_two):
    """Like vLLM's CUDA, whose minimum and maximum drop NaN."""
    groups = x.float().unflatten(1, (-1, size))
    found = groups.abs().fmax(torch.tensor(eps)).amax(2) / high
    scales.copy_(found.clamp(min=1e-10).log2().ceil().exp2() if power_of_two else found)
    values = (groups / scales[..., None]).fmax(torch.tensor(low)).fmin(torch.tensor(high))
    codes.copy_(values.flatten(1).to(FP8))


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("spoil", [None, 1, 2])
def test_the_bytes_of_padding_are_free(power_of_two, spoil):
    x = torch.randn(6, 256, generator=torch.Generator().manual_seed(0))
    x[1] *= 1e-12
    x[2] = 0
    x[3, ::7], x[4, 5] = torch.nan, torch.inf
    x[5, 0] = torch.tensor(448 * 2.0**10).nextafter(torch.tensor(torch.inf))

    def original(*arguments):
        quantise_groups(*arguments)
        if spoil:
            arguments[spoil][0, 0] = arguments[spoil][0, 0].float() * -1

    outputs = torch.zeros(6, 256, dtype=FP8), torch.zeros(2, 8).T[:6]
    arguments = x, *outputs, 128, 1e-10, -448.0, 448.0, power_of_two
    assert agrees("per_token_group_fp8_quant", original, arguments) == (spoil is None)


@pytest.mark.parametrize(
    ("name", "source"),
    [
        *(
            (f"{kind}_scaled_{to}_quant", 1)
            for kind in ("static", "dynamic")
            for to in ("fp8", "int8")
        ),
        ("dynamic_per_token_scaled_fp8_quant", 1),
        ("topk_softmax", 3),
    ],
)
def test_an_uninitialised_row_may_give_anything(name, source):
    arguments = arguments_of(name)
    arguments[source][-1] = torch.nan

    def original(*values):
        values = list(values)
        values[source] = values[source].nan_to_num(-9.0)
        OPS[name].reference(*values)

    verification.retired.clear()
    verification.verified(OPS[name], None, original)(*duplicate(arguments))
    assert not verification.retired
    verification.verified(OPS[name], None, lambda *_: None)(*arguments_of(name))
    assert verification.retired.pop(name)
