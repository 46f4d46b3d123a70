"""Runs a bare kernel through the CPU lowering."""

import torch

from flagops.runtime.cpu.program import CpuProgram
from flagops.runtime.plan import Launch
from flagops.runtime.spec import TensorSpec


def run(kernel, grid, *arguments, checked=False, work=0):
    tensors = []

    def described(name, value):
        if not isinstance(value, torch.Tensor):
            return value
        tensors.append(value)
        layout = tuple(value.shape), value.stride()
        return TensorSpec(name, len(tensors) - 1, value.dtype, *layout, value.device)

    named = {n: described(n, value) for n, value in zip(kernel.arg_names, arguments, strict=True)}
    shared = {slot: x.untyped_storage().data_ptr() for slot, x in enumerate(tensors)}
    CpuProgram([Launch(kernel, grid, work=work, **named)], checked, shared)(tensors)
