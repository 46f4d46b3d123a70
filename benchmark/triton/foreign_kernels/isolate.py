"""Runs a case in a forked child, and notes which kernels it launches."""

import contextlib
import multiprocessing
import signal
import traceback
from dataclasses import dataclass, field

import torch
import triton
import triton.language as tl
from triton.runtime.jit import JITFunction

import flagops

SECONDS = 600


@dataclass
class Outcome:
    ran: set[str] = field(default_factory=set)
    unfinished: str | None = None  # the kernel that was being built or run
    failure: str | None = None
    disagreed: bool = False
    error: float = 0.0  # as a share of the tolerance


@triton.jit
def _set_one(x_ptr):
    tl.store(x_ptr, 1.0)


def warm_up():
    """Spares each child the start-up. One program starts no threads, which a fork would lose."""
    with flagops.on_cpu():
        _set_one[(1,)](torch.zeros(1))


def _root_cause(error):
    if error.__cause__:
        return _root_cause(error.__cause__)
    place = traceback.extract_tb(error.__traceback__)[-1].name
    return f"{type(error).__name__} in `{place}`: {' '.join(str(error).split())[:300]}"


def _child(case, checked, pipe):
    signal.alarm(SECONDS)
    outcome, launch = Outcome(), JITFunction.run

    def noting_launch(kernel, *arguments, **options):
        outcome.unfinished = f"{kernel.fn.__module__}.{kernel.fn.__name__}"
        pipe.send(outcome)
        compiled = launch(kernel, *arguments, **options)
        outcome.ran.add(outcome.unfinished)
        outcome.unfinished = None
        pipe.send(outcome)
        return compiled

    JITFunction.run = noting_launch
    try:
        with flagops.on_cpu(checked=checked):
            outcome.error = case()
    except Exception as error:
        traceback.print_exc(limit=-2)
        outcome.disagreed = isinstance(error, AssertionError) and not outcome.unfinished
        outcome.failure = _root_cause(error)
    pipe.send(outcome)


def run(case, checked):
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(case, checked, writer))
    child.start()
    writer.close()
    outcome = Outcome()
    with reader, contextlib.suppress(EOFError):
        while True:
            outcome = reader.recv()
    child.join()
    if child.exitcode:
        outcome.failure = f"the process ended with status {child.exitcode}"
    return outcome
