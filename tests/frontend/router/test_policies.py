"""The built-in routers' decisions, on engines that only record what they are sent."""

import asyncio

import pytest

from ekiden_frontend.fleet.fleet import Fleet
from ekiden_frontend.router.policies import MODES, DisaggRouter
from ekiden_transport.client.streams import EngineClient
from ekiden_transport.protocol.messages import Outputs, PrepRecv, RemoteSend, Reservation, Submit, TokenOutput
from tests.support.engines import make_info, random_tokens, request


class RecordingClient(EngineClient):
    def __init__(self):
        super().__init__()
        self.info = make_info(block_size=16, kv_tokens=100000)
        self.messages = []

    metrics = reset = reset_prefix_cache = debug = None

    def _send(self, message):
        self.messages.append(message)
        if isinstance(message, PrepRecv):
            news = Outputs(reservations=[Reservation(message.request.request_id, "ticket", 0)])
        elif isinstance(message, Submit):
            news = Outputs([TokenOutput(message.request_id, 0, [1])])
        else:
            return
        asyncio.get_running_loop().call_soon(self._deliver, news)

    def _disconnect(self, reason):
        pass


def route(mode, roles, prompts, factor=0.0):
    """For each engine: "local", ("receive", end) or "send", in order. No request ever finishes."""

    async def main():
        clients = [RecordingClient() for _ in roles]
        fleet = Fleet(clients, roles, MODES.get(mode, mode), factor)
        streams = []
        for prompt in prompts:
            streams.append(fleet.start(request("r", prompt), []))
            for _ in range(12):
                await asyncio.sleep(0)
        kinds = {Submit: lambda _: "local", PrepRecv: lambda each: ("receive", each.end), RemoteSend: lambda _: "send"}
        decisions = [[kinds[type(each)](each) for each in client.messages] for client in clients]
        for stream in streams:
            stream.close()
        await asyncio.sleep(0)
        assert [(member.num_in_flight, member.queued_tokens) for member in fleet.members] == [(0, 0)] * len(roles)
        return decisions

    return asyncio.run(main())


def test_round_robin_takes_the_fewest_in_flight_and_the_lowest_id():
    assert route("round-robin", ["both"] * 3, [[1]] * 4) == [["local"] * 2, ["local"], ["local"]]


@pytest.mark.parametrize(("factor", "decision"), [(0, ("receive", 199)), (0.25, ("receive", 150)), (1, "local")])
def test_the_balance_factor_sets_the_split(factor, decision):
    assert route("disagg", ["prefill", "decode"], [range(200)], factor)[1] == [decision]


def test_a_router_may_keep_attributes_of_any_name_on_its_handles():
    class Annotating(DisaggRouter):
        def __init__(self, engines, factor):
            super().__init__(engines, factor)
            for engine in engines:
                engine.prefixes = engine.client = engine.generating = engine.health = None

    assert route(Annotating, ["prefill", "decode"], [range(200)]) == [["send"], [("receive", 199)]]


def test_disagg_spreads_over_both_kinds_of_engine():
    prompts = [random_tokens(seed, 100) for seed in range(4)]
    assert (
        route("disagg", ["prefill"] * 2 + ["decode"] * 2, prompts) == [["send"] * 2] * 2 + [[("receive", 99)] * 2] * 2
    )


def test_cache_aware_follows_a_prefix_until_load_outweighs_it():
    assert list(map(len, route("cache-aware", ["both"] * 2, [range(1000)] * 10))) == [10, 0]
    assert min(map(len, route("cache-aware", ["both"] * 2, [range(1000)] * 40))) > 15


def test_auto_moves_the_split_forward_as_the_prefill_queue_grows():
    _, decisions = route("auto", ["prefill", "decode"], [random_tokens(seed, 1000) for seed in range(2)] + [range(100)])
    assert decisions == [("receive", 999), ("receive", 501), "local"]
