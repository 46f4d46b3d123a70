"""Lets torch code run, and notes each step that a replay must take."""

from __future__ import annotations

import functools
import numbers
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from flagops.errors import UnsupportedError
from flagops.graphs import native
from flagops.graphs.memory import Buffer, View
from flagops.graphs.steps import Called, Launched, leaves, mapped
from flagops.runtime import recording, settings, tensors
from flagops.runtime.runner import Runner

aten = torch.ops.aten
_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_EMPTY = {
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
}
_READS = ("tolist", "numpy", "__dlpack__")  # no dispatcher sees these
# These take an address only to launch a kernel, which tells us of the tensor itself.
_LAUNCHERS = ("triton.", "flagops.runtime.", "flagops.graphs.")
_VIEW, _ALLOCATION, _COMPOSITE, _OTHER = range(4)


@functools.cache
def _kind(func: Any) -> int:
    has = func.has_kernel_for_dispatch_key
    if has(torch.DispatchKey.CompositeImplicitAutograd) and not has(torch.DispatchKey.CPU):
        return _COMPOSITE
    if func.namespace != "aten":
        return _VIEW if func.namespace == "profiler" else _OTHER
    if func.is_view or torch.Tag.inplace_view in func.tags or func is aten._unsafe_view.default:  # noqa: SLF001
        return _OTHER if func is aten.lift_fresh.default else _VIEW
    return _ALLOCATION if func.overloadpacket.__name__ in _EMPTY else _OTHER


def _reads_values(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether what Python goes on to do may depend on a tensor's values."""
    if func is aten.index.Tensor:
        return any(x.dtype in (torch.bool, torch.uint8) for x in leaves(Tensor, args[1]))
    if func is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags})


def _mutated(func: Any, args: Any, kwargs: Any) -> list[Any]:
    parameters = func._schema.arguments  # noqa: SLF001 (torch has no other name for it)
    given = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
    return [given.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write]


