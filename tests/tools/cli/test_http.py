"""How the terminal's commands read a server's stream."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ekiden._cli.http import Remote


@pytest.mark.parametrize("prefix", ["data: ", "data:"])
def test_the_space_after_data_is_optional(prefix):
    events = f': ping\n\n{prefix}{{"n": 1}}\n\n{prefix}{{"n": 2}}\r\n\r\n{prefix}[DONE]\n\n'

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(events.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        remote = Remote(f"127.0.0.1:{server.server_port}", None)
        assert list(remote.stream("/v1/completions", {})) == [{"n": 1}, {"n": 2}]
