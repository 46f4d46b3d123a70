"""The validated form of `ops.yaml`. Code that it names is imported on first use."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from flagops.cases import Cases
from flagops.errors import FileFormatError
from flagops.registry import finding
from flagops.runtime.runner import Runner
from flagops.runtime.schema import Schema, declining_the_rest

DEVICE_KINDS = {"cpu": "cpu", "gpu": "cuda"}  # as files name them, and as torch does


@dataclass
class Code:
    """A `module:attribute` name, and where it was written."""

    name: str
    place: str
    folder: Path | None = None  # of the user's file that has it

    @cached_property
    def value(self) -> Any:
        try:
            if self.folder:  # the name may have been taken since the file was registered
                finding.search(self.folder, [self.name.partition(":")[0]])
            return finding.resolve(self.name)
        except (ImportError, AttributeError) as error:
            raise FileFormatError(f"{self.place}: cannot load {self.name}: {error}") from error


@dataclass(frozen=True)
class PatchTarget:
    """Something that an op can replace. Targets of one name are its alternative signatures."""

    kind: str  # "dispatcher", "function", "layer" or "hook"
    name: str
    schema: Schema | None = None  # a dispatcher op's arguments, where they are not the op's own
    extras: Mapping[str, Any] = field(default_factory=dict)  # trailing arguments and neutral values
    adapter: Code | None = None
    define: bool = False  # create the dispatcher op where it is missing
    warm_up: Code | None = None
    default: Mapping[str, bool] = field(default_factory=dict)  # overrides the op's, by device type
    compiled: frozenset[str] = frozenset()  # device types on which a layer enters graphs unasked
    extra_types: Mapping[str, str] = field(default_factory=dict)  # where the values do not say
    releases: str = ""  # those of vLLM that have it, if not all do


@dataclass(eq=False)
class Op:
    name: str
    family: str
    summary: str
    schema: Schema
    implementation: Code
    reference_code: Code
    cases_code: Code
    dtypes: tuple[torch.dtype, ...]
    default: frozenset[str]  # torch device types on which enable() patches it unasked
    targets: tuple[PatchTarget, ...]
    peers: Mapping[str, Code]
    mixed_devices: bool = False
    tolerance: Mapping[torch.dtype, tuple[float, float]] = field(default_factory=dict)  # rtol, atol
    batch_invariant: bool = False  # a row's bits do not depend on the rest of its batch
    base: str = ""  # the op that it is another implementation of
    written: Any = field(default=None, repr=False)  # its entry in the file
    fields: Any = field(default=None, repr=False)  # the same, with all that it inherits

    def __post_init__(self) -> None:
        self.runner = Runner(self.name, self.schema, self.launcher, self.mixed_devices)

    def launcher(self) -> Callable[..., Any]:
        return self._function(self.implementation)

    def _function(self, code: Code) -> Callable[..., Any]:
        """An op need not serve all that the one which it extends does."""
        is_plain = self.base and inspect.isfunction(code.value)
        return declining_the_rest(code.value, self.schema) if is_plain else code.value

    @property
    def code(self) -> dict[str, Code]:
        """All that it names, by field."""
        named = {"implementation": self.implementation, "reference": self.reference_code}
        named["cases"] = self.cases_code
        for i, target in enumerate(self.targets):
            own = {"adapter": target.adapter, "warm_up": target.warm_up}
            named |= {f"targets[{i}]: {key}": code for key, code in own.items() if code}
        return named | {f"peers: {peer}": code for peer, code in self.peers.items()}

    def is_on(self, device_type: str, target: PatchTarget) -> bool:
        """Whether enable() patches `target` unasked."""
        return target.default.get(device_type, device_type in self.default)

    def replaces_native(self, device_type: str) -> bool:
        """Whether it is on where benchmarks time it: in the dispatcher, against vLLM's kernel."""
        native = [target for target in self.targets if target.kind == "dispatcher"]
        return self.is_on(device_type, native[0]) if native else device_type in self.default

    @property
    def reference(self) -> Callable[..., Any]:
        return self._function(self.reference_code)

    @property
    def cases(self) -> Cases:
        if not isinstance(cases := self.cases_code.value, Cases):
            got = type(cases).__name__
            raise FileFormatError(f"{self.cases_code.place}: expected a Cases object, got {got}")
        return cases
