"""A reader that falls behind pauses its own request, and no other."""

import asyncio

import pytest

from ekiden_frontend.budget import Account, Budget
from ekiden_frontend.fleet.fleet import Fleet
from ekiden_frontend.router.base import Router
from ekiden_transport.client.streams import EngineClient
from ekiden_transport.protocol.messages import Abort, Outputs, SamplingParams, Submit, TokenOutput
from tests.support.engines import make_info


class CountingClient(EngineClient):
    """Each choice counts up to 999, one token for each turn of the event loop."""

    metrics = reset = reset_prefix_cache = debug = None

    def __init__(self):
        super().__init__()
        self.info = make_info(max_model_len=2000, kv_tokens=2000, max_num_queued_reqs=4)
        self.starts = []
        self.counting = {}

    def _send(self, message):
        if isinstance(message, Submit):
            self.starts.append(len(message.output_token_ids))
            self.counting[message.request_id] = asyncio.create_task(self._count(message))
        elif isinstance(message, Abort):
            self.counting.pop(message.request_id).cancel()

    async def _count(self, request):
        for index in range(len(request.output_token_ids), 1000):
            reason = "length" if index == 999 else None
            choices = range(request.sampling.n)
            self._deliver(Outputs([TokenOutput(request.request_id, each, [index], None, reason) for each in choices]))
            await asyncio.sleep(0)

    def _disconnect(self, reason):
        pass


@pytest.mark.parametrize(("turns_per_read", "is_paused"), [(2, False), (500, True)])
def test_only_a_reader_that_is_far_behind_pauses_its_request(turns_per_read, is_paused):
    """The quicker reader is always a few tokens behind, and never finds its inbox empty."""

    async def read():
        client, token_ids = CountingClient(), []
        async for output in Fleet([client], ["both"], Router, 0).start(
            Submit("a", [1], SamplingParams(logprobs=20)), []
        ):
            token_ids += output.token_ids
            for _ in range(turns_per_read):
                await asyncio.sleep(0)
        return token_ids, len(client.starts) > 1

    assert asyncio.run(read()) == (list(range(1000)), is_paused)


def test_a_paused_request_takes_one_place_in_the_queue_however_many_choices_it_has():
    async def main():
        client = CountingClient()
        fleet = Fleet([client], ["both"], Router, 0)
        paused = fleet.start(Submit("a", [1], SamplingParams(n=8, logprobs=20)), [])
        while client.counting or not client.starts:  # noqa: ASYNC110
            await asyncio.sleep(0)
        fleet.check_available(3)
        choices = [[] for _ in range(8)]
        async for output in paused:
            choices[output.choice] += output.token_ids
        return choices

    assert asyncio.run(main()) == [list(range(1000))] * 8


@pytest.mark.parametrize(("others_bytes", "num_steps"), [(0, 390), (1 << 30, 8)])
def test_unread_outputs_are_charged_and_pause_sooner_when_memory_is_short(others_bytes, num_steps):
    async def main():
        client, shared = CountingClient(), Budget()
        Account(shared).overdraw(others_bytes)
        with (account := Account(shared)).as_current():
            stream = Fleet([client], ["both"], Router, 0).start(Submit("a", [1], SamplingParams(logprobs=20)), [])
        while client.counting or not client.starts:  # noqa: ASYNC110
            await asyncio.sleep(0)
        assert 2000 * num_steps < account.num_bytes < 4000 * num_steps
        assert [token_id async for output in stream for token_id in output.token_ids] == list(range(1000))
        stream.close()
        assert (client.starts[1], account.num_bytes) == (num_steps + 1, 0)

    asyncio.run(main())
