"""A stand-in for NVIDIA's driver library, and the environment in which Ekiden's processes find a simulated GPU."""

import os
import subprocess
from pathlib import Path

import triton

_HERE = Path(__file__).parent


def build_driver(folder):
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    flags = "-shared", "-fPIC", "-Werror", f"-I{headers}", "-o", folder / "libcuda.so.1"
    subprocess.run(["gcc", _HERE / "fake_driver.c", *flags], check=True)
    return folder / "libcuda.so.1"


def with_driver(library, settings, **more):
    return os.environ | {"LD_LIBRARY_PATH": str(library.parent), "FAKE_DRIVER": settings} | more


def with_simulated_gpus(library, **more):
    """Two of them. `simulated_gpu/sitecustomize.py` says what else can be set."""
    path = os.pathsep.join([str(_HERE / "simulated_gpu"), str(_HERE.parents[1]), os.environ.get("PYTHONPATH", "")])
    return with_driver(library, "13000 0 90 90", PYTHONPATH=path.rstrip(os.pathsep), **more)
