"""Edge cases of the penalties and of top-k and top-p, with results worked out by hand."""

from math import inf, nan

import pytest
import torch

from flagops import ops
from flagops.bench.ops.accuracy import Expectation
from flagops.registry import OPS


@pytest.fixture(autouse=True)
def on_device(device):
    torch.set_default_device(None if device.type == "cpu" else device)
    yield
    torch.set_default_device(None)


def kept(logits, k=None, p=None):
    """The ids that survive in each row."""
    logits = torch.as_tensor(logits).clone()
    k = None if k is None else torch.full((len(logits),), k, dtype=torch.int32)
    ops.apply_top_k_top_p(logits, k, None if p is None else torch.full((len(logits),), p))
    return [row.nonzero().flatten().tolist() for row in logits > -inf]


def test_apply_repetition_penalties_applies_once_on_the_first_call():
    OPS["apply_repetition_penalties"].runner.forget()
    logits, seen = torch.tensor([[8.0, -8, 0, 8]]), torch.tensor([[True, True, True, False]])
    ops.apply_repetition_penalties(logits, seen, seen, torch.tensor([2.0]))
    assert logits.tolist() == [[4, -16, 0, 8]]


def test_apply_repetition_penalties_keeps_non_finite_logits():
    logits, seen = torch.tensor([[nan, inf, -inf], [2, -2, 1]]), torch.ones(2, 3, dtype=torch.bool)
    ops.apply_repetition_penalties(logits, seen, ~seen, torch.tensor([2.0, 2]))
    wanted = torch.tensor([[nan, inf, -inf], [1, -4, 0.5]])
    torch.testing.assert_close(logits, wanted, rtol=0, atol=0, equal_nan=True)


def test_apply_repetition_penalties_writes_through_a_slice():
    room, seen = torch.full((4, 1024), 6.0), torch.ones(4, 1000, dtype=torch.bool)
    ops.apply_repetition_penalties(room[:, :1000], seen, seen, torch.full((4,), 2.0))
    assert (room[:, :1000] == 3).all() and (room[:, 1000:] == 6).all()


def test_apply_repetition_penalties_refuses_a_narrow_mask(refused):
    wide, narrow = torch.ones(2, 8, dtype=torch.bool), torch.ones(2, 7, dtype=torch.bool)
    arguments = (torch.ones(2, 8), wide, narrow, torch.ones(2))
    message = r"output_mask: expected shape \(2, 8\), got \(2, 7\)"
    refused("apply_repetition_penalties", arguments, message)


@pytest.mark.parametrize("in_prompt", [True, False])
def test_apply_penalties_counts_repeats_once_and_ignores_padding(in_prompt, tiles):
    logits, history = torch.tensor([[2.0, -2, 1]]), torch.tensor([[0, 0, 1, -1, 3, 2**32 + 2]])
    histories = (history, history[:, :0]) if in_prompt else (history[:, :0], history)
    ops.apply_penalties(logits, *histories, torch.zeros(1), torch.zeros(1), torch.tensor([2.0]))
    assert logits.tolist() == [[1, -4, 1]]


def test_apply_penalties_takes_frequency_and_presence_from_the_output_only(tiles):
    logits = torch.tensor([[8.0, 8, 8, 8], [nan, inf, -inf, 8]])
    prompt, output = torch.tensor([[0, 1]] * 2), torch.tensor([[1, 2, 2, 2]] * 2)
    ops.apply_penalties(logits, prompt, output, *torch.tensor([[0.5] * 2, [1] * 2, [2] * 2]))
    wanted = torch.tensor([[4, 2.5, 0.5, 8], [nan, inf, -inf, 8]])
    torch.testing.assert_close(logits, wanted, rtol=0, atol=0, equal_nan=True)


def test_apply_penalties_reuses_its_counts_over_many_rows(tiles):
    logits, history = torch.full((300, 4), 8.0), torch.tensor([[1, 1]]).repeat(300, 1)
    ops.apply_penalties(logits, history, history, *torch.ones(3, 300))
    assert logits.tolist() == [[8, 5, 8, 8]] * 300


