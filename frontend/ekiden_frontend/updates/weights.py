"""The shell around `Rollout`: it takes a fleet from one version of the weights to the next, in two phases.

First every engine checks the new weights, which changes nothing. Then they become the current version, and from that
moment each engine either takes them, or is replaced by one that does.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from ekiden_frontend.fleet.fleet import Fleet
from ekiden_frontend.fleet.member import Member
from ekiden_frontend.fleet.versions import Version
from ekiden_frontend.updates.every_engine import ask_at_least_one, wait_for_an_engine
from ekiden_frontend.updates.turns import Turns
from ekiden_transport.client.streams import EngineClient
from ekiden_transport.errors import EkidenError, EngineUnavailableError, InvalidRequestError
from ekiden_transport.protocol.fingerprint import describe_difference
from ekiden_transport.protocol.messages import Snapshot
from ekiden_transport.snapshots import SnapshotStore

logger = logging.getLogger(__name__)


class WeightUpdates:
    """Updates one fleet's weights, one update at a time. It keeps the snapshots of the versions that are in use."""

    def __init__(self, fleet: Fleet, store: SnapshotStore) -> None:
        self._fleet = fleet
        self._store = store
        self._turns = Turns()
        self._held: Snapshot | None = None  # That of the last update.

    @property
    def is_updating(self) -> bool:
        return self._turns.is_busy

    async def update(self, take_snapshot: Callable[[], Awaitable[Snapshot]], label: str | None) -> Version:
        """Return once every living engine has these weights, and no request has others. After an error none has."""
        return await self._turns.run(lambda: self._update(take_snapshot, label))

    async def update_from_folder(self, path: str, label: str | None) -> Version:
        return await self.update(lambda: asyncio.to_thread(self._store.take_weights, path), label)

    def is_behind(self, client: EngineClient) -> bool:
        """Whether an engine that is about to join needs other weights, and there is a snapshot of them."""
        version = self._fleet.version_for_engine()
        return client.info.weights != version.weights and version.snapshot is not None

    async def catch_up(self, client: EngineClient) -> None:
        """Give it those weights. By the time that it has them, it may be behind again."""
        version = self._fleet.version_for_engine()
        assert version.snapshot is not None
        snapshot = self._store.retain(version.snapshot)
        try:
            await _give_version(client, version)
        finally:
            await asyncio.to_thread(self._store.release, snapshot)

    def close(self) -> None:
        self._turns.close()

    async def _update(self, take_snapshot: Callable[[], Awaitable[Snapshot]], label: str | None) -> Version:
        start_s = asyncio.get_running_loop().time()
        snapshot = await take_snapshot()
        unwanted: Snapshot | None = snapshot
        try:
            fingerprint = await self._check(snapshot)
            number = self._fleet.version.number + 1
            version = Version(number, label or str(number), fingerprint, snapshot)
            unwanted, self._held = self._held, snapshot
            self._fleet.begin_version(version)
            await self._roll_out(version)
        finally:
            if unwanted is not None:
                await asyncio.to_thread(self._store.release, unwanted)
        await wait_for_an_engine(self._fleet)  # If all have died, the caller's next request would be refused.
        logger.info(
            "Updated the weights to version %r in %.2f s", version.label, asyncio.get_running_loop().time() - start_s
        )
        return version

    async def _check(self, snapshot: Snapshot) -> dict[str, str]:
        """The fingerprint that the engines would have."""
        first, *others = await ask_at_least_one(self._fleet, lambda client: client.check_weights(snapshot))
        for info in others:
            if difference := describe_difference(first.fingerprint, info.fingerprint):
                raise InvalidRequestError(f"with these weights the engines could not pair: {difference}")
        return first.fingerprint

    async def _roll_out(self, version: Version) -> None:
        fleet, rollout = self._fleet, self._fleet.rollout
        async with asyncio.TaskGroup() as refills:
            while not rollout.finish_if_done(list(fleet.members), fleet.is_previous_in_use):
                plan = rollout.plan(list(fleet.members), fleet.is_previous_in_use, fleet.pause.mode is not None)
                for member in plan.to_refill:
                    member.set_refilling(True)
                    refills.create_task(_refill(member, member.client, version))
                for member in fleet.members:
                    member.set_withdrawn(member is plan.withdrawn)
                await fleet.members.next_change()
        for member in fleet.members:
            member.set_withdrawn(False)


async def _refill(member: Member, client: EngineClient, version: Version) -> None:
    try:
        await _give_version(client, version)
    except EkidenError as error:
        logger.error("Engine %d could not take the new weights: %r", member.id, str(error))
        client.close("the engine could not take the new weights")  # Its supervisor then looks for another.
    finally:
        member.set_refilling(False)


async def _give_version(client: EngineClient, version: Version) -> None:
    assert version.snapshot is not None
    await client.update_weights(version.snapshot)
    if difference := describe_difference(version.fingerprint, client.info.fingerprint):
        raise EngineUnavailableError(f"with the new weights the engine cannot pair with the others: {difference}")
