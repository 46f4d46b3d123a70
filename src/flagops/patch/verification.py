"""`verify`: early calls run both ways, and an op that disagrees is retired."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from flagops.cases import compare, tensors_in
from flagops.patch import calls, functions
from flagops.registry import Op
from flagops.runtime import recording

CHECKED_CALLS = 8
UNPROVEN = {"cuda"}  # device types on which no test has run the kernels as they are now
retired: dict[str, str] = {}  # op name -> why
passed: set[str] = set()  # the ops that have been logged as verified
_host_log = logging.getLogger("vllm.flagops")  # a server shows this one's INFO lines
checked: Counter[object] = Counter()  # by patched callable; clearing it starts the checks again
_pauses: list[None] = []


@contextmanager
def paused() -> Iterator[None]:
    """For calls that no kernel serves, which would prove nothing of it."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


class _Trial:
    """Stands in for the op: runs it, and can put the old values back."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.runs: list[tuple[list[compare.Region], tuple[Any, ...]]] = []
        self.regions: list[compare.Region] = []  # of all runs, as are the next three
        self.before: list[torch.Tensor] = []
        self.undecided: list[torch.Tensor | None] = []
        self.results: list[torch.Tensor] = []

    def __call__(self, *arguments: Any) -> Any:
        op, arguments = self.op, self.op.schema.complete(arguments)
        if op.runner.plans:
            op.runner.launches(arguments)  # bad input must be refused before it is used as an index
        regions = compare.written_regions(op.schema, op.cases, arguments)
        before = [region.read() for region in regions]
        undecided = op.cases.undecided(*arguments, ties=True) if op.cases.undecided else {}
        self.runs.append((regions, arguments))
        self.regions += regions
        self.before += before
        self.undecided += [undecided.get(region.name) for region in regions]
        return op.runner.call(*arguments)

    def written(self) -> list[torch.Tensor]:
        return [values for run in self.runs for values in compare.canonical(self.op.cases, *run)]

    def restore(self) -> None:
        for region, values in zip(self.regions[::-1], self.before[::-1], strict=True):
            region.write(values)

    def mismatch(self, ours: Any, theirs: Any) -> str | None:
        """Compare with what the original has since written, or returned."""
        wanted = self.written()
        for mine, original in zip(_tensors(ours), _tensors(theirs), strict=True):
            if mine.numel() != original.numel():
                return f"its result had shape {tuple(mine.shape)}, not {tuple(original.shape)}"
            if self.op.schema.returns:
                miss = compare.difference(mine, original, foreign=True, tolerance=self.op.tolerance)
                if not miss.passed:
                    return f"its result differed from the original's by {miss.error:.3g}"
            for index, region in enumerate(self.regions):
                if region.tensor.data_ptr() == mine.data_ptr():
                    # Rows of padding may follow those that the op wrote.
                    written = original.flatten()[: region.tensor.numel()]
                    wanted[index] = written.reshape(region.tensor.shape)
                    if self.op.cases.canonical:  # which reads the op's own outputs
                        region.tensor.copy_(wanted[index])
        if self.op.cases.canonical:
            wanted = self.written()
        for index, region in enumerate(self.regions):
            sides = self.results[index], wanted[index], self.undecided[index]
            miss = compare.difference(*sides, foreign=True, tolerance=self.op.tolerance)
            if not miss.passed:
                return f"{region.name} differed from the original's by {miss.error:.3g}"
        return None


def _tensors(result: Any) -> list[torch.Tensor]:
    return tensors_in(result if isinstance(result, tuple) else [result])


def _is_capturing() -> bool:
    if recording.thread.listener:
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def verified(
    op: Op,
    adapter: Callable[..., Any] | None,
    original: Callable[..., Any] | None,
    unasked: bool = False,
) -> Callable[..., Any]:
    """Like `calls.guarded`. A call that is being checked keeps the original's result.

    `unasked`, it checks only on unproven devices, where the reference stands in for a missing
    original. A result that matches is then kept, so that early calls give the bits of later ones.
    """
    unchecked, has_original = calls.guarded(op, adapter, original), original is not None
    if not (has_original or unasked):
        return unchecked
    reference = partial(calls.by_reference, op)
    stock = original or (partial(adapter, reference) if adapter else reference)

    def call(*arguments: Any, **keywords: Any) -> Any:
        if unasked and functions.device_type(arguments, keywords) not in UNPROVEN:
            return unchecked(*arguments, **keywords)
        # A graph keeps what it has captured, so nothing could retire the kernel there.
        is_early = unasked and has_original and op.name not in passed and _is_capturing()
        if op.name in retired or is_early:
            calls.fallbacks[op.name] += 1
            return stock(*arguments, **keywords)
        is_idle = torch.compiler.is_compiling() or _pauses or checked[call] >= CHECKED_CALLS
        if is_idle or _is_capturing():
            return unchecked(*arguments, **keywords)
        trial = _Trial(op)
        try:
            ours = adapter(trial, *arguments, **keywords) if adapter else trial(*arguments)
            trial.results = trial.written()
        except Exception as error:
            if not has_original:
                raise
            calls.note_fallback(op, error)
            ours = NotImplemented
        finally:
            trial.restore()
        if ours is NotImplemented:
            return (stock if has_original else unchecked)(*arguments, **keywords)
        try:
            theirs = stock(*arguments, **keywords)
        except Exception as error:  # as a build's stubs do
            calls.logger.warning(
                "flagops: %s is not verified: the original raised %r", op.name, error
            )
            checked[call] = CHECKED_CALLS
            trial.restore()
            return unchecked(*arguments, **keywords)
        if any(result.numel() for result in trial.results):  # a call of only padding proves nothing
            checked[call] += 1
            try:
                reason = trial.mismatch(ours, theirs)
            except Exception as error:  # such as a result of another shape
                reason = f"its result cannot be compared with the original's: {error}"
            if reason:
                retired[op.name] = f"retired by verify: {reason}"
                calls.logger.error("flagops: %s is %s", op.name, retired[op.name])
            elif checked[call] == CHECKED_CALLS and op.name not in passed:
                passed.add(op.name)
                message = "flagops: %s is verified: %d calls matched the original"
                _host_log.info(message, op.name, CHECKED_CALLS)
        if unasked and op.name not in retired:
            trial.restore()
            return unchecked(*arguments, **keywords)
        return theirs

    return call
