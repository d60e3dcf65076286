"""Remembers which binary Triton chose for a launch, so that the next one like it need not ask again.

Triton chooses by the arguments' types, the constants and options, each pointer's alignment, and each integer's width,
its divisibility by 16, and whether it is 1. Launches count as alike here only if their numbers are equal, which
is stricter than that, and than any rule that a later Triton may have for numbers. A model's layers repeat each
other's numbers, so even a step of a new size asks Triton only in its first layer.
"""

import dataclasses
import functools
import inspect
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

_MOST_BINARIES = 1 << 14  # Each size of step adds a few entries.
_SCALARS = int, float, str, type(None)


class _Binary(NamedTuple):
    """A compiled kernel, which takes all of its arguments by position."""

    compiled: Any
    last_arguments: tuple[Any, ...]  # Those that the launch gave by name, or left to their defaults.


class Binaries:
    """Launches Triton kernels, directly if a launch like this one has gone through Triton before."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Binary] = {}

    def launch(self, kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        """Do what `kernel[grid](*arguments, **options)` does."""
        key = _key(kernel, arguments, options)
        try:
            binary = self._known.get(key)
        except TypeError:  # An argument has no hash, as a tensor descriptor has none.
            binary = None
        if binary is not None:
            binary.compiled[(*grid, 1, 1)[:3]](*arguments, *binary.last_arguments)
            return

        compiled = kernel[grid](*arguments, **options)
        if compiled is None:  # The interpreter has no binaries.
            return
        others = [each for each in arguments if not isinstance(each, Tensor)]
        if all(map(_is_plain, [*others, *options.values()])):
            if len(self._known) >= _MOST_BINARIES:
                self._known.clear()
            parameters = list(inspect.signature(kernel.fn).parameters.values())[len(arguments) :]
            self._known[key] = _Binary(compiled, tuple(options.get(each.name, each.default) for each in parameters))


def _key(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Hashable:
    """A value that is equal only for launches that take the same binary. It has the types, since 1 == 1.0 == True."""
    values = [*arguments, *options.values()]
    types = tuple(map(type, values))
    places = _tensor_places(types)
    for place in places:
        tensor = values[place]
        values[place] = tensor.dtype, tensor.data_ptr() % 16
    device = arguments[places[0]].get_device() if places and places[0] < len(arguments) else None
    return kernel.fn, device, types, tuple(options), tuple(values)


@functools.cache
def _tensor_places(types: tuple[type, ...]) -> list[int]:
    return [place for place, each in enumerate(types) if issubclass(each, Tensor)]


def _is_plain(value: Any) -> bool:
    """Whether a value is all that Triton can tell of it, and holds on to no memory."""
    if dataclasses.is_dataclass(value) and isinstance(value, Hashable):
        value = tuple(vars(value).values())
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, _SCALARS)
