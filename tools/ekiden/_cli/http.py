"""Blocking calls to a running server, for the terminal's commands. Ctrl-C interrupts any of them."""

import contextlib
import http.client
import json
import re
from collections.abc import Generator, Iterator
from typing import Any
from urllib.parse import urlsplit

from ekiden_transport.errors import EkidenError

Json = dict[str, Any]

_TIMEOUT_S = 15
_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}
_CREDENTIALS = re.compile(r"^(\w+://)?[^/]*@")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """The text without the control characters by which a model or a server could drive the terminal."""
    return _CONTROLS.sub("", str(text))


class Remote:
    """A blocking HTTP client of one Ekiden server. Each failure becomes an `EkidenError` that says what to do."""

    def __init__(self, url: str, api_key: str | None) -> None:
        url = _CREDENTIALS.sub(r"\1", url)  # They are not used, and errors quote the address.
        # OpenAI's clients take the address with /v1, so that is what people paste.
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(self.url)
            kind = _CONNECTIONS[parts.scheme]
            self._connection = kind(parts.hostname or "127.0.0.1", parts.port or kind.default_port, timeout=_TIMEOUT_S)
        except (KeyError, ValueError, http.client.InvalidURL):
            raise EkidenError(f"--url must be like http://127.0.0.1:8000, not {url!r}") from None
        self._prefix = parts.path
        self._headers = {"content-type": "application/json"}
        if key := (api_key or "").strip():
            if not (key.isascii() and key.isprintable()):
                raise EkidenError("--api-key must be printable ASCII")
            self._headers["authorization"] = f"Bearer {key}"

    def get_list(self, path: str, field: str) -> list[Json]:
        """GET a JSON object, and return the list under `field`."""
        with self._open(path) as response:
            return list(json.load(response)[field])

    def model_name(self) -> str:
        with self._open("/v1/models") as response:
            return printable(json.load(response)["data"][0]["id"])

    def stream(self, path: str, body: Json) -> Generator[Json, None, None]:
        """POST a streamed request, and yield its chunks.

        Closing the generator closes the connection, which stops the request.
        """
        with self._open(path, body | {"stream": True}) as response:
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                data = line.removeprefix(b"data:").strip()  # The space after the colon is optional.
                if data == b"[DONE]":
                    return
                chunk = json.loads(data)
                if "error" in chunk:
                    raise EkidenError(printable(chunk["error"]["message"]))
                yield chunk
            raise ConnectionResetError

    @contextlib.contextmanager
    def _open(self, path: str, body: Json | None = None) -> Iterator[http.client.HTTPResponse]:
        connection = self._connection
        is_connected = False
        try:
            connection.connect()
            is_connected = True
            if body is not None:
                connection.sock.settimeout(None)  # A reply may wait in a queue, or for an engine's replacement.
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, self._prefix + path, data, self._headers)
            with connection.getresponse() as response:
                if response.status == http.client.UNAUTHORIZED:
                    problem = "refused that API key" if "authorization" in self._headers else "needs its API key"
                    raise EkidenError(f"{self.url} {problem}; give --api-key, or set EKIDEN_API_KEY")
                if response.status != http.client.OK:
                    raise EkidenError(printable(json.load(response)["error"]["message"]))
                yield response
        except (OSError, http.client.IncompleteRead) as error:
            if not is_connected:
                problem = f"nothing answers at {self.url} ({getattr(error, 'strerror', None) or error})"
                raise EkidenError(f"{problem}; start `ekiden serve`, or give its address as --url") from None
            if isinstance(error, TimeoutError):
                raise EkidenError(f"{self.url} is not answering; if it is still loading, try again soon") from None
            raise EkidenError(f"{self.url} closed the connection; see whether the server is still running") from None
        except (ValueError, LookupError, TypeError, http.client.HTTPException):
            raise EkidenError(f"{self.url} does not answer as Ekiden does; check --url") from None
        finally:
            connection.close()
