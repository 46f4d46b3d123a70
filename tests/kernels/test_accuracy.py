"""Every op against its reference. Each combination costs a kernel build, so few are crossed."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import flagops
from flagops.bench.ops.accuracy import Expectation, duplicate, same_memory
from flagops.cases import LAYOUTS, Inputs, tensors_in
from flagops.lowering import triton_api
from flagops.registry import OPS
from flagops.runtime import settings as runtime_settings
from flagops.runtime.plan import Target
from flagops.runtime.spec import dtype_name

MODES = {
    "native": {},
    "checked": {"checked": True},
    "checked_gpu_tiles": {"checked": True, "gpu_tiles": True},
}


def combinations():
    """Each mode runs the plainest case in every dtype, and the others in a dtype of its own."""
    for op in OPS.values():
        for turn, mode in enumerate(MODES):
            for number, shape in enumerate(op.cases.accuracy):
                for dtype in [op.dtypes[turn % len(op.dtypes)]] if number else op.dtypes:
                    name = f"{op.name}-{mode}-{dtype_name(dtype)}-{number}"
                    yield pytest.param(op, mode, dtype, shape, id=name)


def assert_matches(op, arguments, function=None):
    difference = Expectation(op, arguments).compare(function or getattr(flagops.ops, op.name))
    assert difference.passed, difference


@pytest.mark.parametrize(("op", "mode", "dtype", "shape"), list(combinations()))
def test_matches_the_reference(op, mode, dtype, shape, device):
    with runtime_settings.configured(**MODES[mode]):
        for seed in (0, 1):  # the second call replays the first one's plan on other values
            assert_matches(op, op.cases.make(Inputs(dtype, device, seed=seed), **shape))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_honours_strides(op, layout, sample):
    with runtime_settings.configured(checked=True):
        assert_matches(op, sample(op, layout))


def test_random_shapes_and_layouts(op, device):
    sizes = {name: st.sampled_from(values) for name, values in op.cases.ranges.items()}

    @settings(max_examples=20)
    @given(st.fixed_dictionaries(sizes), st.sampled_from(LAYOUTS), st.integers(0, 99))
    def check(shape, layout, seed):
        inputs = Inputs(op.dtypes[0], device, layout, seed)
        assert_matches(op, op.cases.make(inputs, **{**op.cases.accuracy[0], **shape}))

    check()


def test_rows_past_32_bit_offsets(op, device):
    """Each narrow tensor in turn has its rows spread over 2**31 elements of untouched memory."""
    narrowest = min(op.dtypes, key=lambda dtype: dtype.itemsize)
    arguments = op.cases.make(Inputs(narrowest, device), **op.cases.accuracy[0])

    def spread_call(place, *actual):
        near = tensors_in(actual)[place]
        stride = (2**31 // (len(near) - 1) // 16 + 1) * 16
        far = near.new_empty_strided(near.shape, (stride, *near.stride()[1:])).copy_(near)
        op.runner.call(*tree_map_only(torch.Tensor, lambda x: far if x is near else x, actual))
        near.copy_(far)

    # Every row touches a page, which may be a huge one, so long tables are left out.
    places = [
        place
        for place, tensor in enumerate(tensors_in(arguments))
        if tensor.ndim > 1 and 2 < len(tensor) <= 128 and tensor.itemsize <= narrowest.itemsize
    ]
    assert places, "the first accuracy case needs a tensor of 3 to 128 rows"
    for place in places:
        assert_matches(op, arguments, partial(spread_call, place))
        torch.cuda.empty_cache()  # other test processes share the GPU


def test_empty_batch(op, sample):
    arguments = sample(op, tokens=0)
    before = duplicate(arguments)
    op.runner.call(*arguments)
    if same_memory(arguments, before):
        assert op.runner.launches(arguments, Target("sm_90", True, 132))[0] == []
    else:  # there is a result even so, such as a count of zero
        assert_matches(op, before)
    assert_matches(op, sample(op))


class TorchWork(TorchDispatchMode):
    """Records the torch operators that are given a tensor with values."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "aten" and any(not x.is_meta for x in tensors_in(args)):
            self.operators.append(operator.overloadpacket.__name__)
        return operator(*args, **kwargs or {})


def test_a_kernel_does_the_work(op, sample):
    arguments, calls = sample(op), op.runner.calls
    before = duplicate(arguments)
    op.runner.forget()
    with TorchWork() as ours:
        op.runner.call(*arguments)
    assert not same_memory(arguments, before)
    assert not ours.operators
    assert op.runner.calls == calls + 1
    with TorchWork() as theirs:
        op.reference(*before)
    assert theirs.operators


def test_batch_sizes_share_their_kernels(op, sample):
    def kernels(tokens):
        steps, _ = op.runner.launches(
            sample(op, device="meta", tokens=tokens), Target("cpu", False, 2)
        )
        return {triton_api.specialise(x.kernel, x.arguments.values())[0] for x in steps}

    warm = kernels(2)
    assert warm
    for tokens in (1, 3, 16, 17):
        assert kernels(tokens) <= warm, tokens
