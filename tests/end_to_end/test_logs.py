import json
import os
import signal
import subprocess

import pytest

from tests.support.processes import EKIDEN, failure_of, launch, wait_until


def test_a_config_files_log_flags_reach_an_endpoint_its_engine_and_that_ones_rank(tiny_folder, tmp_path):
    (tmp_path / "router.toml").write_text('log-level = "WARNING"\nlog-format = "json"\n')
    flags = "--config", tmp_path / "router.toml", "--router-port", 0, "--endpoint-ports", 0, "--endpoint-num-gpus", 2
    flags += "--router-mode", "round-robin", "--tokens-only", "--load-format", "dummy", "--kv-tokens", 256
    with launch("router", tiny_folder, *flags, env=os.environ | {"PYTHONFAULTHANDLER": "1"}) as router:
        assert router.address
        (rank,) = [each for each in router.children if "ekiden_engine.group.follower" in each.cmdline()]
        rank.send_signal(signal.SIGABRT)
        wait_until(lambda: "Rank 1 exited" in router.log)
        records = [json.loads(line) for line in router.log.splitlines()]
    assert "info" not in {each["level"] for each in records}
    said = [(each["process"], each["message"]) for each in records]
    assert ("endpoint 0 engine", "The weights are random, so the answers mean nothing") in said
    assert ("endpoint 0 engine rank 1", "Fatal Python error: Aborted") in said


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--log-level", "loud"], "--log-level must be"),
        (["--port", "many"], "Invalid value for '--port'"),
        (
            ["--log-level", "error", "--port", "0", "--attach", "ipc:///none", "--cluster-key", "/none"],
            "cannot read the key",
        ),
    ],
)
def test_an_error_in_the_flags_is_json_too(flags, problem):
    result = subprocess.run([*EKIDEN, "serve", *flags, "--log-format=json"], capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    assert problem in [json.loads(line) for line in result.stderr.splitlines()][-1]["message"]


def test_an_unknown_format_is_refused():
    assert "text or json" in failure_of("engine", "model", "--log-format", "xml")
