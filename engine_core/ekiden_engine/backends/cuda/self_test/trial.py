"""What a check works with: seeded inputs, the two comparisons, and a way to say which fallbacks might help."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from ekiden_engine.backends.cuda.fallbacks import NO_PIPELINING
from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.backends.reference import ReferenceOps
from ekiden_transport.errors import first_line

T = TypeVar("T")

REFERENCE = ReferenceOps()
_FINEST_STEP = 1e-4  # Float32 results differ by more than their rounding, since their sums have another order.


class MismatchError(Exception):
    """A kernel's result is wrong. The message completes a sentence that starts "the kernel ..."."""


class InvarianceError(MismatchError):
    """A result is close enough, but its bits depend on the batch."""


class RaceError(MismatchError):
    """The same launch has given two results."""


class CheckFailedError(Exception):
    """A kernel has failed its check, for the reason in `__cause__`.

    `remedies` are the fallbacks that might avoid it, likeliest first.
    """

    def __init__(self, description: str, remedies: tuple[str, ...]) -> None:
        super().__init__(description)
        self.remedies = remedies


class Trial:
    """The tools of one check: seeded random inputs, copies to and from the GPU, and comparisons of results.

    `max_tokens` is the size of the largest step that will be served.
    """

    def __init__(self, ops: CudaOps, max_tokens: int, num_runs: int, tries_every_tile: bool = False) -> None:
        self.ops = ops
        self.max_tokens = max_tokens
        self.tries_every_tile = tries_every_tile  # Otherwise, only those that some step would choose.
        self.generator = torch.Generator().manual_seed(0)
        self.num_runs = num_runs

    def random(self, *shape: int, dtype: torch.dtype = torch.float32, spread: float = 1) -> Tensor:
        return (spread * torch.randn(shape, generator=self.generator)).to(dtype)

    def to_gpu(self, value: T) -> T:
        """Copy a tensor, or a dataclass's tensors, to the GPU."""
        return _map_tensors(self.ops.upload, value)

    def to_host(self, value: T) -> T:
        def download(tensor: Tensor) -> Tensor:
            (copy,), completion = self.ops.download([tensor])
            completion.synchronize()
            return copy

        return _map_tensors(download, value)

    @contextlib.contextmanager
    def trying(self, kernel: str, *remedies: str) -> Iterator[None]:
        """Turn whatever goes wrong in this context into a `CheckFailedError` that blames `kernel`.

        `NO_PIPELINING` is always added to the `remedies`, since every kernel can do without its pipeline.
        """
        try:
            yield
            self.ops.check_device()  # An illegal access is reported only by a later call.
        except (torch.OutOfMemoryError, CheckFailedError):
            raise
        except Exception as error:
            if "out of memory" in str(error):  # Triton and CuPy have no type for it, and the kernel is not to blame.
                raise torch.OutOfMemoryError(str(error)) from error
            # A race is likelier in the pipeline than in one variant.
            order = (NO_PIPELINING, *remedies) if isinstance(error, RaceError) else (*remedies, NO_PIPELINING)
            problem = str(error) if isinstance(error, MismatchError) else f"could not run ({first_line(error)})"
            raise CheckFailedError(f"the kernel {kernel} {problem}", order) from error

    def repeat(self, compute: Callable[[], Tensor]) -> Tensor:
        """Run `compute` several times and return its result. Raise `RaceError` unless every run gives the same bits."""
        result = compute()
        for _ in range(self.num_runs - 1):
            if not self.are_same(compute(), result):
                raise RaceError("gives other bits from one run to the next")
        return result

    def float32_bits(self, result: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        """Each row of `result`, followed by the bits that its rounding dropped. `compute` is what gave it."""
        with self.showing_low_bits():
            return torch.cat([result.view(torch.int16), compute().view(torch.int16)], 1)

    @contextlib.contextmanager
    def showing_low_bits(self) -> Iterator[None]:
        """In this context, the kernels that sum give the bits that rounding drops, in place of their results."""
        self.ops.shows_low_bits = True
        try:
            yield
        finally:
            self.ops.shows_low_bits = False

    def expect_close(self, actual: Tensor, expected: Tensor, steps: float = 2) -> None:
        """Fail unless `actual` is within `steps` rounding steps of its type from `expected`.

        Both are matrices on the host.
        """
        limits = torch.finfo(actual.dtype)
        ours, theirs = (each.double().clamp(limits.min, limits.max).nan_to_num() for each in (actual, expected))
        # A sum's error goes with the size of its terms, and trained weights make some outputs far larger than the rest.
        squares = theirs.square()
        size = torch.maximum(squares.mean(0), squares.mean(1, keepdim=True)).sqrt() + theirs.abs()
        is_wrong = (ours - theirs).abs() > steps * max(limits.eps, _FINEST_STEP) * size
        self.expect(not (is_wrong | (actual.isnan() != expected.isnan())).any(), "differs from torch")

    def expect_invariant(self, ours: Tensor, theirs: Tensor, difference: str) -> None:
        """Fail if two results differ in any bit, unless the backend does not promise to be reproducible."""
        if self.ops.is_reproducible and not self.are_same(ours, theirs):
            raise InvarianceError(f"gives other bits {difference}")

    def expect(self, is_right: object, problem: str) -> None:
        if not is_right:
            raise MismatchError(problem)

    def are_same(self, ours: Tensor, theirs: Tensor) -> bool:
        return torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


def ints(values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32)


def repeat_rows(rows: Tensor, count: int) -> Tensor:
    return rows[torch.arange(count, device=rows.device) % len(rows)]


def _map_tensors(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return convert(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **{name: _map_tensors(convert, each) for name, each in vars(value).items()})
    return value
