"""Says what a worker is doing while a stage of its start takes long."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from flagops.vllm import logger

SECONDS = 15.0  # between lines


@contextmanager
def reported(stage: str) -> Iterator[None]:
    started, is_done = time.monotonic(), threading.Event()

    def report() -> None:
        while not is_done.wait(SECONDS):
            logger.info("flagops: after %.0f s, still %s", time.monotonic() - started, stage)

    thread = threading.Thread(target=report, name="flagops-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
