"""Compiles kernels to C functions, cached on disk, and packs their arguments."""

import contextlib
import fcntl
import functools
import hashlib
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import numba
from numba import types

from ekiden_engine.backends.cpu.target import INSTRUCTION_SET
from ekiden_engine.host import cache_folder

# The types of a kernel's arguments. A pointer is an address in Python, and can be indexed in a kernel.
Int = Annotated[int, types.int64]
Float = Annotated[float, types.float32]
Floats = Annotated[Any, types.CPointer(types.float32)]
Halves = Annotated[Any, types.CPointer(types.uint16)]  # float16, which numba has no type for.
Ints = Annotated[Any, types.CPointer(types.int32)]
Longs = Annotated[Any, types.CPointer(types.int64)]
Weights = Annotated[Any, None]  # Its element type is chosen when the kernel is compiled.

_LOCK_TIMEOUT_S = 10
_OPTIONS = {"error_model": "numpy", "_nrt": False}

# For functions that kernels call.
helper = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)


class Kernel:
    """A kernel compiled to a C function, with the binary layout of its arguments.

    The kernel is `function(arguments, task, scratch)`, where `arguments[0]` is a tuple of the class `fields`. A launch
    calls it once for each task, in any order and on any thread.
    """

    def __init__(self, function: Callable[..., None], fields: type, weight_type: Any = None) -> None:
        hints = get_type_hints(fields, include_extras=True).values()
        field_types = [hint.__metadata__[0] or types.CPointer(weight_type) for hint in hints]
        arguments = types.CPointer(types.BaseTuple.from_types(field_types, fields))
        self._compiled = compile_cached(function, types.void(arguments, types.int64, types.CPointer(types.float32)))
        formats = "".join("f" if each == types.float32 else "q" for each in field_types)
        self._layout = struct.Struct(formats + "0q")  # "0q" pads the end to a whole 64-bit word.
        self.address: int = self._compiled.address

    def pack(self, arguments: tuple[Any, ...]) -> bytes:
        return self._layout.pack(*arguments)


def compile_cached(function: Callable[..., Any], signature: Any) -> Any:
    """Compile `function` to a C function, or load it from the cache on disk."""
    folder = _cache_folder()
    original = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder)
    try:
        with _one_process_at_a_time(folder):
            return numba.cfunc(signature, cache=folder is not None, **_OPTIONS)(function)
    finally:
        numba.config.CACHE_DIR = original


@contextlib.contextmanager
def _one_process_at_a_time(folder: Path | None) -> Iterator[None]:
    """Hold a lock on the cache folder, so that engines that start together compile each kernel once.

    After a timeout this goes on without the lock, in case the process that holds it is frozen.
    """
    with contextlib.ExitStack() as stack:
        if folder is not None:
            lock = stack.enter_context((folder / "lock").open("w"))
            deadline_s = time.monotonic() + _LOCK_TIMEOUT_S
            while time.monotonic() < deadline_s:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    time.sleep(0.005)
                    continue
                except OSError:  # Some file systems have no locks.
                    pass
                break
        yield


@functools.cache
def _cache_folder() -> Path | None:
    """The folder for compiled kernels, or None if there can be none.

    Its name hashes every source that goes into a kernel, because numba notices a change only in the kernel's own file.
    """
    engine = Path(__file__).parents[2]
    shared = ["backends/ops.py", "cache/layout.py", "activations.py"]
    paths = [*sorted(Path(__file__).parent.glob("*.py")), *(engine / name for name in shared)]
    sources = b"".join(path.read_bytes() for path in paths)
    return cache_folder("kernels", f"{INSTRUCTION_SET}-{hashlib.sha256(sources).hexdigest()[:16]}")
