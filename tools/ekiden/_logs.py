"""One log format for the launcher and its engines."""

import logging


def configure_logging(label: str = "") -> None:
    """A program that has set up logging itself keeps its own handlers."""
    prefix = f"[{label}] ".replace("%", "%%") if label else ""
    logging.basicConfig(format=f"%(asctime)s {prefix}%(message)s", datefmt="%H:%M:%S")
    for package in ("ekiden", "ekiden_engine", "ekiden_frontend", "ekiden_transport"):
        if (logger := logging.getLogger(package)).level == logging.NOTSET:
            logger.setLevel(logging.INFO)
