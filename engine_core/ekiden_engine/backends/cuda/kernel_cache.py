"""Triton's cache of compiled kernels, set up so that neither damage nor a full disk stops a start."""

import os
from collections.abc import Iterable
from pathlib import Path

from triton import knobs
from triton.runtime.cache import FileCacheManager

from ekiden_engine.backends.seal import seal_of
from ekiden_engine.host import can_write_in
from ekiden_transport.net.runtime_folder import runtime_folder


def prepare_cache() -> None:
    """Call this before any kernel is compiled. A user's own `TRITON_CACHE_MANAGER` is left in place."""
    if not can_write_in(Path(knobs.cache.dir)):  # Triton cannot work without a folder.
        os.environ["TRITON_CACHE_DIR"] = str(runtime_folder() / "triton")
    os.environ.setdefault("TRITON_CACHE_MANAGER", f"{__name__}:{SealedCache.__name__}")


class SealedCache(FileCacheManager):
    """Keeps a digest beside each entry, and takes one that differs for a miss. Triton would load it unchecked.

    An entry is a kernel's group of files, or the one library that launches it.
    """

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        self._seal(filename, group.values())
        return str(super().put_group(filename, group))

    def get_group(self, filename: str) -> dict[str, str] | None:
        group = super().get_group(filename)
        return group if group and self._is_sealed(filename, group.values()) else None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        path = str(super().put(data, filename, binary))
        if filename.endswith(".so"):
            self._seal(filename, [path])
        return path

    def get_file(self, filename: str) -> str | None:
        path: str | None = super().get_file(filename)
        return None if path and filename.endswith(".so") and not self._is_sealed(filename, [path]) else path

    def _seal(self, name: str, paths: Iterable[str]) -> None:
        super().put(seal_of(paths), f"{name}.sha256")

    def _is_sealed(self, name: str, paths: Iterable[str]) -> bool:
        try:
            return Path(self.cache_dir, f"{name}.sha256").read_bytes() == seal_of(paths)
        except OSError:
            return False
