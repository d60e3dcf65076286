"""Logs how long each phase of an engine's start takes."""

import contextlib
import logging
import time
from collections.abc import Iterator

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def timed_phase(done: str) -> Iterator[None]:
    """Log a line such as "Loaded the weights in 1.20 s" when the block has succeeded."""
    start_s = time.perf_counter()
    yield
    logger.info("%s in %.2f s", done, time.perf_counter() - start_s)
