"""Tensors that are not plain, separate memory are served or refused, also once a plan is stored."""

import itertools
import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import flagops
from flagops.bench.ops.accuracy import duplicate
from flagops.cases import Inputs
from flagops.errors import ArgumentError, UnsupportedError
from flagops.runtime import overlap
from flagops.runtime.spec import TensorSpec


def norm(x, out=None):
    out = torch.zeros(x.shape) if out is None else out
    flagops.ops.rms_norm(out, x, None, 1e-6)
    return out


def assert_normed(out, x):
    torch.testing.assert_close(out, torch.rms_norm(x, x.shape[-1:], eps=1e-6))


@pytest.fixture
def x():
    """Plain calls have stored their plans, for this layout and for that of `imag`."""
    x = torch.randn(4, 64)
    for _ in range(3):
        norm(x), norm(torch.randn(4, 64, 2)[..., 1])
    return x


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_the_op(x, pre_dispatch):
    graph = make_fx(lambda x: norm(x), pre_dispatch=pre_dispatch)(x)
    assert "flagops.rms_norm" in graph.code
    assert_normed(graph(x + 1), x + 1)


def test_lazy_values_are_read_rightly_and_never_written(x):
    negated = torch.randn(4, 64, dtype=torch.complex64).conj().imag
    for _ in range(3):
        assert_normed(norm(negated), negated.resolve_neg())
        assert not norm(torch._efficientzerotensor(4, 64), torch.ones(4, 64)).any()
        with pytest.raises(UnsupportedError, match=r"rms_norm: \w+: .*negated"):
            norm(x, negated)


def test_a_subclass_that_knows_the_op_is_served(x):
    out = TwoTensor(torch.zeros(4, 64), torch.zeros(4, 64))
    norm(TwoTensor(x, x + 1), out)
    assert_normed(out.b, x + 1)


def freed(x):
    view = x.repeat(2, 1)[4:]
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda f, x: f(torch.masked.masked_tensor(x, x > -99)), "MaskedTensor"),
        (lambda f, x: f(torch._to_functional_tensor(x)), "transform"),
        (lambda f, x: torch.func.functionalize(f)(x), "transform"),
        (lambda f, x: torch.vmap(f)(x[None]), "transform"),
        (lambda f, x: f(torch.nested.nested_tensor([x, x])), "nested"),
        (lambda f, x: f(freed(x)), "freed"),
    ],
)
def test_a_tensor_without_memory_is_refused(x, call, cause):
    out = torch.zeros(4, 64)
    with pytest.raises(UnsupportedError, match=f"rms_norm: input: .*{cause}"):
        call(lambda x: norm(x, out), x)
    assert not out.any()


@pytest.mark.parametrize("shift", [0, 1, 64, -64, 255, 256])
def test_an_input_that_overlaps_the_output_is_read_first(x, shift):
    for _ in range(3):
        memory = torch.randn(768)
        given, out = (memory[start : start + 256].view(4, 64) for start in (256, 256 + shift))
        before = given.clone()
        assert_normed(norm(given, out), before)


def test_interleaved_views_replay_natively_without_a_copy(monkeypatch):
    given, out = torch.randn(4, 2, 64).unbind(1)
    for _ in range(3):
        norm(given, out)
    monkeypatch.setattr(flagops.registry.OPS["rms_norm"].runner, "_run", None)
    assert_normed(norm(given.add_(1), out), given)


def test_outputs_that_overlap_are_refused(x):
    memory = torch.ones(5, 64)
    with pytest.raises(ArgumentError, match=r"fused_add_rms_norm: input: .*overlaps it in part"):
        flagops.ops.fused_add_rms_norm(memory[1:], memory[:4], torch.ones(64), 1e-6)
    with pytest.raises(ArgumentError, match=r"fused_add_rms_norm: residual: .*the same tensor"):
        flagops.ops.fused_add_rms_norm(memory, memory, torch.ones(64), 1e-6)
    with pytest.raises(ArgumentError, match="elements are distinct"):
        norm(x, memory.as_strided((4, 64), (32, 1)))
    assert (memory == 1).all()


def test_shared_and_repeated_bytes_are_those_that_counting_finds():
    rng = random.Random(0)

    def layout():
        rank, dtype = rng.randint(0, 3), rng.choice([torch.int8, torch.int32])
        shape, strides = (tuple(rng.choices(x, k=rank)) for x in (range(1, 5), range(14)))
        elements = torch.arange(200).as_strided(shape, strides).flatten().tolist()
        used = [n * dtype.itemsize + byte for n in elements for byte in range(dtype.itemsize)]
        return TensorSpec("x", 0, dtype, shape, strides, torch.device("cpu")), used

    for _ in range(3000):
        (a, left), (b, right), distance = layout(), layout(), rng.randrange(30)
        assert overlap.share(a, b, distance) == bool(set(left) & {x + distance for x in right})
        assert overlap.has_repeats(a) == (len(set(left)) < len(left))


def test_an_op_in_place_equals_one_on_copies(op):
    """For every input that an output could stand for."""
    for shape in op.cases.accuracy[:3]:
        arguments = list(op.cases.make(Inputs(op.dtypes[0]), **shape))
        kinds = {
            i: (x.dtype, x.shape)
            for i, x in enumerate(arguments)
            if isinstance(x, torch.Tensor) and x.is_floating_point()
        }
        written = {i for i in kinds if op.schema.parameters[i].mutated}
        for out, given in itertools.product(written, kinds.keys() - written):
            if kinds[out] == kinds[given]:
                apart, together = list(duplicate(arguments)), list(duplicate(arguments))
                apart[out], together[out] = apart[given].clone(), together[given]
                op.runner.call(*apart), op.runner.call(*together)
                torch.testing.assert_close(
                    together[out], apart[out], rtol=0, atol=0, equal_nan=True
                )
