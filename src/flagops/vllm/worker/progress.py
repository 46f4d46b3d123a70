"""Says what a worker is doing while a stage of its start takes long."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

SECONDS = 15.0  # between lines


@contextmanager
def reported(stage: str) -> Iterator[None]:
    started, is_done = time.monotonic(), threading.Event()

    def report() -> None:
        while not is_done.wait(SECONDS):
            seconds = time.monotonic() - started
            logging.getLogger("vllm.flagops").info(
                "flagops: after %.0f s, still %s", seconds, stage
            )

    thread = threading.Thread(target=report, name="flagops-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
