import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.models import SMOLLM
from tests.support.processes import failure_of, frozen, is_gone, serve, wait_until

ENDLESS = {"prompt": "a", "n": 8, "max_tokens": 30000, "ignore_eos": True, "stream": True}


@pytest.fixture
def runtime():
    """A runtime folder of the test's own, with the environment that selects it."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder), os.environ | {"XDG_RUNTIME_DIR": folder}


def last_events(response):
    *_, error, done = filter(None, response.read().decode().split("\n"))
    return json.loads(error.removeprefix("data: "))["error"]["code"], done


def test_a_taken_port_is_one_line(tiny_chat_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is already in use" in failure_of("serve", tiny_chat_folder, "--port", port)


@pytest.mark.parametrize("model", ["./no/such/folder", "not a name"])
def test_a_wrong_model_is_one_line(model):
    assert model in failure_of("serve", model, "--port", 0)


def test_a_model_that_cannot_be_downloaded_is_one_line(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "nobody/nothing is not a folder and cannot be downloaded" in failure_of(
        "serve", "nobody/nothing", "--port", 0
    )


def test_an_error_inside_the_engine_process_is_one_line(tiny_chat_folder):
    assert "above the model's 32768" in failure_of("serve", tiny_chat_folder, "--port", 0, "--max-model-len", 10**6)


def test_ctrl_c_ends_streams_with_an_error_and_leaves_nothing(tiny_chat_folder, runtime):
    folder, env = runtime
    with (
        serve(tiny_chat_folder, "--served-model-name", "tiny", env=env) as server,
        contextlib.closing(server.send("/v1/completions", ENDLESS | {"model": "tiny"})) as connection,
    ):
        response, children = connection.getresponse(), server.children
        assert all(phase in server.log for phase in ("Imported", "Loaded the weights in", "kernels in"))
        server.process.send_signal(signal.SIGINT)
        assert last_events(response) == (503, "data: [DONE]")
        assert server.process.wait() == 0
        assert "Traceback" not in server.log
    assert children
    assert all(map(is_gone, children))
    assert [path.name for path in folder.glob("*/*")] == ["host.key"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("is_ready", [False, True])
def test_no_engine_outlives_its_launcher(tiny_chat_folder, runtime, number, is_ready):
    folder, env = runtime
    with serve(tiny_chat_folder, env=env) as server:
        wait_until(lambda: server.address if is_ready else len(list(folder.glob("*/engine-*"))) == 2)
        children = server.children
        if is_ready and number == signal.SIGKILL:
            children[0].suspend()
        server.process.send_signal(number)
        wait_until(lambda: all(map(is_gone, children)), timeout_s=20)
        assert "Traceback" not in server.log
    assert [path.name for path in folder.glob("*/*")] == ["host.key"]


def test_an_engine_that_cannot_be_replaced_fails_its_streams_and_the_server(tiny_chat_folder, tmp_path, runtime):
    folder, env = runtime
    model = shutil.copytree(tiny_chat_folder, tmp_path / "model")
    with serve(model, env=env) as server, contextlib.closing(server.send("/v1/completions", ENDLESS)) as connection:
        response = connection.getresponse()
        (model / "config.json").unlink()
        server.children[0].kill()
        wait_until(lambda: server.call("/health")[0] == 503)
        assert last_events(response) == (503, "data: [DONE]")
        assert server.process.wait() == 1
        assert re.search(
            "the engine was ended by SIGKILL.*error: no engine is left.*config.json", server.log, re.DOTALL
        )
    assert [path.name for path in folder.glob("*/*")] == ["host.key"]


def test_sigterm_stops_admission_and_lets_streams_finish_until_the_deadline(tiny_chat_folder):
    with serve(tiny_chat_folder, "--shutdown-timeout", 4) as server, contextlib.ExitStack() as stack:
        with frozen(server.engines("pid")[0]):
            short, endless = (
                stack.enter_context(contextlib.closing(server.send("/v1/completions", ENDLESS | each))).getresponse()
                for each in ({"max_tokens": 3}, {})
            )
            server.process.terminate()
            wait_until(lambda: server.call("/health")[0] == 503)
            assert server.call("/v1/completions", {"prompt": "a"})[0] == 503
        assert short.read().count(b'"finish_reason":"length"') == 8
        assert last_events(endless) == (503, "data: [DONE]")
        assert server.process.wait() == 0


def test_a_hub_cache_that_another_tool_half_filled_is_completed(smollm_folder, tmp_path):
    repository = shutil.copytree(smollm_folder.parents[1], tmp_path / smollm_folder.parents[1].name, symlinks=True)
    missing = repository / "snapshots" / smollm_folder.name / "generation_config.json"
    missing.unlink()
    program = f"from ekiden_engine.checkpoint.files import locate_model; locate_model({SMOLLM!r})"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"HF_HUB_CACHE": str(tmp_path)}, check=True)
    assert missing.is_file()
