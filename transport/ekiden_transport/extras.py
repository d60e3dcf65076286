"""Names a missing optional dependency, with the command that installs it."""

import importlib.metadata
import importlib.util
import json
import shlex
from urllib.parse import unquote, urlsplit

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
    """It names the place that this copy came from, since an index may not have it."""
    try:
        origin = json.loads(importlib.metadata.distribution("ekiden").read_text("direct_url.json") or "{}")
    except importlib.metadata.PackageNotFoundError:
        origin = {"url": "file:."}
    requirement, url = f"ekiden[{extra}]", origin.get("url", "")
    if vcs := origin.get("vcs_info"):
        requirement += f" @ {vcs['vcs']}+{url}@{vcs['commit_id']}"
    elif url.startswith("file:"):
        requirement = f"{unquote(urlsplit(url).path)}[{extra}]"
    elif url:
        requirement += f" @ {url}"
    flags = ["--editable"] if origin.get("dir_info", {}).get("editable") else []
    return shlex.join(["pip", "install", *flags, requirement])
