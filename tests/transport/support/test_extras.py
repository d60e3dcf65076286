import shlex
import sys
import tomllib

import pytest

from ekiden_transport.errors import StartupError
from ekiden_transport.support.extras import require_extra
from tests.support.manual import ROOT


@pytest.mark.parametrize("extra", ["cuda", "cuda12", "cluster", "vision"])
def test_a_missing_extra_is_named_with_a_command_for_this_environment(extra):
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][extra]
    require_extra(extra, "json", "An image")
    with pytest.raises(StartupError) as raised:
        require_extra(extra, "absent.part", "An image")
    words, command, _ = str(raised.value).split("`")
    assert words == f"An image needs absent.part, from the {extra} extra; run "
    assert shlex.split(command) == [sys.executable, "-m", "pip", "install", *packages]
