"""A fleet that is given a revision, another model's tokenizer, and several names and keys."""

import os
import signal

import pytest

from tests.support.mock_hub import COMMIT, use_hub
from tests.support.models import copy_tokenizer, save_random_model
from tests.support.processes import launch, serve, wait_until

NEXT = "d" * 40
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "temperature": 0, "logprobs": True}


@pytest.fixture
def hub(tmp_path, smollm_folder, monkeypatch):
    """The model has no tokenizer of its own, and other weights at each commit."""
    for seed, suffix in enumerate(("", f"@{NEXT}")):
        save_random_model(tmp_path / f"root/a/model{suffix}", vocab_size=49152, seed=seed)
    (tmp_path / "root/a/tokenizer").mkdir()
    copy_tokenizer(smollm_folder, tmp_path / "root/a/tokenizer")
    with use_hub(tmp_path / "root", tmp_path, monkeypatch) as hub:
        hub.refs["stable"] = COMMIT
        yield hub


def test_a_replacement_reads_the_same_commit_and_every_name_and_key_works(hub, tmp_path):
    file = tmp_path / "serve.toml"
    file.write_text('revision = "stable"\ntokenizer = "a/tokenizer"\napi-key = ["one", "two,2"]\n')
    with serve("a/model", "--config", file, "--served-model-name", "x", "y", "--served-model-name", "z") as server:

        def call(path, body=None, key="one"):
            return server.call(path, body, {"authorization": f"Bearer {key}"})

        assert [call("/v1/models", key=key)[0] for key in ("one", "two,2", "two", "one,two,2")] == [200, 200, 401, 401]
        assert [each["id"] for each in call("/v1/models")[1]["data"]] == ["x", "y", "z"]
        assert call("/v1/chat/completions", CHAT | {"model": "a/model"})[0] == 404
        _, before = call("/v1/chat/completions", CHAT | {"model": "z"})
        assert before["model"] == "x"

        hub.refs = dict.fromkeys(hub.refs, NEXT)
        hub.requests.clear()
        (engine,) = call("/admin/engines")[1]["engines"]
        os.kill(engine["pid"], signal.SIGKILL)
        wait_until(lambda: call("/admin/engines")[1]["engines"][0]["pid"] != engine["pid"])
        wait_until(lambda: call("/health")[0] == 200)
        assert call("/v1/chat/completions", CHAT)[1]["choices"] == before["choices"]
        assert not hub.requests


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ("serve", "--port", 0, "--tensor-parallel-size", 2),
        ("serve", "--port", 0, "--prefill", 1, "--decode", 1, "--speculative", "a/model"),
        ("router", "--router-port", 0, "--endpoint-ports", 0, 0),
    ],
)
def test_every_shape_of_fleet_resolves_a_revision_once(hub, command):
    hub.moves_after_listing = {"stable": NEXT}
    with launch(command[0], "a/model", *command[1:], "--revision", "stable", "--tokenizer", "a/tokenizer") as server:
        reply = server.ok("/v1/chat/completions", CHAT | {"response_format": {"type": "json_object"}})
        assert reply["choices"][0]["message"]["content"].lstrip().startswith("{")
    assert sum(path.endswith("/stable") for path in hub.requests) == 1
    assert not any(NEXT in path for path in hub.requests)


@pytest.mark.slow
def test_a_frontend_may_bring_the_tokenizer_that_its_engine_lacks(hub):
    with (
        launch("engine", "a/model", "--revision", NEXT) as engine,
        serve("a/model", "--attach", engine.address, "--tokenizer", "a/tokenizer") as server,
    ):
        assert server.ok("/v1/chat/completions", CHAT)["usage"]["completion_tokens"] == 8
