"""A line of the doctor's report, and a way to get lines from code that may kill its process."""

from __future__ import annotations

import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from flagops.checks import shortened

_PATIENCE = 300  # seconds for one finding


class Finding(NamedTuple):
    level: Literal["ok", "note", "BROKEN"]
    subject: str
    text: str
    cure: str = ""


def reason(error: BaseException) -> str:
    text = str(error) if type(error).__module__ == "flagops.errors" else repr(error)
    return shortened(text, 600)


def isolated(subject: str, check: Callable[[], Iterable[Finding]], cure: str) -> Iterator[Finding]:
    """Runs `check` in a child, whose output is shown only if it dies."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run() -> None:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
        try:
            for finding in check():
                sender.send(finding)
        except (Exception, SystemExit) as error:
            sender.send(Finding("BROKEN", subject, reason(error), cure))
        sender.send(None)
        os._exit(0)

    with tempfile.TemporaryFile("w+", errors="replace") as output, receiver:
        child = context.Process(target=run)
        with sender:
            child.start()
        try:
            with suppress(EOFError):
                while receiver.poll(_PATIENCE):
                    if (finding := receiver.recv()) is None:
                        return
                    yield finding
            child.join(1)
            output.seek(0)
            text = " ".join([_ending(child.exitcode), *output.read().strip().splitlines()[-1:]])
            yield Finding("BROKEN", subject, shortened(text, 600), cure)
        finally:
            child.kill()
            child.join()


def _ending(status: int | None) -> str:
    if status is None:
        return f"the check hung for {_PATIENCE} s."
    return f"the check died: {signal.strsignal(-status) if status < 0 else f'status {status}'}."
