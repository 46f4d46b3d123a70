"""A replay gives the very bits that the same code gives in torch."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from tiny_engines import random_model
from torch.nn import functional

import flagops
from flagops import ops
from flagops.runtime import settings

FLOATS = torch.float32, torch.bfloat16, torch.float16


def scrambled(x):
    if x.is_floating_point():
        return x.copy_(torch.randn(x.shape) * 10 ** torch.randint(-3, 3, x.shape).float())
    return x.copy_(torch.randint(0, 5, x.shape))


def replayed(function, *inputs):
    """Captures on some values, and compares replays on others."""
    torch.manual_seed(0)
    graph, inputs = flagops.Graph(), list(map(scrambled, inputs))
    with flagops.graph(graph):
        result = function(*inputs)
    for _ in range(2):
        copies = [scrambled(x).clone() for x in inputs]
        graph.replay()
        wanted = function(*copies)
        torch.testing.assert_close(
            (result, inputs), (wanted, copies), rtol=0, atol=0, equal_nan=True
        )
    return graph


@pytest.mark.parametrize("dtype", FLOATS)
def test_arithmetic_is_native(dtype):
    def function(a, b, column):
        scalars = [(a * n, a / n, a + n, a - n) for n in (3, 0.1, 1.7321, -1234.567)]
        a += b * column
        return a + b, a - b[0], a * b, a / b, -a, scalars

    inputs = (torch.empty(shape, dtype=dtype) for shape in [(5, 301), (5, 301), (5, 1)])
    assert not replayed(function, *inputs).callbacks


def test_casts_and_copies_are_native():
    def function(x, ids, cache):
        cache[1:3, ::2] = x[0, :2, :3]
        casts = [x.to(a).to(b) for a, b in itertools.permutations(FLOATS, 2)]
        turned = x.permute(2, 0, 1).reshape(-1), x.transpose(0, 1).contiguous()
        joined = torch.cat([x, x[:, :1]], 1), torch.stack([ids, ids], -1)
        return casts, turned, joined, ids.float(), ids.int(), x.bfloat16() * x

    inputs = torch.empty(3, 4, 70), torch.empty(9, dtype=torch.int64), torch.empty(4, 6)
    assert not replayed(function, *inputs).callbacks


def test_constants_start_afresh_in_each_replay():
    def function(x):
        made = (
            torch.zeros(4),
            torch.full_like(x, 2.5),
            torch.arange(4.0),
            torch.tensor([1.0, 2, 3, 4]),
        )
        return [constant.add_(x) for constant in made]

    assert not replayed(function, torch.empty(4)).callbacks


def test_an_embedding_is_native_and_checks_its_ids():
    table, ids = torch.empty(5, 300), torch.empty(2, 3, dtype=torch.int64)
    graph = replayed(lambda x, i: (functional.embedding(i, x), x.index_select(0, i[0])), table, ids)
    assert (graph.launches, graph.callbacks) == (2, {})
    ids[1, 1] = 5
    with pytest.raises(IndexError, match=r"embedding: index: expected values in \[0, 5\), got 5"):
        graph.replay()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_other_ops_go_back_to_torch(mode):
    def function(x, weight, ids):
        y = functional.linear(x + 1, weight).sigmoid_()
        best, places = y.topk(2)
        x[ids] = x.softmax(-1)[ids]
        return torch.add(best, best, alpha=3), places * 2, x.bfloat16().mul_(x), y.double() / 3

    with mode():
        inputs = torch.empty(6, 8), torch.empty(7, 8), torch.empty(2, dtype=torch.int64)
        graph = replayed(function, *inputs)
    assert graph.callbacks["aten.topk.default"] == graph.callbacks["aten.sigmoid_.default"] == 1


def test_random_numbers_are_drawn_again():
    graph = flagops.Graph()
    with flagops.graph(graph):
        noise = torch.randn(50) * 2
    torch.manual_seed(3)
    graph.replay()
    torch.manual_seed(3)
    assert torch.equal(noise, torch.randn(50) * 2)


def norms(x, weight):
    for op in (ops.rms_norm, torch.ops.flagops.rms_norm, ops.rms_norm):
        op(out := torch.empty_like(x), x, weight, 1e-6)
        x = out + x
    return x


def test_our_ops_are_launches_and_are_counted():
    graph = replayed(norms, x := torch.empty(3, 128), weight := torch.empty(128))
    assert (graph.launches, graph.callbacks) == (6, {})
    before = flagops.status()["rms_norm"].calls
    graph.replay()
    assert flagops.status()["rms_norm"].calls == before + 3
    with settings.configured(checked=True):
        assert replayed(norms, x, weight).launches == 0


@triton.jit
def scale_kernel(out, x, factor, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) * factor, at < count)


def test_any_triton_kernel_is_a_launch():
    def function(x):
        for factor in (2.5, -3.0):
            scale_kernel[(4,)](out := torch.empty_like(x), x + 1, factor, len(x), 64)
            x = out
        return x

    with flagops.on_cpu():
        graph = replayed(function, torch.empty(200))
    assert (graph.launches, graph.callbacks) == (4, {})


@torch.library.custom_op("graph_tests::by_numpy", mutates_args=())
def by_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * int(x.argmax()))


def test_a_custom_op_is_called_whole():
    graph = replayed(lambda x: by_numpy(x * 2) + 1, torch.empty(9))
    assert graph.callbacks == {"graph_tests.by_numpy.default": 1}


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_model_that_it_knows_nothing_of(kind):
    model, mask = random_model(kind), torch.full((1, 1, 7, 7), -1e9).triu(1)
    with torch.no_grad():
        ids = torch.empty(1, 7, dtype=torch.int64)
        graph = replayed(lambda x: model(x, attention_mask=mask, use_cache=False).logits, ids)
    assert graph.launches > graph.callbacks.total()
