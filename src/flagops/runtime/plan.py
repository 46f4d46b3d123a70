"""What a launcher yields, and the target that it plans for.

A launcher is a generator. It gets a `Target` and the op's arguments, with a `TensorSpec` for each
tensor, checks them, and yields launches. It runs once per signature, and they on every call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from flagops.checks import expected
from flagops.errors import ArgumentError, UnsupportedError
from flagops.lowering import tuples
from flagops.runtime.spec import TensorSpec

_OPTIONS = ("num_warps", "num_stages", "maxnreg")


@dataclass(eq=False)
class Scratch:
    """Uninitialised memory that the launches of one call share. A launcher may return it."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))


@dataclass(frozen=True)
class AddressTable:
    """The addresses of a list argument's tensors, as an int64 array."""

    first_slot: int
    count: int
    dtype: torch.dtype = torch.int64

    @staticmethod
    def of(tensors: Sequence[TensorSpec]) -> AddressTable:
        return AddressTable(tensors[0].slot, len(tensors))


class Launch:
    """One kernel launch.

    The keyword `x=tensor` fills the kernel's parameter `x_ptr`, and `x_strides` if it has one.
    On a CPU, `work` (about how many elements are touched) decides whether threads are used, and
    `uneven` hands programs to them on demand. `explain` turns a failed assertion into an error.
    """

    def __init__(
        self,
        kernel: Any,
        grid: Sequence[int] | Callable[[dict[str, Any]], Sequence[int]],
        *,
        work: int = 0,
        uneven: bool = False,
        num_warps: int = 4,
        num_stages: int | None = None,
        maxnreg: int | None = None,
        explain: Callable[[Sequence[torch.Tensor]], Exception] | None = None,
        **arguments: Any,
    ) -> None:
        self.work = work
        self.uneven = uneven
        self.explain = explain
        self.kernel, self._decorators = kernel, []
        while hasattr(self.kernel, "configs") or hasattr(self.kernel, "values"):
            self._decorators.append(self.kernel)  # triton.autotune or triton.heuristics
            self.kernel = self.kernel.fn
        names = self.kernel.arg_names
        for name in [name for name in arguments if f"{name}_ptr" in names and name not in names]:
            tensor = arguments[f"{name}_ptr"] = arguments.pop(name)
            if f"{name}_strides" in names:
                arguments.setdefault(f"{name}_strides", tensor and tensor.strides)
        if unknown := arguments.keys() - names:
            raise self._error(f"unexpected {', '.join(sorted(unknown))}")
        options = {"num_warps": num_warps, "num_stages": num_stages, "maxnreg": maxnreg}
        self._grid = grid
        self._given = arguments | {k: v for k, v in options.items() if v is not None}
        self.configure(lambda count: 0)

    @property
    def is_autotuned(self) -> bool:
        return any(hasattr(decorator, "configs") for decorator in self._decorators)

    def configure(self, choose: Callable[[int], int]) -> None:
        """Settles the arguments and the grid. `choose` picks one of so many autotuning configs."""
        parameters = self.kernel.params
        values = {p.name: p.default for p in parameters if p.has_default} | self._given
        for decorator in self._decorators:
            if not hasattr(decorator, "configs"):
                for name, heuristic in decorator.values.items():
                    values[name] = heuristic(values)
                continue
            configs, prune = decorator.configs, decorator.early_config_prune
            configs = list(prune(configs, values, **values)) if prune else configs
            config = configs[choose(len(configs))]
            if config.pre_hook:
                raise UnsupportedError(
                    f"{self.kernel.__name__}: a config's pre_hook cannot be replayed"
                )
            values |= config.all_kwargs()
        if missing := [p.name for p in parameters if p.name not in values]:
            raise self._error(f"no {', '.join(missing)}")
        self.arguments = {p.name: _plain(values[p.name]) for p in parameters}
        self.options = {name: values[name] for name in _OPTIONS if name in values}
        grid = self._grid(self.arguments) if callable(self._grid) else self._grid
        self.grid = (*grid, 1, 1)[:3]

    def bound(self, stand_in: Callable[[Any], Any]) -> list[Any]:
        """The arguments as `stand_in` replaces them, inside tuples too."""
        return [tuples.mapped(stand_in, argument) for argument in self.arguments.values()]

    def _error(self, got: str) -> ArgumentError:
        wanted = f"the arguments ({', '.join(self.kernel.arg_names)})"
        return expected(f"Launch of {self.kernel.__name__}", wanted, got)


def _plain(value: Any) -> Any:
    is_sequence = isinstance(value, list | tuple) and not hasattr(value, "_fields")
    return tuple(map(_plain, value)) if is_sequence else value


@dataclass(frozen=True)
class HostCall:
    """Work that is not a kernel, such as a copy between devices. It gets the call's tensors."""

    run: Callable[[Sequence[torch.Tensor]], None]


Launches = Iterator[Launch | HostCall]


@dataclass
class Target:
    """The device that a launcher plans for."""

    arch: str  # "cpu", "sm_90", "gfx942", ...
    gpu_tiles: bool  # true on a GPU, and when a CPU rehearses the GPU's tiles
    workers: int  # threads or multiprocessors
    tiles: Mapping[str, int] = field(default_factory=dict)  # tuned choices
    choices: dict[str, tuple[int, ...]] = field(default_factory=dict)  # what could be tuned
    in_place: list[set[int]] = field(default_factory=list)  # slots that may be one tensor

    @property
    def is_host(self) -> bool:
        """Whether values may be inspected: on a GPU that would stall the stream."""
        return self.arch == "cpu"

    def tile(self, name: str, *, cpu: tuple[int, ...], gpu: tuple[int, ...]) -> int:
        """A tunable size. The first choice is the default."""
        choices = self.choices[name] = gpu if self.gpu_tiles else cpu
        tuned = self.tiles.get(name)
        return tuned if tuned in choices else choices[0]

    def allow_in_place(self, *tensors: TensorSpec | None) -> None:
        """Says that the kernels are right if these are one tensor, which then needs no copy."""
        self.in_place.append({tensor.slot for tensor in tensors if tensor})

    def require(self, dtype: torch.dtype) -> None:
        """Refuse a dtype that this device's Triton cannot convert."""
        if dtype.is_floating_point and dtype.itemsize == 1 and self.arch.startswith("gfx"):
            raise UnsupportedError(f"fp8 is not supported on {self.arch}, whose formats differ")
        if dtype == torch.float8_e4m3fn and self.arch.startswith("sm_") and int(self.arch[3:]) < 89:
            raise UnsupportedError(f"fp8 e4m3 needs sm_89 or later, got {self.arch}")


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least `n`, and at least 1."""
    return 1 << max(n - 1, 0).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
