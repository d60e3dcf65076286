"""The built wheel, installed outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from tests.support.bodies import CHAT
from tests.support.processes import serve

ROOT = Path(__file__).parents[2]
# Nothing of the checkout is importable, and there is no compiler to find.
OUTSIDE = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CC")} | {"PATH": ""}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


def install(wheel, venv):
    """Dependencies are resolved afresh, since the test tools' pins could hide a release that breaks a plain install.

    Only torch, which takes minutes, is borrowed from this environment.
    """
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    borrowed = ("torch", "functorch", *(("nvidia", "cuda", "triton") if torch.version.cuda else ()))
    for path in Path(torch.__file__).parents[1].iterdir():
        if path.name.startswith(borrowed) and path.suffix == ".dist-info":
            # With no list of its files, an installer can never uninstall it through the links.
            shutil.copytree(path, packages / path.name, ignore=shutil.ignore_patterns("RECORD"))
        elif path.name.startswith(borrowed):
            (packages / path.name).symlink_to(path)
    flags = "--quiet", "--python", venv, "--only-binary", ":all:"
    pin = f"torch=={torch.__version__}"
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", *flags, wheel, pin], env=OUTSIDE, check=True)


def test_the_wheel_has_four_typed_packages_and_the_licence(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    packages = {name.partition("/")[0] for name in names if ".dist-info/" not in name}
    assert packages == {"ekiden", "ekiden_engine", "ekiden_frontend", "ekiden_transport"}
    assert {f"{package}/py.typed" for package in packages} <= set(names)
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


def test_the_base_install_serves_a_reply_and_the_console(wheel, tiny_chat_folder, tmp_path):
    install(wheel, venv := tmp_path / "venv")
    assert not [*venv.glob("lib/*/site-packages/transformers"), *venv.glob("lib/*/site-packages/cupy")]
    env = OUTSIDE | {"XDG_CACHE_HOME": str(tmp_path)}
    with serve(tiny_chat_folder, command=[venv / "bin/ekiden"], cwd=tmp_path, env=env) as server:
        reply = server.ok(CHAT, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})
        assert reply["usage"]["completion_tokens"] == 1
        assert "<title>Ekiden</title>" in server.ok("/")
        for path in (ROOT / "frontend/ekiden_frontend/console").glob("[!_.]*"):
            assert server.ok(f"/console/{path.name}") == path.read_text()
