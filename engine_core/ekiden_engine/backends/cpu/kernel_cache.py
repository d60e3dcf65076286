"""The compiled kernels on disk. What is damaged there is compiled again, and a cache that fails is done without."""

import contextlib
import fcntl
import functools
import hashlib
import logging
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba

from ekiden_engine.backends.cpu.target import INSTRUCTION_SET, INT8_DOT
from ekiden_engine.backends.seal import seal_of
from ekiden_engine.host import cache_folder
from ekiden_transport.errors import first_line

logger = logging.getLogger(__name__)

_LOCK_TIMEOUT_S = 10
_SEAL = "sha256"
_NUMBA_FILES = "*.nb[ic]"  # Its index and its data.


def load_or_compile(name: str, compile_kernel: Callable[[bool], Any]) -> Any:
    """A kernel, from the cache if it can be. `compile_kernel` is told whether numba may use its cache.

    `name` must tell the kernel's signatures apart.
    """
    root = _cache_root()
    if root is not None:
        try:
            with _one_process_at_a_time(root):
                return _through_cache(root / hashlib.sha256(name.encode()).hexdigest()[:16], compile_kernel)
        except Exception as error:  # If the kernel itself is at fault, it raises again below.
            logger.warning("A kernel is compiled without the cache in %s: %s", root, first_line(error))
    return compile_kernel(False)


def _through_cache(folder: Path, compile_kernel: Callable[[bool], Any]) -> Any:
    """Each kernel has a folder of its own, sealed with a digest: numba would run damaged machine code unchecked."""
    if folder.exists() and not _is_sealed(folder):
        logger.info("Compiling a kernel again, since its copy in %s is incomplete or damaged", folder)
        shutil.rmtree(folder)
    folder.mkdir(exist_ok=True)
    original = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder)
    try:
        kernel = compile_kernel(True)
    finally:
        numba.config.CACHE_DIR = original
    if not kernel.cache_hits:
        (folder / _SEAL).write_bytes(seal_of(folder.rglob(_NUMBA_FILES)))
    return kernel


def _is_sealed(folder: Path) -> bool:
    try:
        return (folder / _SEAL).read_bytes() == seal_of(folder.rglob(_NUMBA_FILES))
    except OSError:
        return False


@contextlib.contextmanager
def _one_process_at_a_time(folder: Path) -> Iterator[None]:
    """Hold a lock on the cache folder, so that engines that start together compile each kernel once.

    After a timeout this goes on without the lock, in case the process that holds it is frozen.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Some file systems have no locks.
            lock = stack.enter_context((folder / "lock").open("w"))
            deadline_s = time.monotonic() + _LOCK_TIMEOUT_S
            while time.monotonic() < deadline_s:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.005)
        yield


@functools.cache
def _cache_root() -> Path | None:
    """The folder for compiled kernels, or None if there can be none.

    Its name hashes every source that goes into a kernel, because numba notices a change only in the kernel's own file.
    """
    engine = Path(__file__).parents[2]
    shared = ["backends/ops.py", "cache/layout.py", "activations.py"]
    paths = [*sorted(Path(__file__).parent.rglob("*.py")), *(engine / name for name in shared)]
    sources = b"".join(path.read_bytes() for path in paths)
    root = cache_folder("kernels", f"{INSTRUCTION_SET}-{INT8_DOT}-{hashlib.sha256(sources).hexdigest()[:16]}")
    if root is None:
        logger.warning("The cache folder is full or read-only, so the kernels are compiled at each start")
    return root
