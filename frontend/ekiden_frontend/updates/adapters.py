"""The LoRA adapters that a fleet serves. Requests know one by its name, and engines by the digest of its files."""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from ekiden_frontend.config import MAX_ADAPTERS, LoraModule, check_adapter_name
from ekiden_frontend.fleet.fleet import Fleet
from ekiden_frontend.updates.every_engine import ask_at_least_one, ask_living
from ekiden_frontend.updates.turns import Turns
from ekiden_transport.client.streams import EngineClient
from ekiden_transport.errors import EkidenError, InvalidRequestError, NotFoundError
from ekiden_transport.protocol.messages import Snapshot
from ekiden_transport.snapshots import SnapshotStore

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Adapter:
    """What a name stands for."""

    digest: str
    path: str
    created: int  # When it was loaded, in seconds since the epoch.


class Adapters:
    """Keeps each adapter on every engine for as long as it has a name, or an open request."""

    def __init__(self, fleet: Fleet, store: SnapshotStore, model_names: list[str]) -> None:
        self.by_name: dict[str, Adapter] = {}
        self._fleet = fleet
        self._store = store
        self._model_names = model_names
        self._turns = Turns()
        self._snapshots: dict[str, Snapshot] = {}  # By digest: those that every engine must have.
        self._loaded: WeakKeyDictionary[EngineClient, set[str]] = WeakKeyDictionary()
        self._retiring: dict[str, asyncio.Task[None]] = {}  # By digest.

    async def load(self, module: LoraModule, may_replace: bool = False) -> None:
        """Return once every living engine has the adapter. After an error none has, and the name is as it was."""
        await self._turns.run(lambda: self._load(module, may_replace))

    def unload(self, name: str) -> None:
        """Take a name away. Open requests keep its adapter."""
        if name not in self.by_name:
            raise NotFoundError(f"no adapter is loaded as {name[:200]!r}", "lora_name")
        self._retire_soon(self.by_name.pop(name).digest)
        logger.info("Unloaded the adapter %r", name)

    def is_behind(self, client: EngineClient) -> bool:
        """Whether an engine that is about to join lacks an adapter, or has one too many."""
        return self._loaded_on(client) != self._snapshots.keys()

    async def catch_up(self, client: EngineClient) -> None:
        """Load or unload one adapter on it."""
        digest = min(self._loaded_on(client) ^ self._snapshots.keys())
        if digest not in self._snapshots:
            await self._take_from(client, digest)
            return
        snapshot = self._store.retain(self._snapshots[digest])
        try:
            await self._give_to(client, snapshot)
        finally:
            self._store.release(snapshot)

    def close(self) -> None:
        self._turns.close()
        for task in self._retiring.values():
            task.cancel()

    async def _load(self, module: LoraModule, may_replace: bool) -> None:
        self._check_name(module.name, may_replace)
        snapshot = await asyncio.to_thread(self._store.take_adapter, module.path)
        if snapshot.digest in self._snapshots:
            self._store.release(snapshot)
        else:
            await self._give_to_all(snapshot)
            self._snapshots[snapshot.digest] = snapshot
        replaced = self.by_name.get(module.name)
        self.by_name[module.name] = Adapter(snapshot.digest, module.path, int(time.time()))
        if replaced is not None:
            self._retire_soon(replaced.digest)
        logger.info("Loaded the adapter %r from %r", module.name, module.path)

    def _check_name(self, name: str, may_replace: bool) -> None:
        if not self._fleet.info.max_loras:
            raise InvalidRequestError("adapters need engines that were started with --enable-lora")
        check_adapter_name(name)
        if name in self._model_names:
            raise InvalidRequestError(f"{name!r} is a model's own name; give the adapter another", "lora_name")
        if name in self.by_name and not may_replace:
            raise InvalidRequestError(
                f"an adapter has already been loaded as {name!r}; load_inplace replaces it", "lora_name"
            )
        if name not in self.by_name and len(self.by_name) >= MAX_ADAPTERS:
            raise InvalidRequestError(f"{MAX_ADAPTERS} adapters are loaded, which is the limit; unload one first")

    async def _give_to_all(self, snapshot: Snapshot) -> None:
        members = self._fleet.members
        try:
            while True:  # An engine may join while the others load.
                await ask_at_least_one(self._fleet, lambda client: self._give_to(client, snapshot))
                if all(snapshot.digest in self._loaded_on(each.client) for each in members if each.client.is_reachable):
                    return
        except EkidenError:
            await self._take_from_all(snapshot)
            raise

    async def _take_from_all(self, snapshot: Snapshot) -> None:
        with contextlib.suppress(EkidenError):
            await ask_living(self._fleet, lambda client: self._take_from(client, snapshot.digest))
        self._store.release(snapshot)

    def _retire_soon(self, digest: str) -> None:
        if digest not in self._retiring:
            self._retiring[digest] = asyncio.create_task(self._retire(digest))

    async def _retire(self, digest: str) -> None:
        """Take an adapter off the engines once its last request has ended, unless it has a name by then."""

        async def remove_if_unused() -> None:
            if not (self._has_name(digest) or self._has_request(digest)):
                await self._take_from_all(self._snapshots.pop(digest))

        while digest in self._snapshots and not self._has_name(digest):
            if self._has_request(digest):
                await self._fleet.members.next_change()
            else:
                await self._turns.run(remove_if_unused)
        del self._retiring[digest]

    def _has_name(self, digest: str) -> bool:
        return any(adapter.digest == digest for adapter in self.by_name.values())

    def _has_request(self, digest: str) -> bool:
        return any(stream.request.adapter == digest for stream in self._fleet.open_streams())

    def _loaded_on(self, client: EngineClient) -> set[str]:
        return self._loaded.setdefault(client, set())

    async def _give_to(self, client: EngineClient, snapshot: Snapshot) -> None:
        await client.load_adapter(snapshot)
        self._loaded_on(client).add(snapshot.digest)

    async def _take_from(self, client: EngineClient, digest: str) -> None:
        self._loaded_on(client).discard(digest)
        await client.unload_adapter(digest)
