"""A real server with few descriptors, among clients that hold connections and send nothing useful."""

import contextlib
import resource
import socket
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.processes import EKIDEN, serve, wait_until

KEY = {"authorization": "Bearer secret"}
COMPLETION = {"prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0}


@pytest.fixture(scope="module")
def cramped(tiny_chat_folder):
    command = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", *EKIDEN]
    with serve(tiny_chat_folder, "--threads", 1, "--api-key", "secret", command=command) as running:
        yield running


@pytest.fixture
def _many_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.usefixtures("_many_files")
def test_silent_connections_stop_neither_requests_nor_an_engines_replacement(cramped):
    def complete():
        return cramped.ok("/v1/completions", COMPLETION, KEY)["choices"]

    def engine():
        return cramped.ok("/admin/engines", headers=KEY)["engines"][0]

    expected, url = complete(), urlsplit(cramped.address)
    with contextlib.ExitStack() as clients:
        for index in range(1100):
            client = clients.enter_context(socket.create_connection((url.hostname, url.port)))
            client.sendall(b"GET /health HTTP/1.1\r\nhost: " if index % 2 else b"")
        assert complete() == expected
        assert cramped.metric("ekiden:http_connections_dropped_total", reason="displaced") > 1100 - 1024
        assert psutil.Process(cramped.process.pid).num_fds() < 1024 - 64

        psutil.Process(engine()["pid"]).kill()
        wait_until(lambda: (now := engine())["restarts"] == 1 and now["state"] == "ready", 120)
        assert complete() == expected
    assert 0 < cramped.log.count("gave way to a new one") < 100


def test_refusals_are_counted_with_or_without_the_key(cramped):
    assert cramped.call("/health", headers={"x-large": "x" * 70_000})[0] == 431
    assert cramped.call("/v1/models/any/name")[0] == 401
    assert cramped.call("/no/such/route")[0] == 404
    status, reply = cramped.call("/v1/completions", b'{"prompt":[' + b"[]," * 1_000_000 + b"[]]}", KEY)
    assert (status, "2,500,000 values" in reply["error"]["message"]) == (413, True)
    for route, status in (("none", 431), ("/v1/models/{name}", 401), ("none", 404), ("/v1/completions", 413)):
        assert cramped.metric("ekiden:http_refusals_total", route=route, status=str(status)) == 1
    wait_until(lambda: cramped.metric("ekiden:http_held_bytes") < 32 << 10)  # The scrape's own.
