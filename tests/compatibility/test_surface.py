"""The comparison with `public_surface.txt` tells a broken promise from a new name, and only ever adds lines."""

import pytest

from tests.compatibility.surface import ROUTE_GROUPS, assert_promises_kept

PROMISED = "body <chat> messages\nflag serve --port\npython serve(model, host, options)\n"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.delenv("EKIDEN_TEST_ADD_PROMISES", raising=False)
    path = tmp_path / "public_surface.txt"
    path.write_text(PROMISED)
    return path


@pytest.mark.parametrize(
    ("offered", "headings"),
    [
        (["flag serve --port", "flag serve --new"], ["A new name needs its line"]),
        (["flag serve --renamed"], ["A promise is broken", "A new name needs its line"]),
        (["body /v1/chat/completions messages"], ["A promise is broken"]),
        (["python serve(model, host, new, options)"], ["A new name needs its line"]),
        (["python serve(model, host)"], ["A promise is broken"]),
        (["python serve(host, model, options)"], ["A promise is broken", "A new name needs its line"]),
    ],
)
def test_a_failure_says_what_is_wrong(file, offered, headings):
    with pytest.raises(pytest.fail.Exception) as failure:
        assert_promises_kept(offered[0].split()[0], offered, file)
    lines = str(failure.value).splitlines()
    assert [line.partition(".")[0] for line in lines if not line.startswith(" ")] == headings


def test_adding_keeps_every_line_and_cannot_hide_a_broken_promise(file, monkeypatch):
    monkeypatch.setenv("EKIDEN_TEST_ADD_PROMISES", "1")
    with pytest.raises(pytest.fail.Exception, match="A promise is broken"):
        assert_promises_kept("flag", ["flag serve --renamed"], file)
    assert file.read_text() == PROMISED

    offered = [f"body {route} {field}" for route in ROUTE_GROUPS["<chat>"] for field in ("messages", "audio")]
    assert_promises_kept("body", offered, file)
    assert file.read_text() == "body <chat> audio\n" + PROMISED
