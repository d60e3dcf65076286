"""A small stand-in for the Hugging Face Hub, on loopback, which serves folders as repositories."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

COMMIT = "c" * 40


class MockHub(ThreadingHTTPServer):
    """The repository owner/name is the folder `root`/owner/name at `COMMIT`, and `root`/owner/name@X at commit X."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.downloaded = []  # The files that were asked for whole.
        self.lists_sizes = True
        self.takes_ranges = True
        self.is_down = False
        self.refs = {"main": COMMIT}  # Of every repository.
        self.moves_after_listing = {}  # What `refs` become once a listing has been sent.

    def handle_error(self, request, client_address):
        pass  # A client hangs up once it has the range that it wanted.


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        listing = re.fullmatch(r"/api/models/(?P<name>[^/]+/[^/]+)(/revision/(?P<revision>.+))?", path)
        file = re.fullmatch(r"/(?P<name>.+)/resolve/(?P<revision>\w+)/(?P<file>.+)", path)
        asked = listing or file
        if hub.is_down:
            self._reply(403)
            return
        if not asked or not (hub.root / asked["name"]).is_dir():
            self._reply(404, headers={"X-Error-Code": "RepoNotFound"})
            return
        commit = hub.refs.get(asked["revision"] or "main", asked["revision"])
        folder = hub.root / (asked["name"] if commit == COMMIT else f"{asked['name']}@{commit}")
        if not folder.is_dir():
            self._reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif listing:
            siblings = [
                {"rfilename": str(each.relative_to(folder)), "size": each.stat().st_size if hub.lists_sizes else None}
                for each in folder.rglob("*")
                if each.is_file()
            ]
            hub.refs |= hub.moves_after_listing
            self._reply(200, json.dumps({"id": listing["name"], "sha": commit, "siblings": siblings}).encode())
        elif (folder / file["file"]).is_file():
            self._send_file(file["file"], (folder / file["file"]).read_bytes(), commit)
        else:
            self._reply(404, headers={"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _send_file(self, name, data, commit):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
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


@contextlib.contextmanager
def use_hub(root, caches, monkeypatch):
    """Run a hub for this process and those that it starts, with empty caches of models in the folder `caches`.

    The Hub's client has read its environment already, so its settings are changed in place too.
    """
    with run_hub(root) as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(caches / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(hub.url, token=False).model_info)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(caches / "hub"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        yield hub
