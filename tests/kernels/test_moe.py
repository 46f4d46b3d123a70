"""Named cases of expert routing."""

import pytest
import torch

from flagops import ops


def integers(*shape, device="cpu"):
    return torch.full(shape, 99, dtype=torch.int32, device=device)


def test_ties_and_non_finite_logits(tiles, device):
    nan, inf = torch.nan, torch.inf
    rows = [
        [1, 2, 2, 2, 0],
        [nan] * 5,
        [-inf] * 5,
        [0, nan, 0, inf, -inf],
        [-inf, -inf, 1, -inf, -inf],
    ]
    weights, (ids, sources) = torch.empty(5, 2, device=device), integers(2, 5, 2, device=device)
    ops.topk_softmax(weights, ids, sources, torch.tensor(rows, device=device), True)
    assert ids.tolist() == [[1, 2], [0, 1], [0, 1], [3, 0], [2, 0]]
    assert weights.tolist() == [[0.5, 0.5]] * 3 + [[1, 0]] * 2
    assert sources.T.flatten().tolist() == list(range(10))


def test_alignment_leaves_out_ids_that_name_no_expert(tiles, device):
    ids = torch.tensor([[2, 0], [-1, 2], [2**32, 2], [4, 0]], device=device)
    outputs = [integers(size, device=device) for size in (12, 6, 1)]
    ops.moe_align_block_size(ids, 4, 2, *outputs)
    assert [x.tolist() for x in outputs] == [[1, 7, 0, 3, 5, *[8] * 7], [0, 2, 2, -1, -1, -1], [6]]


def test_no_tokens_give_no_blocks(device):
    outputs = [integers(size, device=device) for size in (4, 2, 1)]
    ops.moe_align_block_size(integers(0, 2, device=device), 4, 2, *outputs)
    assert [x.tolist() for x in outputs] == [[0] * 4, [-1] * 2, [0]]


def test_outputs_too_small_for_the_worst_routing_are_refused(refused):
    arguments = (integers(4, 2), 4, 2, integers(11), integers(6), integers(1))
    refused("moe_align_block_size", arguments, "sorted_token_ids: expected at least 12 entries")


def test_more_choices_than_experts_are_refused(refused):
    arguments = (torch.ones(1, 3), integers(1, 3), integers(1, 3), torch.ones(1, 2))
    refused("topk_softmax", arguments, "topk_weights: expected 1 to 2 experts per token, got 3")


def test_padding_gets_no_expert(device):
    weights, (ids, sources) = torch.empty(2, 2, device=device), integers(2, 2, 2, device=device)
    logits = torch.tensor([[0.0, 2, 1]] * 2, device=device)
    padding = torch.tensor([False, True], device=device)
    ops.topk_softmax(weights, ids, sources, logits, False, padding)
    assert ids.tolist() == [[1, 2], [-1, -1]]


def test_rows_of_absent_experts_are_not_summed(device):
    rows = torch.tensor([[[1.0], [torch.nan], [4], [torch.nan]]], device=device)
    ids, out = torch.tensor([[0, 1, 2, -1]], device=device), torch.empty(1, 1, device=device)
    ops.moe_sum(rows, out, ids, torch.tensor([1, -1, 0], device=device))
    assert out.item() == 5


def test_tokens_are_grouped_by_the_ids_on_this_rank(device):
    ids = torch.tensor([[0, 1], [2, 0]], device=device)
    places, owners, total = (integers(size, device=device) for size in (8, 4, 1))
    local = torch.tensor([1, -1, 0], device=device)
    ops.moe_align_block_size(ids, 3, 2, places, owners, total, local)
    assert (places[:4].tolist(), owners[:2].tolist(), total.item()) == ([2, 4, 0, 3], [0, 1], 4)


def grouped(logits, k, *settings, device):
    logits = torch.tensor(logits, device=device)
    weights = torch.empty(len(logits), k, device=device)
    ids = integers(len(logits), k, device=device)
    ops.grouped_topk(weights, ids, logits, *settings)
    return weights.tolist(), ids.tolist()


def test_a_bias_steers_the_choice_by_each_groups_best_two_but_not_the_weights(tiles, device):
    bias = torch.tensor([4.0, 0, 0, 2, 3, 0, 1, 1, 1], device=device)
    found = grouped([[0.0] * 9], 2, False, 3, 1, "sigmoid", 3.0, bias, device=device)
    assert found == ([[1.5, 1.5]], [[4, 3]])


def test_grouped_ids_are_distinct_and_in_range_for_any_logits(tiles, device):
    nan, inf = torch.nan, torch.inf
    rows = [[0.0] * 9, [nan] * 9, [-inf] * 9, [nan, 0, 0, 1, 1, 1, -inf, inf, nan]]
    weights, ids = grouped(rows, 2, True, 3, 1, "sigmoid", device=device)
    assert ids == [[0, 1]] * 3 + [[7, 6]]
    assert weights == [[0.5, 0.5], [0, 0], [0, 0], [1, 0]]


@pytest.mark.parametrize(
    ("k", "settings", "message"),
    [
        (2, (3, 1), "num_expert_group: expected a divisor of 8, got 3"),
        (2, (0, 0), "num_expert_group: expected a divisor of 8, got 0"),
        (2, (4, 5), "topk_group: expected 1 to 4, got 5"),
        (3, (4, 1), "topk_weights: expected 1 to 2 experts per token, got 3"),
        (2, (4, 1, "tanh"), "scoring_func: expected softmax or sigmoid, got 'tanh'"),
        (2, (8, 2, "sigmoid", 1.0, torch.ones(8)), "groups of 2 or more, with a bias, got 8"),
    ],
)
def test_impossible_groups_are_refused(k, settings, message, refused):
    arguments = torch.ones(1, k), integers(1, k), torch.ones(1, 8), True, *settings
    refused("grouped_topk", arguments, message)
