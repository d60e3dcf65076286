import json
from types import SimpleNamespace

import pytest

from ekiden_transport.errors import StartupError
from ekiden_transport.extras import require_extra


@pytest.mark.parametrize(
    ("origin", "arguments"),
    [
        (None, "'ekiden[vision]'"),
        ({"url": "file:///a%20b", "dir_info": {"editable": True}}, "--editable '/a b[vision]'"),
        ({"url": "file:///a.whl", "archive_info": {}}, "'/a.whl[vision]'"),
        (
            {"url": "https://a.test/b", "vcs_info": {"vcs": "git", "commit_id": "c0"}},
            "'ekiden[vision] @ git+https://a.test/b@c0'",
        ),
    ],
)
def test_a_missing_extra_is_named_with_a_command_for_this_install(monkeypatch, origin, arguments):
    distribution = SimpleNamespace(read_text=lambda name: origin and json.dumps(origin))
    monkeypatch.setattr("importlib.metadata.distribution", lambda name: distribution)
    require_extra("vision", "json", "An image")
    with pytest.raises(StartupError) as raised:
        require_extra("vision", "absent.part", "An image")
    assert str(raised.value) == f"An image needs absent.part, from the vision extra; run `pip install {arguments}`"
