"""Wrong arguments, derived from each op's schema."""

import pytest
import torch

import flagops
from flagops.bench.ops.accuracy import duplicate, same_memory
from flagops.cases import Inputs
from flagops.registry import OPS

FAULTS = {
    "dtype": lambda x: torch.zeros_like(x, dtype=torch.complex64),
    "rank": lambda x: x.expand(2, 1, 1, *x.shape).clone(),
    "device": lambda x: x.to("meta"),
    "type": lambda x: 7,
}


def spoilt(arguments, place, fault):
    value = arguments[place]
    wrong = [fault(value[0]), *value[1:]] if isinstance(value, list) else fault(value)
    return (*arguments[:place], wrong, *arguments[place + 1 :])


def cases_with(op, place, device):
    for shape in op.cases.accuracy:
        arguments = op.schema.complete(op.cases.make(Inputs(op.dtypes[0], device), **shape))
        if arguments[place] is not None:
            yield arguments


def parameters(wanted):
    return [
        pytest.param(op, place, id=f"{op.name}-{parameter.name}")
        for op in OPS.values()
        for place, parameter in enumerate(op.schema.parameters)
        if wanted(parameter)
    ]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("op", "place"), parameters(lambda p: "Tensor" in p.kind))
def test_wrong_tensor(op, place, fault, device):
    """Some case must refuse it. Others may not use the argument, as with scales without fp8."""
    name = op.schema.parameters[place].name
    if fault == "device" and op.mixed_devices:
        name = "meta"
    for arguments in reversed(list(cases_with(op, place, device))):
        before = duplicate(arguments)
        try:
            getattr(flagops.ops, op.name)(*spoilt(arguments, place, FAULTS[fault]))
        except (ValueError, NotImplementedError) as error:
            if isinstance(error, NotImplementedError) and "fp8" in str(error):
                raise
            assert str(error).startswith(f"{op.name}: ") and name in str(error)
            assert same_memory(arguments, before)
            return
    pytest.fail(f"no accuracy case refuses a wrong {fault} of {name}")


@pytest.mark.parametrize(("op", "place"), parameters(lambda p: p.kind != "Tensor"))
def test_wrong_type_of_scalar_or_list(op, place, sample, refused):
    arguments = list(op.schema.complete(sample(op)))
    arguments[place] = b"bytes"
    refused(op.name, arguments, f"{op.schema.parameters[place].name}: expected .*, got bytes")


@pytest.mark.parametrize(("op", "place"), parameters(lambda p: p.mutated))
def test_output_that_overlaps_itself(op, place, device, refused):
    arguments = next(cases_with(op, place, device))
    overlapping = spoilt(arguments, place, lambda x: x[:1].expand(2, *x.shape[1:]))
    refused(op.name, overlapping, f"{op.schema.parameters[place].name}.*elements are distinct")


def test_wrong_number_of_arguments(op, sample, refused):
    refused(op.name, (), f"got no {op.schema.parameters[0].name}", TypeError)
    refused(op.name, (*op.schema.complete(sample(op)), 1), r"got \d+ arguments", TypeError)
    with pytest.raises(TypeError, match=f"{op.name}: .*unexpected colour"):
        getattr(flagops.ops, op.name)(*sample(op), colour=1)
