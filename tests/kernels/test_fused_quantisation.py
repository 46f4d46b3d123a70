"""Named cases of the norm and the activation that quantise their results."""

import pytest
import torch

from flagops import ops


@pytest.mark.parametrize("scales_shape", [(6, 2), (2, 3, 2)])
def test_a_batch_of_sequences_has_its_scales_in_either_shape(scales_shape, device):
    x = torch.tensor([1.0, -1, 1, 1], device=device).repeat(2, 3, 1)
    weight = torch.tensor([254.0, 20, 0, 0], device=device)
    codes, scales = torch.ones_like(x, dtype=torch.int8), x.new_ones(scales_shape)
    ops.rms_norm_per_block_quant(codes, x, weight, scales, 0.0, None, None, 2)
    assert codes.view(6, 4).tolist() == [[127, -10, 0, 0]] * 6
    assert scales.view(6, 2).tolist() == [pytest.approx([2, 2**-23])] * 6


@pytest.mark.parametrize(
    ("size", "groups", "message", "error"),
    [
        (0, 1, "group_size: expected a divisor of 96, got 0", ValueError),
        (64, 1, "group_size: expected a divisor of 96, got 64", ValueError),
        (32, 2, r"scales: expected shape \(2, 3\), got \(2, 2\)", ValueError),
        (48, 2, "group_size: expected a power of two up to 1024, got 48", NotImplementedError),
    ],
)
def test_wrong_groups_are_refused(size, groups, message, error, refused):
    arguments = torch.ones(2, 96, dtype=torch.int8), torch.ones(2, 192), torch.ones(2, groups), size
    refused("silu_and_mul_per_block_quant", arguments, message, error)
