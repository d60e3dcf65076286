"""Whether a GPU can run the kernels with this driver, torch and Triton, and if not, what to install.

It runs in the launcher, before any weights are fetched or loaded, so it imports none of those libraries.
"""

import functools
import importlib.metadata
import importlib.util
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from ekiden_transport.support.cuda_driver import Card, cuda_version
from ekiden_transport.support.extras import install_command

_LEAST_CAPABILITY = (8, 0)
_BLACKWELL = (10, 0)
_LEAST_TRITON = Version("3.6")
# With an older Triton, attention can race on Blackwell, and the assembler fuses multiplies and adds there that it was
# told not to. Asynchronous matrix instructions also lack a fence. No failure from that is known on Hopper, so there an
# older Triton earns only a warning.
FENCED_TRITON = Version("3.7.1")
_FIRST_DRIVERS = {12: 525, 13: 580}  # For each major release of CUDA.
_CUPYS = {"cuda": "cupy-cuda13x", "cuda12": "cupy-cuda12x"}  # By extra.
_ASK_ASSEMBLER = "from triton.backends.nvidia.compiler import get_ptxas; print(get_ptxas({}{}).version)"


@functools.cache
def find_problem(card: Card) -> str | None:
    """What keeps this card from serving and how to mend it, or None if it can serve."""
    if card.capability < _LEAST_CAPABILITY:
        return f"{_named(card)} has compute capability {_dotted(card.capability)}, and the kernels need 8.0 or later"
    return _torch_problem(card) or _triton_problem(card) or _compiler_problem()


def find_risks(card: Card) -> Iterator[str]:
    """The warnings to give about a card that can serve."""
    version = _triton_version()
    if card.capability[0] == 9 and version is not None and version < FENCED_TRITON:
        yield (
            f"Triton {version} omits a memory fence on {_named(card)}. The self-test looks for races, "
            f"but Triton {FENCED_TRITON} (torch 2.13) is safer"
        )
    extra = _cuda_extra()
    if _installed_cupys() != [_CUPYS[extra]]:
        yield f"CUDA IPC and NCCL need {_CUPYS[extra]} and no other CuPy; run `{_install_extra(extra)}`"


def _cuda_extra() -> str:
    """The extra whose CuPy goes with the torch that is installed."""
    built_for = _torch_cuda_version()
    return "cuda12" if built_for and built_for[0] == 12 else "cuda"


def _torch_problem(card: Card) -> str | None:
    driver, built_for = cuda_version(), _torch_cuda_version()
    if driver[0] < 12:
        return f"the NVIDIA driver runs only CUDA {_dotted(driver)}; install {_driver_for(13)}"
    extra, major = ("cuda12", 12) if driver[0] == 12 else ("cuda", 13)
    reinstall = f"a CUDA {major} build of torch, from pytorch.org, and then run `{_install_extra(extra)}`"
    if built_for is None:
        return f"this build of torch has no CUDA; install {reinstall}"
    if built_for[0] > driver[0]:
        return (
            f"torch is built for CUDA {_dotted(built_for)}, and the NVIDIA driver runs only CUDA {driver[0]}; "
            f"install {_driver_for(built_for[0])}, or else {reinstall}"
        )
    if card.capability >= _BLACKWELL and built_for < (12, 8):
        return f"torch is built for CUDA {_dotted(built_for)}, and {_named(card)} needs a build for 12.8 or later"
    return None


def _triton_problem(card: Card) -> str | None:
    version = _triton_version()
    if version is None:
        return f"Triton, from the {_cuda_extra()} extra, is missing; run `{_install_extra(_cuda_extra())}`"
    least = FENCED_TRITON if card.capability >= _BLACKWELL else _LEAST_TRITON
    if version < least:
        return f"{_named(card)} needs Triton {least} or later, not {version}; install torch 2.13, which brings it"
    driver = cuda_version()[0]
    if driver < max(_FIRST_DRIVERS):  # Importing Triton is slow, so its assembler is asked only where it can matter.
        command = [sys.executable, "-P", "-c", _ASK_ASSEMBLER.format(*card.capability)]
        assembler = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
        if assembler and Version(assembler).major > driver:
            return (
                f"Triton {version} assembles for {_named(card)} with CUDA {assembler}, and the NVIDIA driver runs "
                f"only CUDA {driver}; install {_driver_for(Version(assembler).major)}"
            )
    return None


def _compiler_problem() -> str | None:
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install gcc"
    headers = (Path(sysconfig.get_path("include", scheme), "Python.h") for scheme in sysconfig.get_scheme_names())
    if not any(each.is_file() for each in headers):
        return "Triton needs Python's headers; install them, as python3-dev does"
    return None


def _torch_cuda_version() -> tuple[int, ...] | None:
    """The CUDA version that torch was built for, or None for a CPU build, found without importing torch.

    PyPI's builds do not have it in their package version, but each has it in a small file.
    """
    spec = importlib.util.find_spec("torch")
    assert spec is not None
    assert spec.origin is not None
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return Version(version).release if version else None


def _triton_version() -> Version | None:
    """The installed Triton's version, if there is one. Some builds of torch bring it under another name."""
    for name in ("triton", "pytorch-triton"):
        for distribution in importlib.metadata.distributions(name=name):
            return Version(Version(distribution.version).base_version)
    return None


def _installed_cupys() -> list[str]:
    return [name for name in _CUPYS.values() if any(importlib.metadata.distributions(name=name))]


def _install_extra(extra: str) -> str:
    """The shell command that installs an extra.

    The builds of CuPy share their files, so it first uninstalls any that is for another CUDA.
    """
    installed = _installed_cupys()
    if set(installed) <= {_CUPYS[extra]}:
        return install_command(extra)
    return f"{shlex.join([sys.executable, '-m', 'pip', 'uninstall', '--yes', *installed])} && {install_command(extra)}"


def _driver_for(cuda_major: int) -> str:
    first = _FIRST_DRIVERS.get(cuda_major)
    return f"NVIDIA driver {first} or later" if first else f"an NVIDIA driver for CUDA {cuda_major}"


def _named(card: Card) -> str:
    return f"GPU {card.number} ({card.name})"


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
