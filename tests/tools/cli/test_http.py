"""How the terminal's commands read a server's stream, and resume it."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ekiden._cli import http
from ekiden_transport.errors import EkidenError

FIRST = 'data: {"n": 1}\nid: one\n\n'
REST = ': keep-alive\ndata: {"n": 2}\nid: two\n\ndata: [DONE]\n\n'


def error(code):
    return f'{{"error": {{"message": "no", "code": {code}}}}}'


@contextlib.contextmanager
def answering(*replies):
    """A client of a server that gives each status and text in turn, and the `Last-Event-ID` of each request."""
    ids = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            status, text = replies[len(ids)]
            ids.append(self.headers["last-event-id"])
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield http.Remote(f"127.0.0.1:{server.server_port}", None), ids
        finally:
            server.shutdown()


@pytest.mark.parametrize("prefix", ["data: ", "data:"])
def test_the_space_after_data_is_optional(prefix):
    events = f': ping\n\n{prefix}{{"n": 1}}\n\n{prefix}{{"n": 2}}\r\n\r\n{prefix}[DONE]\n\n'
    with answering((200, events)) as (remote, _):
        assert list(remote.stream("/v1/completions", {})) == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize("ending", ["", 'data: {"n"', 'data: {"n": 2}\nid: two\n', f"data: {error(503)}\nid: one\n\n"])
def test_a_stream_goes_on_after_its_last_whole_event(ending, monkeypatch):
    monkeypatch.setattr(http, "_RETRY_S", 0)
    losses = []
    with answering((200, FIRST + ending), (502, "<html>"), (200, REST)) as (remote, ids):
        assert list(remote.stream("/", {}, lambda: losses.append(1))) == [{"n": 1}, {"n": 2}]
    assert (ids, losses) == ([None, "one", "one"], [1])


@pytest.mark.parametrize(
    ("replies", "timeout_s", "reason"),
    [
        ([(200, FIRST), (409, error(409))], 120, "^no$"),
        ([(200, f"{FIRST}data: {error(500)}\n\n")], 120, "^no$"),
        ([(200, 'data: {"n": 1}\n\n')], 120, "closed the connection"),
        ([(200, FIRST)], 0, "could not be resumed within 0 s"),
    ],
)
def test_it_gives_up_at_a_refusal_without_an_id_or_in_time(replies, timeout_s, reason, monkeypatch):
    monkeypatch.setattr(http, "_RETRY_S", 0)
    monkeypatch.setattr(http, "RESUME_TIMEOUT_S", timeout_s)
    with answering(*replies) as (remote, ids), pytest.raises(EkidenError, match=reason):
        list(remote.stream("/", {}))
    assert len(ids) == len(replies)
