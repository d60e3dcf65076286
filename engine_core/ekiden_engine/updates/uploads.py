"""The snapshots that clients send to an engine which cannot see their folders, as on another host."""

import os
import re
import shutil
from pathlib import Path

from ekiden_transport.errors import EngineUnavailableError, InvalidRequestError, NotFoundError
from ekiden_transport.protocol.messages import Snapshot, UploadSnapshot
from ekiden_transport.protocol.validation import check_digest, check_size
from ekiden_transport.snapshots import MAX_PATH_CHARS, SnapshotStore

_FILE_NAME = re.compile(r"[^/\0]{1,200}\.(json|safetensors)")


class Uploads:
    """Each client's latest upload, whole or in part. Only the thread of the engine's updates may use it."""

    def __init__(self) -> None:
        self._store: SnapshotStore | None = None
        self._partial: dict[str, Path] = {}
        self._whole: dict[str, Snapshot] = {}

    def add(self, part: UploadSnapshot, client: str) -> None:
        if not _FILE_NAME.fullmatch(part.name):
            raise InvalidRequestError("a snapshot has only JSON and safetensors files, and no folders")
        try:
            self._store = self._store or SnapshotStore()
            if part.is_first:
                self.drop(client)
                self._partial[client] = self._store.new_folder()
            if client not in self._partial:
                raise InvalidRequestError("no upload is under way")
            with (self._partial[client] / part.name).open("ab") as file:
                file.write(part.data)
            if part.is_last:
                self._whole[client] = self._store.adopt(self._partial[client])
                del self._partial[client]
        except OSError as error:
            self.drop(client)
            raise EngineUnavailableError(
                f"the engine cannot store the snapshot in its $TMPDIR: {error.strerror}"
            ) from None

    def find(self, snapshot: Snapshot, client: str) -> Path:
        """The snapshot's own folder, or else the client's upload of it. `NotFoundError` asks for one."""
        check_digest("a snapshot's digest", snapshot.digest)
        check_size("a snapshot's folder", snapshot.folder, MAX_PATH_CHARS)
        uploaded = self._whole.get(client)
        if uploaded is not None and uploaded.digest == snapshot.digest:
            return Path(uploaded.folder)
        if not os.path.isdir(snapshot.folder):  # noqa: PTH112 (never raises)
            raise NotFoundError(f"the engine cannot see {snapshot.folder!r}, and has no copy of it", "snapshot")
        return Path(snapshot.folder)

    def drop(self, client: str, digest: str | None = None) -> None:
        """Remove the client's upload. With a digest, only if it is that snapshot."""
        if digest is None and client in self._partial:
            shutil.rmtree(self._partial.pop(client), ignore_errors=True)
        if self._store is not None and client in self._whole and digest in (None, self._whole[client].digest):
            self._store.release(self._whole.pop(client))