@pytest.mark.parametrize("batch", [1, 3, 500])
def test_apply_top_k_top_p_gives_ties_to_the_lower_index(batch, tiles):
    probabilities = torch.tensor([[0.4, 0.2, 0.2, 0.2]] * batch)
    assert kept([[3.0, 2, 2, 2]] * batch, 2, 1.0) == [[0, 1]] * batch
    assert kept(probabilities.log(), 0, 0.5) == [[0, 1]] * batch


def test_apply_top_k_top_p_counts_ties_across_tiles(tiles):
    logits = torch.zeros(1, 20000)
    logits[0, -1] = 1
    assert kept(logits, 9001, 1.0) == [[*range(9000), 19999]]


UNEVEN_ROWS = {
    "peaked": lambda x: x * 20,
    "flat": lambda x: x / 100,
    "rising": lambda x: x + torch.linspace(-60, 0, x.shape[1]),
    "rounded": lambda x: (3 * x).round(),
    "mostly masked": lambda x: x.masked_fill(x < 3, -inf),
    "partly NaN": lambda x: (3 * x).masked_fill(x < 0, nan),
    "a heavy, level tail": lambda x: (x / 100).index_fill(1, torch.tensor([15000]), 9),
    "masked at first": lambda x: (3 * x).index_fill(1, torch.arange(9000), -inf),
    "large": lambda x: 3 * x + 4e5,
    "too large for levels": lambda x: 3 * x - 2e6,
}


@pytest.mark.parametrize("reshape", UNEVEN_ROWS.values(), ids=UNEVEN_ROWS)
def test_apply_top_k_top_p_on_uneven_rows(reshape, tiles):
    k, p = torch.tensor([[0, 1, 50, 5000, 19000]]).T, torch.tensor([0.01, 0.9, 0.9999, 1])
    k, p = (x.flatten() for x in torch.broadcast_tensors(k.int(), p))
    torch.manual_seed(0)
    expectation = Expectation(OPS["apply_top_k_top_p"], (reshape(torch.randn(20, 20000)), k, p))
    assert expectation.compare(ops.apply_top_k_top_p).passed


@pytest.mark.parametrize("p", [1e-9, 0.0, -1.0])
def test_apply_top_k_top_p_always_keeps_the_best_token(p):
    assert kept([[0.0, 2, 1, 2]], 0, p) == [[1]]


@pytest.mark.parametrize(("k", "p"), [(0, 1.0), (-1, 1.0), (4, 2.0), (99, 1.0)])
def test_apply_top_k_top_p_filters_can_be_off(k, p):
    assert kept([[0.0, -200, 1, 2]], k, p) == [[0, 1, 2, 3]]


def test_apply_top_k_top_p_takes_p_of_what_k_leaves():
    # Top-k leaves 4/7 and 3/7, so the first token alone reaches 0.55.
    logits = torch.tensor([[0.4, 0.3, 0.2, 0.1]]).log()
    assert kept(logits, 2, 0.55) == [[0]]
    assert kept(logits, 0, 0.55) == [[0, 1]]


@pytest.mark.parametrize(("k", "p"), [(2, 1.0), (0, 0.9), (2, 0.9)])
def test_apply_top_k_top_p_with_non_finite_logits(k, p, tiles):
    rows = [
        ([nan, nan, nan], []),
        ([5, 0, 5.5], [0, 2]),
        ([-inf, -inf, -inf], []),
        ([-inf, 0, -inf], [1]),
        ([inf, -inf, inf], [0, 2]),  # as a temperature of 0 leaves it
        ([1, nan, 1], [0, 2]),
        ([3e38, -3e38, 3e38], [0, 2]),
    ]
    assert kept([row for row, _ in rows], k, p) == [ids for _, ids in rows]
