"""How Triton kernels are launched. The KV pool's copy calls `launch` itself, and the rest go through a `Launcher`."""

from typing import Any

from ekiden_engine.backends.cuda.binaries import Binaries

_binaries = Binaries()


class KernelError(RuntimeError):
    """A kernel could not be compiled or launched. The message is one line, and names it."""


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launch a kernel with no fusing of multiplies and adds. Any failure becomes a `KernelError`."""
    options["enable_fp_fusion"] = False
    try:
        _binaries.launch(kernel, grid, arguments, options)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:  # Triton wraps a compile error once for each function on the way to it.
            cause = cause.__cause__
        last_line = str(cause).strip().rpartition("\n")[2]  # It quotes the source first.
        raise KernelError(f"{kernel.__name__}: {type(cause).__name__}: {last_line}") from error


class Launcher:
    """Launches one backend's kernels, under the settings that the self-test controls."""

    def __init__(self) -> None:
        self.is_dry = False  # Whether launches are skipped.
        self.is_pipelined = True
        self._launched: set[str] = set()
        self._takes_new_kernels = True

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        if self.is_dry:
            return
        if kernel.__name__ not in self._launched:
            if not self._takes_new_kernels:
                raise KernelError(f"{kernel.__name__}: the self-test has no check that tries it")
            self._launched.add(kernel.__name__)
        if not self.is_pipelined:
            options["num_stages"] = 1
        launch(kernel, grid, *arguments, **options)

    def forbid_new_kernels(self) -> None:
        """From now on, refuse any kernel that has not been launched yet, since the self-test has not checked it."""
        self._takes_new_kernels = False
