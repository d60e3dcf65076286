"""Writes the kit: the wheels that the host lacks, for several versions of Python, and `run.sh`."""

import argparse
import importlib.metadata
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Collection
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE.parents[1]
_PYTHONS = ("3.11", "3.12", "3.13")
# pip matches each tag exactly, so with too few of them it would settle for an old release, or find none.
_PLATFORMS = ["manylinux1_x86_64", "manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 36))]


def host_packages() -> set[str]:
    lines = (_HERE / "host-packages.txt").read_text(encoding="utf-8-sig").splitlines()
    return {canonicalize_name(name) for line in lines if (name := line.partition("#")[0].strip())}


def project_requirements() -> list[Requirement]:
    return list(map(Requirement, tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]["dependencies"]))


def build(kit: Path, pythons: Collection[str] = _PYTHONS) -> None:
    wheels = kit / "wheels"
    shutil.rmtree(wheels, ignore_errors=True)
    # pip would fetch what the host has too, so this follows the requirements itself, one level at a time.
    present, carried, needed = host_packages(), list[str](), project_requirements()
    while missing := [each for each in needed if canonicalize_name(each.name) not in present]:
        _download(wheels, pythons, lines := [f"{each.name}{each.specifier}" for each in missing])
        carried += lines
        present |= {canonicalize_name(each.name) for each in missing}
        needed = [each for wheel in sorted(wheels.iterdir()) for each in _requirements_of(wheel)]
    # The code that runs is the checkout's. This wheel is for its metadata, which /version and the install hints read.
    _pip("wheel", f"--wheel-dir={wheels}", str(_ROOT))
    (kit / "requirements.txt").write_text("\n".join([*sorted(set(carried)), "ekiden", ""]))
    shutil.copy(_HERE / "run.sh", kit)


def _download(folder: Path, pythons: Collection[str], requirements: list[str]) -> None:
    flags = ["--only-binary=:all:", f"--dest={folder}", *(f"--platform={each}" for each in _PLATFORMS)]
    for python in pythons:
        _pip("download", f"--python-version={python}", *flags, *requirements)


def _requirements_of(wheel: Path) -> list[Requirement]:
    (distribution,) = importlib.metadata.distributions(path=[str(wheel)])
    requirements = map(Requirement, distribution.requires or ())
    hosts = [{"python_version": each, "python_full_version": f"{each}.0", "extra": ""} for each in _PYTHONS]
    return [each for each in requirements if each.marker is None or any(map(each.marker.evaluate, hosts))]


def _pip(command: str, *arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", command, "--quiet", "--no-deps", *arguments], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    build(folder := parser.parse_args().folder)
    size_mb = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6
    print(f"Wrote {folder}, {size_mb:.0f} MB. In a checkout on the GPU host, run: sh {folder}/run.sh --out results")
