"""The ways in which a matrix can be stored in safetensors, as a config declares them. Each has one reader."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ekiden_transport.errors import StartupError

ALL = -1  # As a block's height or width: all of the matrix's. GPTQ's configs write it so too.
_SMALLEST_WIDTH = 16  # Backends take no smaller group.


class Block(NamedTuple):
    """The part of a matrix that shares one scale. Those at the edges may be cut short."""

    height: int  # In outputs.
    width: int  # In inputs.


TENSOR, ROW = Block(ALL, ALL), Block(1, ALL)


@dataclass(frozen=True)
class Scheme:
    """How one matrix is stored."""

    bits: int
    block: Block

    @property
    def label(self) -> str:
        return f"{self.bits} bits"


@dataclass(frozen=True)
class Gptq(Scheme):
    """Integers packed along the inputs, and stored transposed."""

    zero_offset: int  # What to add to a stored zero: 1 in the first version of the format, and 0 in the second.


@dataclass(frozen=True)
class Awq(Scheme):
    """Nibbles packed along the outputs, and stored transposed."""


@dataclass(frozen=True)
class PackedIntegers(Scheme):
    """Integers packed along the inputs, as compressed-tensors does."""

    needs_zeros: bool


@dataclass(frozen=True)
class ByteIntegers(Scheme):
    """Signed integers with a byte each."""

    needs_zeros: bool


@dataclass(frozen=True)
class Fp8(Scheme):
    """E4M3 numbers."""

    has_exponent_scales: bool = False  # Whether a scale may be stored as its exponent's byte.

    @property
    def label(self) -> str:
        return "FP8"


@dataclass(frozen=True)
class Nvfp4(Scheme):
    """E2M1 numbers with an E4M3 scale for each 16, under one scale for the tensor."""

    bits: int = 4
    block: Block = Block(1, 16)  # noqa: RUF009 (a tuple)
    is_modelopt: bool = False  # Or else from compressed-tensors, which has other names and inverts the tensor's scale.

    @property
    def label(self) -> str:
        return "NVFP4"


@dataclass(frozen=True)
class Mxfp4(Scheme):
    """E2M1 numbers with a power of two for each 32."""

    bits: int = 4
    block: Block = Block(1, 32)  # noqa: RUF009 (a tuple)

    @property
    def label(self) -> str:
        return "MXFP4"


@dataclass(frozen=True)
class Quantization:
    """A checkpoint's format, and every scheme that its config mentions.

    A config also says which modules have which scheme, but by their names and classes in whatever library wrote it,
    and those often differ from the tensors' names. So a matrix gets the scheme that its own tensors fit.
    """

    method: str
    schemes: tuple[Scheme, ...]

    @classmethod
    def of(cls, method: str, schemes: Iterable[Scheme]) -> "Quantization":
        """Raise `StartupError` unless backends take the schemes' blocks, and the scales' shapes tell them apart."""
        distinct = tuple(sorted(set(schemes), key=lambda scheme: (scheme.bits, repr(scheme))))
        blocks = [scheme.block for scheme in distinct]
        for block in blocks:
            if block.width != ALL and (block.width <= 0 or block.width % _SMALLEST_WIDTH):
                raise unsupported(f"{method} with groups of {block.width}, which is no multiple of {_SMALLEST_WIDTH}")
        for sizes in ({block.height for block in blocks} - {ALL}, {block.width for block in blocks} - {ALL}):
            # 192 inputs make two groups of 96, or two of 128. Sizes that are twice as far apart never agree so.
            for smaller, larger in itertools.pairwise(sorted(sizes)):
                if larger < 2 * smaller:
                    raise unsupported(f"{method} with groups of both {smaller} and {larger}")
        return cls(method, distinct)

    @property
    def name(self) -> str:
        """For display, such as "GPTQ, 4 bits"."""
        labels = " and ".join(dict.fromkeys(scheme.label for scheme in self.schemes))
        return labels if labels == self.method else f"{self.method}, {labels}"


def unsupported(what: str) -> StartupError:
    return StartupError(f"unsupported quantization: {what}; choose another checkpoint of this model")


def refuse_options(method: str, settings: dict[str, Any], supported: dict[str, tuple[Any, ...]]) -> None:
    """Raise `StartupError` if an option has a value that `supported` lacks. Null or empty is the default."""
    for option, allowed in supported.items():
        value = settings.get(option)
        if value not in (None, {}, [], *allowed):
            shown = "" if isinstance(value, dict | list) else f" = {value!r}"
            raise unsupported(f"{method} with {option}{shown}")