def _caller() -> str:
    frame: Any = sys._getframe()  # noqa: SLF001
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", __package__)):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Capture(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Launched | Called] = []
        self.obstacle: str | None = None  # the first
        self.buffers: weakref.WeakKeyDictionary[Any, Buffer] = weakref.WeakKeyDictionary()
        self.written: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.rules = native.Rules()
        self.kept: list[Any] = []  # storages that must stay where they are

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or else torch would import it, which takes seconds."""
        return False

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as undo:
            if "torch._dynamo" in sys.modules:  # no mode sees inside compiled code
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            for name in (*_READS, "data_ptr"):
                if name in vars(Tensor):
                    undo.callback(setattr, Tensor, name, vars(Tensor)[name])
                else:
                    undo.callback(delattr, Tensor, name)
                setattr(Tensor, name, self._overheard(name, getattr(Tensor, name)))
            undo.callback(setattr, recording.thread, "listener", None)
            recording.thread.listener = self
            with self:
                yield

    def _overheard(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(x: Tensor, *arguments: Any, **keywords: Any) -> Any:
            if recording.thread.listener is self:
                module = sys._getframe(1).f_globals.get("__name__")  # noqa: SLF001
                if name in _READS:
                    self.refuse(f"a read of values with {name}()")
                elif module and not module.startswith(_LAUNCHERS) and not x.is_mkldnn:
                    self.kept.append(x.untyped_storage())  # a kernel may be given the number
            return method(x, *arguments, **keywords)

        return call

    def refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or f"{obstacle}, at {_caller()}"

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """For our own work, and for an op that is noted as a whole."""
        listener, recording.thread.listener = recording.thread.listener, None
        try:
            with torch._C._DisableTorchDispatch():  # noqa: SLF001 (torch's only way out of a mode)
                yield
        finally:
            recording.thread.listener = listener

    def _view(self, x: Tensor, is_new: bool = False) -> View:
        if not x.is_cpu or tensors.keys_of(x) & tensors.UNUSUAL_KEYS:
            raise UnsupportedError(f"a {type(x).__name__} on {x.device} that is not plain memory")
        storage = x.untyped_storage()
        if not (buffer := self.buffers.get(storage)):
            buffer = self.buffers[storage] = Buffer(storage, is_new)
        elif buffer.address != storage.data_ptr():  # it has been resized
            buffer.address, buffer.nbytes = storage.data_ptr(), max(buffer.nbytes, storage.nbytes())
        if isinstance(x, torch.nn.Parameter):
            buffer.parameters[id(x)] = weakref.ref(x), x.data_ptr()
        return View.of(x, buffer)

    def _note(self, make: Callable[[], Iterable[Any]], written: Any, maybe: Any = ()) -> None:
        """The block's own work has been done, so nothing that happens here may stop it."""
        try:
            steps = list(make())
            for x in leaves(Tensor, (written, maybe)):
                if not x.is_mkldnn:
                    self._view(x).buffer.is_written = True
        except UnsupportedError as error:
            return self.refuse(str(error))
        except Exception as error:  # such as the compiler's, on a full disk
            return self.refuse(f"a step that gave {type(error).__name__}: {error}")
        for x in leaves(Tensor, written):
            if not x.is_inference():
                base = x if x._base is None else x._base  # noqa: SLF001 (it has the version)
                self.written[id(base)] = base
        self.steps += steps
        if not all(x.buffer.is_written or 0 in x.shape for step in steps for x in step.views):
            self.refuse("a read of memory that nothing in sight has written")

    def _called(self, name: str, function: Any, args: Any, kwargs: Any, result: Any) -> Called:
        # A weight that oneDNN has packed has no storage, and never changes.
        arguments = mapped(lambda x: x if x.is_mkldnn else self._view(x), Tensor, (args, kwargs))
        given = {view.buffer for view in leaves(View, arguments)}
        results = [self._view(x, is_new=True) for x in leaves(Tensor, result)]
        return Called(
            name, function, arguments, [None if x.buffer in given else x for x in results]
        )

    def call_op(self, runner: Runner, arguments: tuple[Any, ...]) -> Any:
        def steps() -> Iterator[Launched | Called]:
            encoded, given = runner.recorded(arguments)
            if encoded:
                each = iter(views := list(map(self._view, given)))
                named = tuple(next(each) if isinstance(x, Tensor) else x for x in arguments)
                # Lists of tensors are rare, and walking every argument would slow each capture.
                yield Launched(encoded, views, runner, () if next(each, None) else named)
            else:
                yield self._called(runner.name, lambda *x: runner.call(*x), arguments, {}, result)

        with self._aside():
            result = runner.call(*arguments)
            self._note(steps, (runner.schema.outputs(arguments), result))
        return result

    def note_launch(
        self, encoded: recording.Encoded, tensors: Sequence[Tensor], count: recording.Counted
    ) -> None:
        views = map(self._view, tensors)
        with self._aside():
            self._note(lambda: [Launched(encoded, list(views), count)], (), tensors)

    def _torch_steps(self, func: Any, args: Any, kwargs: Any, result: Any) -> list[Any]:
        if next(leaves(torch.ScriptObject, result), None) is not None:
            raise UnsupportedError(f"{func}, which goes on after it has returned")
        is_number = (
            func.namespace != "aten" and next(leaves(numbers.Number, result), None) is not None
        )
        if is_number or _reads_values(func, args, kwargs):
            raise UnsupportedError(f"a read of values with {func}")
        if func is aten.lift_fresh.default:  # of torch.tensor and torch.from_numpy
            if not result.untyped_storage().resizable():
                self.kept.append(result.untyped_storage())
                return []
            func, args = aten.lift_fresh_copy.default, (result.clone(),)
            self.kept.append(args[0])
        called = self._called(str(func), func, args, kwargs, result)
        if func.namespace == "aten" and not any(called.results) and not func._schema.is_mutable:  # noqa: SLF001
            return [] if called.results else [called]  # a view by another name, or an assertion
        launches = None
        if not settings.current().checked:
            launches = self.rules.launches(func, result, args, kwargs)
        if launches is None:
            return [called]
        return [Launched(encoded, list(map(self._view, given))) for encoded, given in launches]

    def _entered(self, func: Any, args: Any, kwargs: Any) -> Any:
        with self:
            return func.redispatch(_CPU, *args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = _kind(func), kwargs or {}
        if kind == _VIEW:
            if args and isinstance(args[0], torch.nn.Parameter):
                with self._aside(), suppress(UnsupportedError):
                    self._view(args[0])
            return func(*args, **kwargs)
        if kind == _ALLOCATION:
            result = func(*args, **kwargs)
            if result.is_cpu and result.layout == torch.strided and "out" not in kwargs:
                self.buffers[result.untyped_storage()] = Buffer(result.untyped_storage(), True)
            return result
        if kind == _COMPOSITE and func.namespace == "aten":
            return self._entered(func, args, kwargs)
        if func.namespace.startswith("flagops") or func.name() in recording.transparent:
            count, obstacle, self.obstacle = len(self.steps), self.obstacle, None
            try:
                result = self._entered(func, args, kwargs)
            finally:
                inner, self.obstacle = self.obstacle, obstacle
            if not inner:
                return result
            del self.steps[count:]  # what cannot be replayed in parts can be called as a whole
        else:
            with self._aside():
                result = func(*args, **kwargs)
        if any(not x.is_meta for x in leaves(Tensor, (args, kwargs, result))):
            steps = functools.partial(self._torch_steps, func, args, kwargs, result)
            # Other libraries' schemas often leave out what they write.
            maybe = () if func.namespace == "aten" else (args, kwargs)
            with self._aside():
                self._note(steps, (_mutated(func, args, kwargs), result), maybe)
        return result
