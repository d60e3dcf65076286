"""The secrets by which engines know each other: one for a user on a host, and optionally one for a cluster."""

import contextlib
import fcntl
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
_LOOKS_SECRET = re.compile(r"ekiden-key-\d|[0-9a-fA-F]{32}|[A-Za-z0-9+]{60}")  # A key, its digits, or it in base64.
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
    try:
        keys: Keyring = {"host": ensure_host_key(runtime_folder)}
    except OSError as error:
        raise StartupError(f"cannot write in {runtime_folder}: {error.strerror}; make room there") from None
    if cluster_key is not None:
        keys["cluster"] = read_key(cluster_key)
    return keys


def ensure_host_key(runtime_folder: Path) -> Key:
    """Read the host's key. If it is missing or damaged, write a new one, which may raise `OSError`."""
    path = runtime_folder / "host.key"
    with contextlib.suppress(StartupError):
        return read_key(path)
    lock = os.open(runtime_folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)  # Engines that start together must end up with one key.
        with contextlib.suppress(StartupError):
            return read_key(path)
        path.unlink(missing_ok=True)
        create_key(path)
        return read_key(path)
    finally:
        os.close(lock)


def create_key(path: Path) -> None:
    """Write a new key to `path`. Raise `FileExistsError` rather than replace a file.

    The file appears whole, readable by its owner alone.
    """
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(Key.generate().as_text(), file=draft, flush=True)
        os.link(draft.name, path)


def read_key(path: str | os.PathLike[str]) -> Key:
    """Read a key's file, or raise `StartupError`. A key that is given in place of the path is not repeated there."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MAX_FILE_BYTES)
    except (OSError, ValueError, RuntimeError) as error:  # The last two are for a NUL and an unknown `~user`.
        if _LOOKS_SECRET.search(str(path)):
            raise StartupError(
                "cannot read the cluster key: give the path of the file that `ekiden keygen` wrote, and not its text"
            ) from None
        reason = getattr(error, "strerror", error)
        raise StartupError(f"cannot read the key {path}: {reason}; `ekiden keygen` creates one") from None
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    match = _FORMAT.fullmatch(data.decode(encoding, "replace").strip())
    if not match:
        raise StartupError(f"{path} is not a key that `ekiden keygen` wrote; copy it again, or create a new one")
    return Key(bytes.fromhex(match[1]))
