"""Whether a model's own layers do what the fused ones do.

Both run on a few tokens in float32. Every product, attention and recurrence is left out: it notes
its input and answers with noise. So no weight is read, no error adds up, and all that lies between
two of them must agree closely, whatever the model's dtype. Code from outside torch and
transformers could act on other inputs only, so none may run.
"""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from flagops.errors import FlagopsError
from flagops.hf import _decoder, mixers, models
from flagops.hf.fused.products import experts, linear_arguments, with_experts
from flagops.hf.fused.snapshot import Functions
from flagops.hf.fused.twin import Twin, angles
from flagops.hf.fused.weights import Group
from flagops.hf.probe.running import undisturbed

# transformers wraps some functions in those of `kernels`, if that is installed.
_STOCK = ("torch", "transformers", "kernels", "flagops.hf", "flagops.kv")
_SIZES = (1e-3, 1.0, 1.0, 30.0)  # of each token's noise: small shows an epsilon, and large a clamp
_TOLERANCE = 2e-5


class _DiffersError(Exception):
    """It completes "... needs the model's own layers"."""


class _Notes:
    """What one side gave its products and its attention."""

    def __init__(self, noise: dict[Hashable, Tensor], device: torch.device) -> None:
        self._noise, self._device, self._uses = noise, device, Counter[Hashable]()
        self.inputs: dict[Hashable, Sequence[Any]] = {}

    def answer(self, name: Hashable, inputs: Sequence[Any], *shape: int) -> Tensor:
        self._uses[name] += 1
        key = name, self._uses[name], shape
        self.inputs[key] = [x.clone() if isinstance(x, Tensor) else x for x in inputs]
        if key not in self._noise:
            seeded = torch.Generator().manual_seed(len(self._noise))
            noise = torch.randn(
                *shape, len(_SIZES), generator=seeded, dtype=torch.float32, device="cpu"
            )
            self._noise[key] = (noise * noise.new_tensor(_SIZES)).movedim(-1, 0).to(self._device)
        return self._noise[key].clone(memory_format=torch.contiguous_format)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        noise = self.answer((id(weight), id(bias)), [x.flatten(0, -2)], len(weight))
        return noise.view(*x.shape[:-1], -1)

    def attend(self, layer: int, query: Tensor, *others: Any) -> Tensor:
        inputs = (id(x) if isinstance(x, torch.nn.Parameter) else x for x in others)
        return self.answer(layer, [query, *inputs], *query.shape[1:])

    def recur(
        self, layer: int, recurrence: mixers.Recurrence, out: Tensor, *inputs: Tensor
    ) -> None:
        out.copy_(self.answer(layer, inputs, *out.shape[1:]))

    def experts(
        self, stacks: Sequence[Tensor], gate: Any, x: Tensor, ids: Tensor, shares: Tensor
    ) -> Tensor:
        name, (count, outputs, _) = tuple(map(id, stacks)), stacks[0].shape
        by_expert = x.new_zeros(len(x), count).scatter_(1, ids.long(), shares.float())
        gated = gate(self.answer(name, [x, by_expert], outputs))
        return self.answer(name, [gated], x.shape[1])


class _Listening(TorchFunctionMode):
    """To the model's own layers."""

    def __init__(self, notes: _Notes, functions: Functions, outermost: FrameType) -> None:
        self._notes, self._functions, self._outermost = notes, functions, outermost
        homes = (Path(str(x.__file__)).parent for x in filter(None, map(sys.modules.get, _STOCK)))
        self._stock = (contextlib.__file__, *(f"{home}/" for home in homes))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
        foreign = None
        while frame and frame is not self._outermost:
            if (code := frame.f_code) not in self._functions:
                self._functions[code] = frame.f_globals
                foreign = foreign if code.co_filename.startswith(self._stock) else code
            frame = frame.f_back
        if foreign:
            raise _DiffersError(f"the code of {foreign.co_qualname} in {foreign.co_filename}")
        if given := linear_arguments(function, args, kwargs):
            return self._notes.linear(*given)
        if function is experts:
            module, *routed = args
            with self:  # to its activation too
                stacks = module.gate_up_proj, module.down_proj
                return self._notes.experts(stacks, module._apply_gate, *routed)  # noqa: SLF001
        return function(*args, **kwargs or {})


class _Noted:
    """Stands in for a `Product`."""

    def __init__(self, notes: _Notes, group: Group) -> None:
        self._notes, self.linears = notes, group.linears
        self.outputs = sum(weight.shape[-2] for weight, _ in self.linears)

    def __call__(self, out: Tensor, x: Tensor) -> None:
        torch.cat([self._notes.linear(x, *own) for own in self.linears], 1, out=out)

    def mix(self, down: _Noted, *routed: Tensor) -> Tensor:
        def gate(both: Tensor) -> Tensor:
            gates, values = both.chunk(2, 1)
            return gates * gates.sigmoid() * values

        return self._notes.experts([x.linears[0][0] for x in (self, down)], gate, *routed)


def _agree(theirs: Any, ours: Any) -> bool:
    if not isinstance(ours, Tensor):
        return theirs == ours
    if theirs.shape != ours.shape:
        return False
    theirs, ours = theirs.flatten(1).float(), ours.flatten(1)
    return bool(((theirs - ours).norm(dim=1) <= _TOLERANCE * ours.norm(dim=1)).all())


def _compare(model: Any, forward: Callable[..., Any], functions: Functions) -> None:
    decoder, noise = model.base_model, dict[Hashable, Tensor]()
    theirs, ours = _Notes(noise, decoder.device), _Notes(noise, decoder.device)
    embedded, _ = (x.answer("input", [], model.config.hidden_size) for x in (theirs, ours))
    positions = torch.tensor([[1, 2, 5, 7]], device=decoder.device)
    given = {"inputs_embeds": embedded[None].clone(), "position_ids": positions}
    with _Listening(theirs, functions, sys._getframe()):  # noqa: SLF001
        run = partial(forward, **given, use_cache=False, return_dict=True)
        run = partial(with_experts, model.config, run)
        run = partial(mixers.replacing, models.recurrent_layers(decoder), run)
        result = _decoder.attending(decoder, theirs, torch.float32, run, theirs.recur)[0][0]
    twin = Twin(model, partial(_Noted, ours), torch.float32)
    run = partial(twin, embedded[None], positions, angles(decoder, positions))
    own = _decoder.attending(decoder, ours, torch.float32, run, ours.recur)[0]
    pairs = [(result, own)]
    for key in ours.inputs.keys() & theirs.inputs.keys():
        pairs += zip(theirs.inputs[key], ours.inputs[key], strict=True)
    if theirs.inputs.keys() != ours.inputs.keys() or not all(_agree(*pair) for pair in pairs):
        raise _DiffersError("a layer that computes otherwise than our ops")


def difference(model: Any, forward: Callable[..., Any], functions: Functions) -> str | None:
    """What keeps the decoder's `forward` from being fused. `functions` gets those that it ran."""
    try:
        with undisturbed(model), torch.autocast(model.device.type, enabled=False):
            _compare(model, forward, functions)
    except _DiffersError as error:
        return str(error)
    except (FlagopsError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # stock layers do not fail here
        return f"a layer that is not built like its family's ({error})"
    return None
