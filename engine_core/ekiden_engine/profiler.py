"""Profiles an engine between two debug calls: its Python with cProfile, and its GPU with whatever tool is attached."""

import contextlib
import cProfile
import logging
import os
import sys
import time

from ekiden_engine.host import cache_folder

logger = logging.getLogger(__name__)


class Profiler:
    """Starts and stops profiling. Each stop writes a cProfile file to the cache folder."""

    def __init__(self) -> None:
        self._profile: cProfile.Profile | None = None

    def start(self) -> None:
        if self._profile is None:
            self._profile = cProfile.Profile()
            self._profile.enable()
            _switch_gpu_profiler("start")

    def stop(self) -> None:
        profile = self._profile
        if profile is None:
            return
        self._profile = None
        profile.disable()
        _switch_gpu_profiler("stop")
        if folder := cache_folder("profiles"):
            path = folder / f"engine-{os.getpid()}-{time.time_ns()}.prof"
            with contextlib.suppress(OSError):
                profile.dump_stats(path)
                logger.info("Wrote a profile to %s", path)
                return
        logger.warning("The profile is lost, since the cache folder is full or read-only")


def _switch_gpu_profiler(action: str) -> None:
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        getattr(torch.cuda.profiler, action)()
