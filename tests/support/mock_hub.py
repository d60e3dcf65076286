"""A small stand-in for the Hugging Face Hub, on loopback, which serves folders as repositories."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class MockHub(ThreadingHTTPServer):
    """The repository owner/name is the folder `root`/owner/name."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.downloaded = []  # The files that were asked for whole.
        self.lists_sizes = True
        self.takes_ranges = True
        self.is_down = False

    def handle_error(self, request, client_address):
        pass  # A client hangs up once it has the range that it wanted.


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        listing, file = re.fullmatch(r"/api/models/(.+)", path), re.fullmatch(r"/(.+)/resolve/\w+/(.+)", path)
        if hub.is_down:
            self._reply(403)
        elif listing and (folder := hub.root / listing[1]).is_dir():
            siblings = [
                {"rfilename": str(each.relative_to(folder)), "size": each.stat().st_size if hub.lists_sizes else None}
                for each in folder.rglob("*")
                if each.is_file()
            ]
            self._reply(200, json.dumps({"id": listing[1], "sha": COMMIT, "siblings": siblings}).encode())
        elif file and (hub.root / file[1] / file[2]).is_file():
            self._send_file(file[2], (hub.root / file[1] / file[2]).read_bytes())
        else:
            self._reply(404, headers={"X-Error-Code": "EntryNotFound" if file else "RepoNotFound"})

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _send_file(self, name, data):
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and self.server.takes_ranges:
            headers["Content-Range"] = f"bytes {wanted[1]}-{wanted[2]}/{len(data)}"
            self._reply(206, data[int(wanted[1]) : int(wanted[2]) + 1], headers)
            return
        if self.command == "GET" and not wanted:
            self.server.downloaded.append(name)
        self._reply(200, data, headers)

    def _reply(self, status, data=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)


@contextlib.contextmanager
def run_hub(root):
    with MockHub(root) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
