"""Names a missing optional dependency, with the command that installs it."""

import importlib.metadata
import importlib.util
import re
import shlex
import sys

from ekiden_transport.errors import StartupError


def require_extra(extra: str, module: str, purpose: str) -> None:
    """Raise `StartupError` unless `module` is installed. `purpose` is what needs it, such as `--cluster ray`."""
    try:
        is_installed = importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent package is missing.
        is_installed = False
    if not is_installed:
        raise StartupError(f"{purpose} needs {module}, from the {extra} extra; run `{install_command(extra)}`")


def install_command(extra: str) -> str:
    """The pip command that installs an extra.

    It names the extra's own packages, so it works wherever this copy of Ekiden came from.
    """
    try:
        marked = (each.partition(";") for each in importlib.metadata.requires("ekiden") or ())
        packages = [name.strip() for name, _, marker in marked if re.search(rf"extra == .{extra}\b", marker)]
    except importlib.metadata.PackageNotFoundError:  # It is being run from a bare checkout.
        packages = []
    return shlex.join([sys.executable, "-m", "pip", "install", *(packages or [f".[{extra}]"])])
