"""Checkpoints' packed integers, read without vLLM."""

import pytest
import quantised_checkpoints as checkpoints
import torch

from flagops import weights
from flagops.vllm.linear import quantised
from flagops.vllm.linear.formats import words


def test_a_word_holds_its_first_code_lowest():
    word = torch.tensor([[0xF654_3210 - 2**32]], dtype=torch.int32)
    assert words.unpack_words(word, 4, 1).tolist() == [[0, 1, 2, 3, 4, 5, 6, 15]]
    assert words.unpack_words(word, 8, 0).tolist() == [[0x10], [0x32], [0x54], [0xF6]]


def test_the_first_gptq_format_stores_zero_points_less_one():
    stored = torch.tensor([[0x7777_7777], [0x7777_776F]], dtype=torch.int32)
    assert words.gptq_zeros(stored, 4, True).tolist() == [[8] * 8, [0] + [8] * 7]
    assert words.gptq_zeros(stored, 4, False)[0].tolist() == [7] * 8
    assert words.gptq_zeros(stored, 8, True)[0].tolist() == [0x78] * 4


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("size", [8, 16, 48, 64])
@pytest.mark.parametrize("share", [slice(None), slice(100, 200), slice(3, 4)])
def test_any_share_of_shuffled_groups_keeps_its_weights(bits, symmetric, size, share):
    groups = (torch.arange(200) // size)[torch.randperm(200)]
    codes, scales, zeros, wanted = checkpoints.draw(70, 200, bits, size, symmetric, groups)
    parts = codes.byte()[:, share], scales, None if symmetric else zeros.byte(), bits
    weight, order = words.regrouped(*parts, groups[share], size)
    # Each column adds to the input that it reads, so a filler that is not zero would show.
    columns = weights.dequantise(weight, 70, len(order))
    assert torch.zeros_like(wanted[:, share]).index_add(1, order, columns).equal(wanted[:, share])


def test_whole_groups_need_no_fillers_even_if_the_last_is_short():
    codes, scales, zeros, _ = checkpoints.draw(8, 200, 4, 64, False)
    parts = codes.byte(), scales, zeros.byte(), 4, torch.arange(200) // 64
    weight, order = words.regrouped(*parts, 64)
    assert order.tolist() == list(range(200)) and weight.group_size == 64


def test_a_reordered_product_in_a_graph(monkeypatch):
    monkeypatch.setattr(quantised.reloading, "install", lambda: None)  # that needs vLLM
    groups = (torch.arange(96) // 16)[torch.randperm(96)]
    codes, scales, zeros, wanted = checkpoints.draw(40, 96, 4, 16, False, groups)
    weight, order = words.regrouped(codes.byte(), scales, zeros.byte(), 4, groups, 16)
    layer, x = torch.nn.Module(), torch.randn(2, 3, 96)
    quantised.hold(layer, weight, 40, order)
    traced = torch.compile(quantised.multiply, backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(traced(layer, x), x @ wanted.T)
