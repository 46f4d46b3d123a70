"""A graph does the block's work on live memory, or says why it cannot."""

import ctypes
import threading
import weakref

import numpy as np
import pytest
import torch

import flagops
from flagops.errors import ArgumentError, UnsupportedError


def captured(function, pool=None):
    graph = flagops.Graph()
    with flagops.graph(graph, pool):
        result = function()
    return graph, result


def written_by_c(x):
    out = torch.empty_like(x)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out


OBSTACLES = {
    "item": (lambda x: x * x[0].item(), "a read of values with aten._local_scalar_dense"),
    "if": (lambda x: x if x.sum() > 0 else -x, "a read of values"),
    "tolist": (lambda x: x * max(x.tolist()), r"a read of values with tolist\(\)"),
    "numpy": (lambda x: x * np.asarray(x).max(), r"a read of values with numpy\(\)"),
    "mask": (lambda x: x[x > 1], "a read of values with aten.index"),
    "nonzero": (lambda x: x.nonzero(), "a read of values with aten.nonzero"),
    "sparse": (lambda x: x.to_sparse().to_dense(), "not plain memory"),
    "raw": (lambda x: written_by_c(x) + 1, "memory that nothing in sight has written"),
}


@pytest.mark.parametrize("name", OBSTACLES)
def test_what_cannot_be_replayed_still_runs_and_is_named(name):
    (function, reason), x, graph = OBSTACLES[name], torch.arange(1.0, 5), flagops.Graph()
    with pytest.raises(UnsupportedError, match=f"graph: cannot capture .*{reason}.*test_safety.py"):
        with flagops.graph(graph):
            result = function(x)
    assert torch.equal(result, function(x))
    with pytest.raises(ArgumentError, match="expected a captured graph, got an empty one"):
        graph.replay()


def test_a_result_from_unseen_code_and_a_freed_input_are_refused():
    state = [torch.ones(4)]
    with pytest.raises(UnsupportedError, match="a result that nothing in sight has written"):
        captured(lambda: written_by_c(state[0]))
    with pytest.raises(UnsupportedError, match="a block that frees one of its inputs"):
        captured(lambda: state.append(state.pop() + 1))


CHANGES = {
    "replaced": lambda layer: setattr(layer, "weight", torch.nn.Parameter(torch.ones(8, 8))),
    "swapped": lambda layer: setattr(layer.weight, "data", torch.ones(8, 8)),
    "freed": lambda layer: layer.weight.untyped_storage().resize_(0),
    "cache": lambda layer: setattr(layer, "cache", torch.zeros(2, 8)),
    "grown": lambda layer: layer.cache.resize_(2000, 8),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_memory_that_has_gone_is_never_touched(change):
    layer, x, count = torch.nn.Linear(8, 8), torch.ones(2, 8), torch.zeros(1)
    layer.cache, old = torch.zeros(2, 8), layer.weight.detach()
    graph, _ = captured(
        lambda: (count.add_(1), layer.cache.copy_(layer.weight[0] * layer(x)).sum())
    )
    graph.replay()
    CHANGES[change](layer)
    with pytest.raises(ArgumentError, match=r"Graph.replay: .* freed, resized or replaced"):
        graph.replay()
    assert count == 2 and old is not None


def test_a_graph_keeps_no_input_alive_but_its_own_results():
    x = torch.ones(4)
    graph, result = captured(lambda: x * 2)  # noqa: F821
    inputs, results = weakref.ref(x.untyped_storage()), weakref.ref(result.untyped_storage())
    del x, result
    assert inputs() is None and results() is not None
    graph.reset()
    assert results() is None


def test_dead_buffers_are_used_again_within_and_between_graphs():
    def chain(x):
        for _ in range(40):
            x = x * 0.5 + 1
        return x

    pool, graphs = flagops.Graph().pool(), []
    for size in range(1000, 1024):
        x = torch.zeros(size)
        graphs.append((x, *captured(lambda x=x: chain(x), pool)))
    assert len(pool.at_least(0)) <= 2 * 4096
    for x, graph, _ in graphs:
        x.fill_(len(x) * 2.0**36)
        graph.replay()
    assert all(torch.equal(result, chain(x)) for x, _, result in graphs)


def test_memory_whose_address_was_taken_stays_there():
    def function():
        addresses.append((y := x * 2).data_ptr())
        return y + 1

    x, addresses = torch.ones(4), []
    graph, _ = captured(function)
    x.fill_(5)
    graph.replay()
    assert list((ctypes.c_float * 4).from_address(addresses[0])) == [10] * 4


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_capture_that_is_cut_short_leaves_nothing_behind(error):
    x, methods = torch.ones(4), dict(vars(torch.Tensor))
    graph, _ = captured(lambda: x * 2)
    with pytest.raises(error), flagops.graph(graph):
        x * 3
        raise error
    assert dict(vars(torch.Tensor)) == methods and graph.launches == 0
    assert captured(lambda: x * 2)[0].launches == 1


def test_other_threads_are_not_captured():
    def function():
        (thread := threading.Thread(target=lambda: other.add_(other.tolist()[0]))).start()
        thread.join()
        return x * 2

    x, other = torch.ones(4), torch.ones(1)
    captured(function)[0].replay()
    assert other == 2


def test_a_replay_raises_the_version_of_what_it_writes():
    x, weight = torch.ones(4), torch.ones(4, requires_grad=True)
    graph, _ = captured(lambda: x[:2].add_(1))
    loss = (x * weight).sum()
    graph.replay()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bad_arguments():
    with pytest.raises(
        ArgumentError, match=r"graph: graph: expected a flagops\.Graph, got NoneType"
    ):
        flagops.graph(None).__enter__()
    with pytest.raises(
        ArgumentError, match=r"graph: pool: expected a Graph's pool\(\) or None, got int"
    ):
        captured(list, 3)
    with pytest.raises(ArgumentError, match="expected one capture at a time"):
        captured(lambda: captured(list))
