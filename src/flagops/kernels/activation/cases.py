"""Cases for the activations."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from flagops.cases import Arguments, Cases, Inputs, Model, at_sizes


def _make(
    parts: int, settings: tuple[float, ...], inputs: Inputs, tokens: int, width: int
) -> Arguments:
    return inputs.output(tokens, width), inputs.normal(tokens, parts * width, std=2), *settings


def _cases(
    parts: int, *settings: float, needs: Callable[[Model], bool], small: bool = False
) -> Cases:
    sizes = {"Llama-3-8B": (32, 1, 1024), "SmolLM2-135M": (32,) * small}
    return Cases(
        make=partial(_make, parts, settings),
        accuracy=[{"tokens": 3, "width": 1536}, {"tokens": 2, "width": 5003}],
        benchmark=at_sizes(lambda model: {"width": model.intermediate}, sizes, needs=needs),
        ranges={"tokens": range(6), "width": range(2, 9000)},
    )


silu_and_mul = _cases(2, needs=lambda model: model.activation in ("silu", "swish"), small=True)
gated = _cases(2, needs=lambda model: model.gated and "gelu" in model.activation)
fatrelu_and_mul = _cases(2, 0.25, needs=lambda model: model.activation == "fatrelu")
swigluoai_and_mul = _cases(2, 1.702, 3.0, needs=lambda model: model.clamps)
silu_and_mul_with_clamp = _cases(2, 3.0, 1.702, 0.5, needs=lambda model: model.clamps)
ungated = _cases(1, needs=lambda model: not model.gated and "gelu" in model.activation)
relu_squared = _cases(1, needs=lambda model: model.activation == "relu2")


def _make_output_gate(inputs: Inputs, tokens: int, width: int) -> Arguments:
    return *_make(1, (), inputs, tokens, width), inputs.normal(tokens, width, std=2)


fused_sigmoid_gate_mul = replace(_cases(1, needs=lambda model: False), make=_make_output_gate)
