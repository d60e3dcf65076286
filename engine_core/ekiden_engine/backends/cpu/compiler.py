"""Compiles kernels to C functions, cached on disk, and packs their arguments."""

import struct
from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

import numba
from numba import types

from ekiden_engine.backends.cpu.kernel_cache import load_or_compile

# The types of a kernel's arguments. A pointer is an address in Python, and can be indexed in a kernel.
Int = Annotated[int, types.int64]
Float = Annotated[float, types.float32]
Floats = Annotated[Any, types.CPointer(types.float32)]
Ints = Annotated[Any, types.CPointer(types.int32)]
Longs = Annotated[Any, types.CPointer(types.int64)]
Typed = Annotated[Any, None]  # A pointer to weights or KV, whose element type is chosen when the kernel is compiled.

_OPTIONS = {"error_model": "numpy", "_nrt": False}

# For functions that kernels call.
helper = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)


class Kernel:
    """A kernel compiled to a C function, with the binary layout of its arguments.

    The kernel is `function(arguments, task, scratch)`, where `arguments[0]` is a tuple of the class `fields`. A launch
    calls it once for each task, in any order and on any thread.
    """

    def __init__(self, function: Callable[..., None], fields: type, element_type: Any = None) -> None:
        hints = get_type_hints(fields, include_extras=True).values()
        field_types = [hint.__metadata__[0] or types.CPointer(element_type) for hint in hints]
        arguments = types.CPointer(types.BaseTuple.from_types(field_types, fields))
        self._compiled = compile_cached(function, types.void(arguments, types.int64, types.CPointer(types.float32)))
        formats = "".join("f" if each == types.float32 else "q" for each in field_types)
        self._layout = struct.Struct(formats + "0q")  # "0q" pads the end to a whole 64-bit word.
        self.address: int = self._compiled.address

    def pack(self, arguments: tuple[Any, ...]) -> bytes:
        return self._layout.pack(*arguments)


def compile_cached(function: Callable[..., Any], signature: Any) -> Any:
    """Compile `function` to a C function, or load it from the cache on disk."""
    name = f"{function.__module__}.{function.__qualname__}{signature}"
    return load_or_compile(name, lambda cache: numba.cfunc(signature, cache=cache, **_OPTIONS)(function))
