"""Following a model's weights from call to call.

Reading them all costs as much as a decode step or more. So a look is *thorough* where a sequence
or a generate() starts, and otherwise reads a sample of each tensor, and a share of all in turn.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
import weakref
from collections import deque
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from flagops.hf.fingerprint import values
from flagops.hf.probe.running import lock

FINGERPRINTER = "_flagops_fingerprinter"  # an attribute of an enabled model's decoder
_ROUND = 256  # tokens in which quick looks read every weight
_SMALL = 16 << 20  # bytes of a model that each look reads whole
_VERSION = attrgetter("_version")


class Fingerprint(NamedTuple):
    """Of what decides a model's keys."""

    weights: int
    release: int  # of transformers. Another may name the same settings otherwise.
    settings: int

    def difference(self, other: Fingerprint) -> str | None:
        if self.weights != other.weights:
            return "other weights, or weights that are quantised otherwise"
        if self.release == other.release and self.settings != other.settings:
            return "other activations, adapters or constants"
        return None


_PAST: weakref.WeakKeyDictionary[Any, set[Fingerprint]] = weakref.WeakKeyDictionary()  # by decoder


def _number(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:8], "little", signed=True)


@functools.cache
def _constructed(kind: type) -> frozenset[str]:
    """The names that its constructors use, unlike what a program later notes on a module."""
    makers = (inspect.unwrap(vars(base).get("__init__", print)) for base in kind.__mro__)
    return frozenset(name for x in makers if inspect.isfunction(x) for name in x.__code__.co_names)


def _settings(decoder: Any) -> Iterator[str]:
    """Factors such as a norm's epsilon, activations, and an adapter's switches."""
    declared = [getattr(decoder.config, x, None) for x in ("rope_parameters", "sliding_window")]
    yield json.dumps(json.loads(json.dumps(declared, default=str), parse_int=float), sort_keys=True)
    for module in decoder.modules():
        kind: Any = type(module)
        own = vars(module)
        if isinstance(module, torch.nn.Dropout) or "_orig_mod" in own["_modules"]:
            continue
        if not own["_modules"]:
            yield kind.__name__
        is_stock = kind.__module__.startswith(("torch.", "transformers."))
        simple = float if is_stock else (float, bool, str)
        for name in sorted(_constructed(kind) & own.keys()):
            value = own[name]
            items = list(value.values()) if isinstance(value, dict) else value
            if all(isinstance(x, simple) for x in (items if isinstance(items, list) else [items])):
                if value not in ({}, []) and "dropout" not in name:
                    yield f"{name}={value!r}"


def _tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Those of a checkpoint. Frequencies that follow the length are not among them."""
    for path, module in model.named_modules(remove_duplicate=False):
        own = vars(module)
        for name, x in chain(own["_parameters"].items(), own["_buffers"].items()):
            if x is not None and name not in own["_non_persistent_buffers_set"]:
                yield f"{path}.{name}", x


def _forms(named: list[tuple[str, Tensor]]) -> list[object]:
    """All but the bits."""
    return [
        (name, id(own), x.device, x.data_ptr(), x.dtype, x.shape, x.stride())
        for name, own in named
        for x in values.stored(own)
    ]


class _Reading:
    """A model's tensors at one time."""

    def __init__(self, model: Any) -> None:
        tables = (vars(x)[name] for x in model.modules() for name in ("_modules", "_parameters"))
        self._parts = [table.values() for table in tables if table]
        self._kept = list(chain(*self._parts))  # so that no other object takes one's id
        named = list(_tensors(model))
        inside = {id(x): values.stored(x) for _, x in named}
        self._stored = [x for own in inside.values() for x in own if x.numel()]
        self._counted = [x for x in self._stored if not x.is_inference()]
        self._samples: dict[object, list[Tensor]] = {}
        for x in self._stored:
            self._samples.setdefault((x.dtype, x.device), []).append(values.sample(x))
        self._first = self._state()
        self._forms = _forms(named)
        self.places: list[object] = [self._first[0], self._forms]
        pieces = {id(x): values.pieces(x) for x in self._stored}
        flat = list(chain(*pieces.values()))
        self._queue = deque(zip(flat, values.digests(flat), strict=True))
        self._bytes, self._credit = sum(x.nbytes for x in flat), 0
        found = {id(piece): digest for piece, digest in self._queue}

        def content(x: Tensor) -> tuple[Any, ...]:
            return str(x.dtype), *x.shape, [found[id(piece)] for piece in pieces.get(id(x), ())]

        # By the id of a parameter or buffer.
        self.digests = {key: _number(list(map(content, own))) for key, own in inside.items()}

    def _state(self) -> list[list[Any]]:
        samples = (torch.cat(x).view(torch.uint8).cpu() for x in self._samples.values())
        return [
            list(map(id, chain(*self._parts))),
            list(map(Tensor.data_ptr, self._stored)),
            list(map(_VERSION, self._counted)),
            [x.numpy().tobytes() for x in samples],
        ]

    def holds(self, model: Any, tokens: int | None) -> bool:
        if self._state() != self._first:
            return False
        if tokens is None and _forms(list(_tensors(model))) != self._forms:
            return False
        if tokens is None or tokens >= _ROUND or self._bytes <= _SMALL:
            due = list(self._queue)
        else:
            self._credit, due = self._credit + self._bytes * tokens // _ROUND + 1, []
            while self._credit > 0:
                due.append(self._queue[0])
                self._queue.rotate(-1)
                self._credit -= due[-1][0].nbytes
        return values.digests([piece for piece, _ in due]) == [digest for _, digest in due]


class Fingerprinter:
    """`bits` are those to which the weights are rounded for use."""

    def __init__(self, model: Any, bits: int | None) -> None:
        self._model, self._bits = model, bits
        self._reading: _Reading | None = None
        self._places: list[object] = []
        self.digests: dict[int, int] = {}  # by weight id. Any change, of a module too, replaces it.
        self.fingerprint = Fingerprint(0, 0, 0)

    def __getstate__(self) -> dict[str, Any]:
        return vars(Fingerprinter(self._model, self._bits))

    @property
    def past(self) -> set[Fingerprint]:
        """All that this model has had."""
        return _PAST.setdefault(self._model.base_model, set())

    def look(self, tokens: int | None = None) -> None:
        """Before a call on so many tokens. Without a number it is thorough."""
        if not (self._reading and self._reading.holds(self._model, tokens)):
            self._reading = None  # it may be all that keeps the old weights
            reading = _Reading(self._model)
            if (reading.digests, reading.places) != (self.digests, self._places):
                self.digests, self._places = reading.digests, reading.places
        elif tokens is None:
            reading = self._reading
        else:
            return
        self._reading, decoder = None, self._model.base_model
        named = sorted((name, reading.digests[id(x)]) for name, x in _tensors(decoder))
        self.fingerprint = Fingerprint(
            _number([self._bits, *(digest for _, digest in named)]),
            _number(transformers.__version__),
            _number(sorted(_settings(decoder))),
        )
        self.past.add(self.fingerprint)
        self._reading = reading


class Source:
    """The model that a cache was made for. It is not kept alive, and no pickle holds it."""

    def __init__(self, model: Any = None) -> None:
        self._model = None if model is None else weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, ()

    def __deepcopy__(self, memo: object) -> Source:
        return self

    def fingerprint(self) -> Fingerprint | None:
        if self._model is None or (model := self._model()) is None:
            return None
        with lock(decoder := model.base_model):
            fingerprinter = getattr(decoder, FINGERPRINTER, None) or Fingerprinter(model, None)
            fingerprinter.look()
            return fingerprinter.fingerprint
