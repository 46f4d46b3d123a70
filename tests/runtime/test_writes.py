"""What an op's writes mean for its other arguments, and for autograd."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

import flagops
from flagops import ops
from flagops.bench.ops.accuracy import duplicate, same_memory
from flagops.cases import Inputs
from flagops.errors import ArgumentError, UnsupportedError
from flagops.registry import OPS
from flagops.runtime import tensors
from flagops.runtime.plan import Launch
from flagops.runtime.runner import Runner
from flagops.runtime.schema import Schema


def written_slots(op, arguments):
    return [spec.slot for spec in op.schema.describe(arguments)[1] if spec.written]


def substituted(arguments, new):
    every = iter([new.get(slot, x) for slot, x in enumerate(tensors.each(arguments))])

    def put(value):
        if isinstance(value, list | tuple):
            return list(map(put, value))
        return next(every) if isinstance(value, torch.Tensor) else value

    return put(arguments)


def overlaid(output, other):
    """Dense views like these two that start at one address, and hold `other`'s values."""
    memory = torch.zeros(max(output.nbytes, other.nbytes), dtype=torch.uint8)
    first, second = (memory[: x.nbytes].view(x.dtype).view(x.shape) for x in (output, other))
    second.copy_(other)
    return first, second


def test_arguments_that_share_memory_act_as_copies_or_are_refused(op):
    arguments = op.cases.make(Inputs(op.dtypes[0]), **op.cases.accuracy[0])
    given, outputs = list(tensors.each(arguments)), written_slots(op, arguments)
    for output, other in itertools.product(outputs, range(len(given))):
        if output == other or not given[other].numel():
            continue
        views = dict(zip((output, other), overlaid(given[output], given[other]), strict=True))
        together = substituted(duplicate(arguments), views)
        apart = duplicate(together)
        try:
            op.runner.call(*together)
        except ArgumentError as error:
            assert other in outputs and "memory apart" in str(error)
            assert same_memory(together, apart)
            continue
        op.runner.call(*apart)
        for slot in outputs:
            actual, wanted = (list(tensors.each(x))[slot] for x in (together, apart))
            assert torch.equal(
                *(x.contiguous().flatten().view(torch.uint8) for x in (actual, wanted))
            )


def test_an_own_op_need_not_be_written_for_use_in_place():
    @triton.jit
    def reverse(out_ptr, x_ptr):
        tl.store(out_ptr + tl.program_id(0), tl.load(x_ptr + 3 - tl.program_id(0)))

    def launcher(target, out, x):
        yield Launch(reverse, (4,), out=out, x=x)

    def function(out, x):
        for i in range(4):
            out[i] = x[3 - i]

    schema = Schema("reverse", "(Tensor(a!) out, Tensor x) -> ()")
    for runner in (Runner("reverse", schema, lambda f=f: f) for f in (launcher, function)):
        for _ in range(3):
            runner.call(x := torch.arange(4.0), x)
            assert x.tolist() == [3, 2, 1, 0]


def test_a_norm_in_place_replays_without_a_copy(monkeypatch):
    x = torch.randn(4, 64)
    for _ in range(3):
        ops.rms_norm(x, x, None, 0.0)
    monkeypatch.setattr(OPS["rms_norm"].runner, "_run", None)
    ops.rms_norm(x.fill_(3), x, None, 0.0)
    torch.testing.assert_close(x, torch.ones(4, 64))


def test_outputs_count_as_changed_and_must_not_require_grad(op):
    arguments = duplicate(op.cases.make(Inputs(op.dtypes[0]), **op.cases.accuracy[0]))
    given, outputs = list(tensors.each(arguments)), written_slots(op, arguments)
    for call in [getattr(ops, op.name)] * 3 + [getattr(torch.ops.flagops, op.name)]:
        versions = [x._version for x in given]
        call(*arguments)
        assert [slot for slot, x in enumerate(given) if x._version > versions[slot]] == outputs
        for output in (given[slot] for slot in outputs if given[slot].is_floating_point()):
            before = duplicate(arguments)
            output.requires_grad_()
            with pytest.raises(UnsupportedError, match=f"^{op.name}: .*requires grad"):
                call(*arguments)
            output.requires_grad_(False)
            assert same_memory(arguments, before)


def recorded_norm(*arguments):
    graph, out = flagops.Graph(), arguments[0]
    with flagops.graph(graph):
        ops.rms_norm(*arguments)
    version = out.is_inference() or out._version
    graph.replay()
    assert out.is_inference() or out._version > version


def compiled_norm(*arguments):
    torch.compile(lambda *x: ops.rms_norm(*x), backend="aot_eager")(*arguments)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("norm", [ops.rms_norm, recorded_norm, compiled_norm])
def test_a_backward_pass_notices_that_what_it_saved_was_written(norm, mode):
    for _ in range(3):
        saved = torch.randn(2, 4, 64, requires_grad=True).exp()
        with mode():
            norm(saved[1], torch.ones(4, 64), None, 0.0)
        assert (saved[1] == 1).all()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.sum().backward()
    with pytest.raises(RuntimeError, match=r"rms_norm: result: .*requires grad"):
        norm(saved[0], torch.ones(4, 64), None, 0.0)


def test_inference_tensors_and_inputs_that_require_grad_replay(monkeypatch):
    weight, x = torch.nn.Parameter(torch.ones(64)), torch.ones(4, 64)
    with torch.inference_mode():
        out = torch.zeros(4, 64)
    for _ in range(3):
        ops.rms_norm(out, x, weight, 0.0)
    monkeypatch.setattr(OPS["rms_norm"].runner, "_run", None)
    ops.rms_norm(out, -x, weight, 0.0)
    assert (out == -1).all()
