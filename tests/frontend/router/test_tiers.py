"""What the routers make of KV tiers, on engines that only record what they are sent."""

import asyncio
import contextlib

import pytest
from msgspec.structs import replace

from ekiden_frontend.fleet.fleet import Fleet
from ekiden_frontend.router.policies import MODES
from ekiden_transport.protocol.messages import Abort, KvTier, Outputs, RemoteSend, TokenOutput
from tests.frontend.router.test_policies import RecordingClient
from tests.support.engines import random_tokens, request

LONG = random_tokens(0, 1000)


class TieredClient(RecordingClient):
    """It has the tier of this id, if there is one. While it `is_prefilling`, it gives no first token."""

    is_prefilling = False

    def __init__(self, tier_id):
        super().__init__()
        tiers = (KvTier("memory", tier_id, 4000),) if tier_id else ()
        self.info = replace(self.info, kv_tiers=tiers, fingerprint={"weights": "old"})

    async def reset_prefix_cache(self, force):
        return True

    def _send(self, message):
        if self.is_prefilling:
            self.messages.append(message)
            return
        super()._send(message)
        if isinstance(message, RemoteSend):
            done = TokenOutput(message.request.request_id, 0, [], finish_reason="length")
            asyncio.get_running_loop().call_soon(self._deliver, Outputs([done]))


class Scene:
    def __init__(self, mode, roles, tier_ids):
        self.clients = list(map(TieredClient, tier_ids))
        self.fleet = Fleet(self.clients, roles, MODES[mode], 0)
        self.streams = []

    async def send(self, prompt, routing=None, **fields):
        """Open a request, and return the kind of message that opened it on each engine."""
        self.streams.append(self.fleet.start(request("r", prompt, **fields), [], routing))
        return await self.settle()

    async def settle(self):
        for _ in range(30):
            await asyncio.sleep(0)
        opened = [
            next((type(m).__name__ for m in each.messages if not isinstance(m, Abort)), None) for each in self.clients
        ]
        for client in self.clients:
            client.messages.clear()
        return opened

    def end_all(self):
        for stream in self.streams:
            stream.close()

    def estimates(self, prompt=LONG, **fields):
        return [handle.tier_tokens(request("r", prompt, **fields)) for handle in self.fleet.members.handles]


def play(story, mode, roles, tier_ids):
    async def main():
        scene = Scene(mode, roles, tier_ids)
        with contextlib.closing(scene.fleet):
            return await story(scene)

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("tier_ids", "chosen"), [("aaa", 1), ("aba", 2), ("abc", 0), ([None] * 3, 0)], ids=["all", "some", "own", "none"]
)
def test_a_prefix_leaves_a_busy_engine_only_for_one_that_shares_a_tier(tier_ids, chosen):
    async def story(scene):
        await scene.send(LONG)
        return await scene.send(LONG)

    assert play(story, "cache-aware", ["both"] * 3, tier_ids).index("Submit") == chosen


def test_a_prefix_stays_with_an_engine_that_is_computing_it_or_is_idle_and_has_it_in_its_pool():
    async def story(scene):
        scene.clients[0].is_prefilling = True
        await scene.send(LONG)
        assert scene.estimates() == [0, 0]
        scene.end_all()
        scene.clients[0].is_prefilling = False
        for _ in range(3):
            assert await scene.send(LONG) == ["Submit", None]
            scene.end_all()
        assert await scene.send(LONG[:16] + random_tokens(1, 500)) == [None, "Submit"]

    play(story, "cache-aware", ["both"] * 2, "aa")


@pytest.mark.parametrize(
    ("tier_ids", "opened"), [("aaa", [None, None, "Submit"]), ("aab", ["RemoteSend", None, "PrepRecv"])]
)
def test_auto_hands_off_nothing_that_the_decode_engine_can_read(tier_ids, opened):
    async def story(scene):
        assert await scene.send(LONG) == ["RemoteSend", "PrepRecv", None]
        scene.fleet.members[1].start_draining()
        return await scene.send(LONG)

    assert play(story, "auto", ["prefill", "decode", "decode"], tier_ids) == opened


@pytest.mark.parametrize("mode", ["disagg", "auto"])
@pytest.mark.parametrize(
    ("tier_ids", "opened"), [("baa", [None, None, "Submit"]), ("aab", ["RemoteSend", None, "PrepRecv"])]
)
def test_a_failover_needs_no_handoff_where_the_lost_engine_shared_a_tier(mode, tier_ids, opened):
    async def story(scene):
        await scene.send(LONG, scene.fleet.routing_to(1))
        scene.clients[1].close()
        return await scene.settle()

    assert play(story, mode, ["prefill", "decode", "decode"], tier_ids) == opened


def test_a_failover_goes_to_an_engine_that_shares_a_tier_with_the_lost_one():
    async def story(scene):
        await scene.send(LONG)
        await scene.send([1], scene.fleet.routing_to(2))
        scene.clients[0].close()
        return await scene.settle()

    assert play(story, "cache-aware", ["both"] * 3, "aba") == [None, None, "Submit"]


def test_the_estimate_outlives_an_engine_but_not_its_room_a_reset_or_the_weights():
    async def story(scene):
        fleet = scene.fleet
        await scene.send(LONG)
        scene.end_all()
        scene.clients[0].close()
        scene.clients[0] = TieredClient("a")
        fleet.replace_engine(fleet.members[0], scene.clients[0])
        assert (scene.estimates(), scene.estimates(cache_salt="other")) == ([992], [0])
        for seed in range(1, 6):
            await scene.send(random_tokens(seed, 1000))
        assert scene.estimates() == [0]
        await scene.send(LONG)
        await fleet.reset_prefix_caches(force=True)
        assert scene.estimates() == [0]
        await scene.send(LONG)
        scene.clients[0]._deliver(Outputs(info=replace(fleet.info, fingerprint={"weights": "new"})))
        assert scene.estimates() == [0]

    play(story, "cache-aware", ["both"], "a")
