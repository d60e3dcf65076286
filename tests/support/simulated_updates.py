"""The real updates over a simulated fleet. A fake model's weights decide the range of the tokens that it draws."""

import asyncio
import contextlib
from collections import Counter

from msgspec.structs import replace

from ekiden_frontend.updates.live import LiveModel
from ekiden_frontend.updates.setup import UpdateSetup
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import Snapshot, opened_request, with_request
from tests.support.simulated_fleet import STALL_TIMEOUT_S, LocalClient, Simulation

FIRST_WEIGHTS = "48"
BAD = "bad"


def with_weights(info, weights):
    """What `expected_answer` needs to answer as these weights do."""
    return replace(info, vocab_size=int(weights))


class CountingStore:
    """Stands for the disk. A folder's path is its content, and so its digest."""

    def __init__(self):
        self.counts = Counter()

    def take_weights(self, path):
        self.counts[path] += 1
        return Snapshot(path, path)

    take_adapter = take_weights

    def retain(self, snapshot):
        assert self.counts[snapshot.digest] > 0
        return self.take_weights(snapshot.digest)

    def release(self, snapshot):
        assert self.counts[snapshot.digest] > 0
        self.counts[snapshot.digest] -= 1


class UpdatableClient(LocalClient):
    """Takes time over each call, in which it may be killed or frozen. It fails a test that misuses it."""

    def __init__(self, simulation, **options):
        self.adapters = set()
        self.is_checking = self.is_refilling = False
        super().__init__(simulation, **options)

    def start_engine(self, weights=FIRST_WEIGHTS, **options):
        self._options = options
        super().start_engine(fingerprint={"weights": weights}, takes_updates=True, max_loras=2, **options)
        self.runner.info = with_weights(self.info, weights)

    async def check_weights(self, snapshot):
        self.is_checking = True
        await self._work_on(snapshot)
        self.is_checking = False
        return replace(self.info, fingerprint={"weights": snapshot.digest})

    async def update_weights(self, snapshot):
        assert not self._streams
        self.is_refilling, self.info = True, replace(self.info, fingerprint={"weights": snapshot.digest})
        self.on_change()
        await self._work_on(snapshot)
        self.is_refilling, self._inbox = False, []
        self.start_engine(snapshot.digest, **self._options)
        return self.info

    async def load_adapter(self, snapshot):
        await self._work_on(snapshot)
        self.adapters.add(snapshot.digest)

    async def unload_adapter(self, digest):
        self.adapters.discard(digest)

    def open(self, message):
        request = opened_request(message)
        assert (request.weights, self.is_refilling) == (self.info.weights, False)
        assert request.adapter in {None, *self.adapters}
        return super().open(with_request(message, replace(request, adapter=None)))  # The fake model has none.

    async def _work_on(self, snapshot):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.closed.wait(), self._simulation.rng.choice([0.01, 0.1, 0.4]))
        if self.is_frozen:
            await self.closed.wait()
        self._check_open()
        assert self._simulation.store.counts[snapshot.digest] > 0
        if snapshot.digest == BAD and self._simulation.is_fussy(self):
            raise InvalidRequestError("it does not fit")


class UpdatingSimulation(Simulation):
    """Runs `operator(simulation)` beside the requests. `streams` has each request's stream, by its id."""

    client_type = UpdatableClient

    def __init__(self, engines, operator, rng, **options):
        super().__init__(engines, **options)
        self.rng, self.store, self.streams = rng, CountingStore(), {}
        self.is_fussy = lambda client: True
        self._operator = operator

    async def operate(self):
        setup = UpdateSetup(self.store, True, self.store.take_weights(FIRST_WEIGHTS))
        self.live = LiveModel(self.fleet, setup, ["base"], STALL_TIMEOUT_S)
        start = self.fleet.start

        def start_and_note(request, names):
            adapter = self.live.adapters.by_name.get(request.cache_salt)  # The salt stands for `model` here.
            stream = start(replace(request, adapter=adapter and adapter.digest), names)
            self.streams[request.request_id] = stream
            return stream

        self.fleet.start = start_and_note
        await self._operator(self)
