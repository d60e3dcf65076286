"""What each command does for its own process: its log, its errors and its limit on open files."""

import contextlib
import logging
import resource
import sys
from collections.abc import Iterator

from ekiden_transport.errors import EkidenError


def configure_logging(label: str = "") -> None:
    """A program that has set up logging itself keeps its own handlers."""
    prefix = f"[{label}] ".replace("%", "%%") if label else ""
    logging.basicConfig(format=f"%(asctime)s {prefix}%(message)s", datefmt="%H:%M:%S")
    for package in ("ekiden", "ekiden_engine", "ekiden_frontend", "ekiden_transport"):
        if (logger := logging.getLogger(package)).level == logging.NOTSET:
            logger.setLevel(logging.INFO)


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except EkidenError as error:
        print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        sys.exit(1)


def allow_many_files() -> None:
    """Each stream takes one."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
