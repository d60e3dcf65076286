"""Tells whether a kernel's files are still as they were cached. Neither compiler checks before it runs them."""

import hashlib
from collections.abc import Iterable
from pathlib import Path


def seal_of(paths: Iterable[str | Path]) -> bytes:
    """A digest of the files' contents, to keep beside them."""
    digests = [hashlib.sha256(path.read_bytes()).digest() for path in sorted(map(Path, paths))]
    return hashlib.sha256(b"".join(digests)).hexdigest().encode()
