"""Every op under torch.compile, and in a GPU's graphs and streams."""

import pytest
import torch

import flagops
from flagops.bench.ops.accuracy import Expectation, duplicate
from flagops.cases import Inputs, tensors_in
from flagops.registry import OPS


def compiled(op, backend):
    torch.compiler.reset()
    function = getattr(flagops.ops, op.name)
    return torch.compile(lambda *arguments: function(*arguments), backend=backend, fullgraph=True)


def test_opcheck(op, sample, monkeypatch):
    def widened(x):
        return x.float() if x.is_floating_point() and x.itemsize == 1 else x

    # opcheck looks for changed arguments with allclose, which torch lacks for float8.
    close = torch.allclose
    monkeypatch.setattr(
        torch, "allclose", lambda a, b, **rest: close(widened(a), widened(b), **rest)
    )
    results = torch.library.opcheck(getattr(torch.ops.flagops, op.name).default, sample(op))
    assert set(results.values()) == {"SUCCESS"}


def test_compiles_whole(op, sample):
    function = compiled(op, "aot_eager")
    for tokens in (2, 7):
        calls = op.runner.calls
        assert Expectation(op, sample(op, tokens=tokens)).compare(function).passed
        assert op.runner.calls == calls + 1


@pytest.mark.parametrize(
    "name", [name for name, op in OPS.items() if op.schema.parameters[-1].has_default]
)
def test_compiles_with_optional_arguments_omitted(name, sample):
    op = OPS[name]
    function = compiled(op, "aot_eager")
    required = sum(not parameter.has_default for parameter in op.schema.parameters)
    for count in {required, len(op.schema.parameters) - 1}:
        expectation = Expectation(op, op.schema.complete(sample(op)[:count]))
        assert expectation.compare(lambda *full, count=count: function(*full[:count])).passed


def test_inductor_keeps_the_mutations_of_rotary_embedding(sample):
    op = OPS["rotary_embedding"]
    function = compiled(op, "inductor")
    for tokens in (2, 7):
        assert Expectation(op, sample(op, tokens=tokens)).compare(function).passed


def copy_tensors(sources, destinations):
    for source, destination in zip(tensors_in(sources), tensors_in(destinations), strict=True):
        destination.copy_(source)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "shape"),
    [
        pytest.param(op, shape, id=f"{op.name}-{number}")
        for op in OPS.values()
        for number, shape in enumerate(op.cases.accuracy)
    ],
)
def test_graph_replay_sees_new_values(op, shape, device):
    def make(tokens, seed):
        return op.cases.make(Inputs(op.dtypes[0], device, seed=seed), **{**shape, "tokens": tokens})

    op.runner.call(*make(2, 0))
    captured, fresh, graph = make(7, 0), make(7, 1), torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        op.runner.call(*captured)
    for tensor in tensors_in(fresh):
        if not tensor.ndim and tensor.is_floating_point():
            tensor.mul_(2)  # a scale

    def replay(*arguments):
        copy_tensors(arguments, captured)
        graph.replay()
        copy_tensors(captured, arguments)

    with torch.cuda.device(device):
        assert Expectation(op, fresh).compare(replay).passed


@pytest.mark.gpu
def test_runs_on_the_tensors_device_and_current_stream(op, sample):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    current, stream = torch.cuda.current_device(), torch.cuda.Stream(device)

    def on_side_stream(*arguments):
        late = duplicate(arguments)
        op.runner.call(*duplicate(arguments))  # compiles, which would outlast the sleep
        for tensor in tensors_in(arguments):
            tensor.zero_()
        torch.cuda.synchronize(device)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # a launch on any other stream would see the zeros
            copy_tensors(late, arguments)
            with torch.cuda.device(current):
                op.runner.call(*arguments)
                assert torch.cuda.current_device() == current
        stream.synchronize()

    assert Expectation(op, sample(op, device=device)).compare(on_side_stream).passed
