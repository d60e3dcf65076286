"""The secrets by which engines know each other: one for a user on a host, and optionally one for a cluster."""

import contextlib
import hmac
import os
import re
import secrets
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

import zmq
from zmq.utils import z85

from ekiden_transport.errors import StartupError

Scope = Literal["host", "cluster"]

_FORMAT = re.compile(r"ekiden-key-1:([0-9a-f]{64})")
_MAX_FILE_BYTES = 4096


@dataclass(frozen=True)
class Key:
    """A shared secret, which signs tickets and authenticates connections."""

    secret: bytes = field(repr=False)

    @classmethod
    def generate(cls) -> Self:
        return cls(secrets.token_bytes(32))

    def as_text(self) -> str:
        """The key as it is written in its file."""
        return f"ekiden-key-1:{self.secret.hex()}"

    def sign(self, data: bytes) -> bytes:
        return hmac.digest(self.secret, b"ticket:" + data, "sha256")

    def curve_pair(self) -> tuple[bytes, bytes]:
        """The public and secret key, which every member shares, for ZeroMQ's CURVE."""
        secret: bytes = z85.encode(hmac.digest(self.secret, b"curve", "sha256"))
        return zmq.curve_public(secret), secret


Keyring = dict[Scope, Key]


def load_keyring(runtime_folder: Path, cluster_key: str | None) -> Keyring:
    """Read the host's key, creating it if need be, and the cluster's if its file is named.

    The host's comes first, so that engines on one host prefer its faster links.
    """
    host_key = runtime_folder / "host.key"
    if not host_key.exists():
        with contextlib.suppress(FileExistsError):
            create_key(host_key)
    keys: Keyring = {"host": read_key(host_key)}
    if cluster_key is not None:
        keys["cluster"] = read_key(cluster_key)
    return keys


def create_key(path: Path) -> None:
    """Write a new key to `path`. Raise `FileExistsError` rather than replace a file.

    The file appears whole, readable by its owner alone.
    """
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(Key.generate().as_text(), file=draft, flush=True)
        os.link(draft.name, path)


def read_key(path: str | os.PathLike[str]) -> Key:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise StartupError(f"cannot read the key {path}: {error.strerror}; `ekiden keygen` creates one") from None
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    match = _FORMAT.fullmatch(data.decode(encoding, "replace").strip())
    if not match:
        raise StartupError(f"{path} is not a key that `ekiden keygen` wrote; copy it again, or create a new one")
    return Key(bytes.fromhex(match[1]))
