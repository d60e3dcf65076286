"""The releases that the working tree must stay compatible with, and the means to run their code."""

import io
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass

import pytest

from tests.support.manual import ROOT


@dataclass(frozen=True)
class Release:
    commit: str
    source_folders: tuple[str, ...]  # Those that hold its packages.

    @property
    def name(self):
        return self.commit[:7]

    @property
    def stored_files(self):
        """The folder of what a user of this release could have written: `--config` files and a router."""
        return ROOT / "tests/compatibility/releases" / self.name

    @property
    def is_in_clone(self):
        try:
            self._git("cat-file", "-e", f"{self.commit}^{{commit}}")
        except (FileNotFoundError, subprocess.CalledProcessError):
            return False
        return True

    def skip_unless_in_clone(self):
        if not self.is_in_clone:
            pytest.skip(f"this needs the code of release {self.name}, which only a full git clone has")

    def extract(self, folder):
        """Write the release's whole tree into the folder."""
        with tarfile.open(fileobj=io.BytesIO(self._git("archive", self.commit))) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.11.4.
            archive.extractall(folder)

    def run_python(self, tree, *arguments):
        """Run Python with the packages of an extracted tree ahead of the installed ones, and return its output."""
        path = os.pathsep.join(str(tree / folder) for folder in self.source_folders)
        command = [sys.executable, "-P", *map(str, arguments)]
        return subprocess.check_output(command, cwd=tree, env=os.environ | {"PYTHONPATH": path}, text=True, timeout=120)

    def _git(self, *arguments):
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, check=True).stdout


# A new release needs an entry here, and a folder of stored files like those of the last one.
RELEASES = [
    Release("f6f15640b916fc68ac9af1f70f83e7e9757efffb", ("tools", "frontend", "engine_core", "transport")),
]
