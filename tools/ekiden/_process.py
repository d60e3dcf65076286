"""What each command does for its own process: its log, its errors and its limit on open files."""

import contextlib
import logging
import resource
import sys
from collections.abc import Iterator

from ekiden_transport.errors import EkidenError


def configure_logging(label: str = "") -> None:
    """Log Ekiden's messages from INFO up, each with the time and `label`.

    A program that has set up logging itself keeps its own handlers.
    """
    prefix = f"[{label}] ".replace("%", "%%") if label else ""
    logging.basicConfig(format=f"%(asctime)s {prefix}%(message)s", datefmt="%H:%M:%S")
    for package in ("ekiden", "ekiden_engine", "ekiden_frontend", "ekiden_transport"):
        logger = logging.getLogger(package)
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Turn an `EkidenError` into one line on standard error and exit status 1, with no traceback."""
    try:
        yield
    except EkidenError as error:
        print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        sys.exit(1)


def allow_many_files() -> None:
    """Raise the limit on open files as far as is allowed, since each open stream takes a file descriptor."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
