"""Named cases of min-p, the packed penalties and the draw."""

import pytest
import torch
from transformers import MinPLogitsWarper

from flagops import ops

NAN, INF = torch.nan, torch.inf


def draw(logits, seeds, steps=None, temperature=None):
    tokens = torch.full_like(seeds, -1)
    ops.sample_tokens(tokens, logits, seeds, steps, temperature)
    return tokens


@pytest.mark.parametrize("varied", ["seeds", "steps"])
def test_draws_follow_the_distribution(device, varied):
    count, places = 20_000, torch.tensor([0, 7, 2047, 2048, 4999], device=device)
    chances = torch.tensor([0.05, 0.4, 0.01, 0.24, 0.3], device=device)
    logits = torch.full((5000,), -INF, device=device).index_put_((places,), chances.log() / 2)
    counting, fixed = torch.arange(count, device=device), torch.full((count,), 5, device=device)
    seeds, steps = (counting, fixed) if varied == "seeds" else (fixed, counting)
    tokens = draw(logits.expand(count, -1), seeds, steps, torch.full((count,), 0.5, device=device))
    observed = tokens.bincount(minlength=5000)[places]
    assert observed.sum() == count
    assert (
        (observed - count * chances) ** 2 / (count * chances)
    ).sum() < 18.5  # chi-squared, 0.999


def test_a_request_draws_alike_in_any_batch(device):
    logits, seeds = torch.randn(9, 1000, device=device), torch.arange(9, device=device)
    assert torch.equal(draw(logits, seeds)[4:6], draw(logits[4:6], seeds[4:6]))


def test_non_finite_rows_and_a_temperature_of_zero(tiles, device):
    rows = [[0, NAN, NAN], [-INF] * 3, [-INF, 0, -INF], [NAN, 1, INF], [NAN, NAN, -9], [1, 3, 3]]
    temperature = torch.tensor([1, 1, 1, 1, 1, 0.0], device=device)
    for seed in range(5):
        seeds = torch.full((6,), seed, device=device)
        tokens = draw(torch.tensor(rows, device=device), seeds, None, temperature)
        assert tokens.tolist() == [0, 0, 1, 2, 2, 1]


@pytest.mark.parametrize("other", [NAN, -INF])
def test_a_row_that_nan_has_emptied_gives_no_token(device, other, refused):
    logits, seeds = torch.zeros(2, 5000, device=device), torch.arange(2, device=device)
    logits[1], logits[1, 4500] = other, NAN
    if device.type == "cpu":
        refused("sample_tokens", (torch.full((2,), 7), logits, seeds), "only NaN or -inf in row 1")
    else:
        assert draw(logits, seeds)[1] == -1


def test_an_infinite_temperature_draws_evenly_among_unmasked_tokens(device):
    logits = torch.tensor([9, -torch.inf, 0, -5], device=device).repeat(3000, 1)
    seeds = torch.arange(3000, device=device)
    tokens = draw(logits, seeds, None, torch.full((3000,), torch.inf, device=device))
    counts = tokens.bincount(minlength=4).tolist()
    assert counts[1] == 0 and min(counts[0], *counts[2:]) > 900


def test_min_p_equals_transformers(device):
    logits = torch.randn(4, 1000, generator=torch.Generator().manual_seed(0)).to(device) * 3
    wanted = MinPLogitsWarper(0.05)(None, logits)
    ops.apply_min_p(logits, torch.full((4,), 0.05, device=device))
    assert torch.equal(logits, wanted)


def test_min_p_keeps_the_best_and_zero_is_off(device):
    logits = torch.tensor([[1, 2, NAN], [1, 2, -50], [0, INF, 1], [-INF] * 3], device=device)
    ops.apply_min_p(logits, torch.tensor([5, 0, 0.5, 0.5], device=device))
    assert logits.tolist() == [[-INF, 2, -INF], [1, 2, -50], [-INF, INF, -INF], [-INF] * 3]


def test_packed_penalties_count_drafts_and_read_the_top_bit(tiles, device):
    def int32(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    logits, counts = torch.full((3, 40), 8.0, device=device), int32([[0] * 40] * 2)
    counts[1, 33] = 2
    penalties = (torch.tensor([9.0, x], device=device) for x in (2, 1, 0.25))
    rows = int32([1, 1, -1]), int32([4, 5, 6]), int32([0, 1, 0])
    ops.apply_packed_penalties(logits, *rows, *penalties, int32([[0, 0], [-(2**31), 0]]), counts)
    wanted = torch.full_like(logits, 8)
    wanted[:2, 31], wanted[:2, 33], wanted[1, 5] = 4, 1.75, 2.75
    assert torch.equal(logits, wanted)


def test_an_unknown_request_is_refused(refused):
    arguments = torch.ones(1, 4), torch.ones(2), torch.tensor([2])
    refused("apply_min_p", arguments, "requests: expected values below 2, got 2")
