"""An op's torch schema, as a check of Python arguments."""

from __future__ import annotations

import functools
import inspect
import keyword
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from flagops.checks import expected
from flagops.errors import UnsupportedError
from flagops.runtime import tensors
from flagops.runtime.spec import TensorSpec

_REQUIRED = object()
_SCALARS: dict[str, tuple[Any, Any]] = {
    "int": (numbers.Integral, int),
    "float": (numbers.Real, float),
    "bool": (bool, bool),
    "str": (str, str),
}


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: str  # "Tensor", "List[Tensor]", "int", ...
    optional: bool
    mutated: bool
    default: Any = _REQUIRED

    @property
    def has_default(self) -> bool:
        return self.default is not _REQUIRED


def schema_of(packet: Any) -> torch.FunctionSchema:
    """That of `torch.ops.<namespace>.<name>`."""
    return packet.default._schema  # noqa: SLF001 (torch has no public name for it)


def parameters_of(schema: torch.FunctionSchema) -> tuple[Parameter, ...]:
    def parameter(argument: torch.Argument) -> Parameter:
        kind = str(argument.type)
        optional = kind.startswith("Optional[")
        return Parameter(
            argument.name,
            kind[len("Optional[") : -1] if optional else kind,
            optional,
            bool(argument.alias_info and argument.alias_info.is_write),
            argument.default_value if argument.has_default_value() else _REQUIRED,
        )

    return tuple(map(parameter, schema.arguments))


def _kinds(value: Any) -> str:
    """Without any value: printing a tensor would read it."""
    if not isinstance(value, list | tuple):
        return type(value).__name__
    return f"a list of {', '.join(dict.fromkeys(type(item).__name__ for item in value))}"


class Schema:
    """Built from text such as `(Tensor(a!) logits, Tensor? k) -> ()`; raises ValueError."""

    def __init__(self, name: str, text: str) -> None:
        if not (text.isascii() and text.startswith("(")):
            raise ValueError(f"not a torch schema: expected only ASCII, from '(' on, got {text!r}")
        try:
            parsed = torch.parse_schema(name + text)
        except RuntimeError as error:
            raise ValueError(f"not a torch schema: {str(error).strip().splitlines()[0]}") from None
        self.name = name
        self.text = text
        self.parameters = parameters_of(parsed)
        self.returns = len(parsed.returns)
        if not (self.returns or any(parameter.mutated for parameter in self.parameters)):
            raise ValueError(
                "an op returns tensors, or writes to an argument marked like Tensor(a!)"
            )
        if any(str(result.type) != "Tensor" or result.alias_info for result in parsed.returns):
            raise ValueError("an op returns only new tensors, each written as Tensor")
        if any(argument.kwarg_only for argument in parsed.arguments):
            raise ValueError("keyword-only arguments are not supported")
        if len({parameter.name for parameter in self.parameters}) < len(self.parameters):
            raise ValueError("two arguments have one name")
        for parameter in self.parameters:
            if keyword.iskeyword(parameter.name):
                raise ValueError(f"Python reserves the argument name {parameter.name}")
            if parameter.kind not in ("Tensor", "List[Tensor]", "List[int]", *_SCALARS):
                raise ValueError(f"{parameter.name} has the unsupported type {parameter.kind}")

    def complete(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any] | None = None
    ) -> tuple[Any, ...]:
        """All arguments by position, defaults included."""
        left = dict(keywords or {})
        rest = self.parameters[len(arguments) :]
        values = [left.pop(parameter.name, parameter.default) for parameter in rest]
        missing = [p.name for p, value in zip(rest, values, strict=True) if value is _REQUIRED]
        if left or missing or len(arguments) > len(self.parameters):
            problem = f"{len(arguments)} arguments"
            if left or missing:
                problem = f"unexpected {', '.join(left)}" if left else f"no {', '.join(missing)}"
            names = ", ".join(parameter.name for parameter in self.parameters)
            raise TypeError(f"{self.name}: expected the arguments ({names}), got {problem}")
        return (*arguments, *values)

    def outputs(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        """The tensors that a call writes. Autograd sees no kernel, so one in its graph is refused.

        After the write their versions must rise, for the sake of a backward pass that saved one.
        """
        found = []
        for parameter, value in zip(self.parameters, arguments, strict=False):
            for tensor in tensors.each([value] if parameter.mutated else []):
                if tensor.requires_grad and torch.is_grad_enabled():
                    raise UnsupportedError(
                        f"{self.name}: {parameter.name}: expected an output outside autograd's "
                        "graph, got one that requires grad. Ops have no gradients: call them "
                        "under torch.no_grad()"
                    )
                found.append(tensor)
        return found

    def describe(self, arguments: Sequence[Any]) -> tuple[list[Any], list[TensorSpec]]:
        """The arguments with a spec in place of each tensor, and those specs in order."""
        specs: list[TensorSpec] = []

        def spec(name: str, tensor: Any, mutated: bool) -> TensorSpec:
            if not isinstance(tensor, torch.Tensor):
                raise expected(name, "a tensor", type(tensor).__name__)
            if tensor.layout != torch.strided and not tensor.is_nested:
                raise expected(name, "a dense tensor", tensor.layout)
            if kind := tensors.lacks_memory(tensor):
                raise tensors.refusal(name, kind)
            if mutated and tensors.is_lazy(tensor):
                raise tensors.refusal(name, "a lazily negated or zero tensor to write to")
            layout = tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.device
            aligned = tensor.data_ptr() % 16 == 0
            specs.append(TensorSpec(name, len(specs), *layout, aligned, mutated))
            return specs[-1]

        def described(parameter: Parameter, value: Any) -> Any:
            name, mutated = parameter.name, parameter.mutated
            if value is None and parameter.optional:
                return None
            if parameter.kind == "Tensor":
                return spec(name, value, mutated)
            if parameter.kind == "List[Tensor]":
                if not isinstance(value, list | tuple):
                    raise expected(name, "a list of tensors", type(value).__name__)
                return [spec(f"{name}[{i}]", item, mutated) for i, item in enumerate(value)]
            if parameter.kind == "List[int]":
                if not isinstance(value, list | tuple) or not all(
                    isinstance(x, numbers.Integral) for x in value
                ):
                    raise expected(name, "a list of whole numbers", _kinds(value))
                return tuple(map(int, value))
            accepted, convert = _SCALARS[parameter.kind]
            if not isinstance(value, accepted):
                raise expected(name, f"type {parameter.kind}", type(value).__name__)
            return convert(value)

        return list(map(described, self.parameters, self.complete(arguments))), specs


@functools.cache
def declining_the_rest(function: Callable[..., Any], schema: Schema) -> Callable[..., Any]:
    """For a function that may leave out the schema's last arguments, if they have defaults."""
    plans = inspect.isgeneratorfunction(function)  # then a `Target` comes first
    kinds = [x.kind for x in inspect.signature(function).parameters.values()]
    count = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    rest = schema.parameters[count - plans :]
    if inspect.Parameter.VAR_POSITIONAL in kinds or not (rest and rest[0].has_default):
        return function

    def call(*arguments: Any) -> Any:
        for parameter, value in zip(rest, arguments[count:], strict=False):
            if value is not parameter.default and not (
                isinstance(value, int | float | str) and value == parameter.default
            ):
                raise UnsupportedError(
                    f"{schema.name}: {parameter.name}: expected {parameter.default!r}, since its "
                    f"code does not take this argument, got another value"
                )
        return function(*arguments[:count])

    def plan(*arguments: Any) -> Any:
        return (yield from call(*arguments))

    return plan if plans else call
