import asyncio

import pytest

from ekiden_frontend.fleet.failover import RoutedStream, Routing
from ekiden_frontend.fleet.members import Members
from ekiden_transport.protocol.messages import SamplingParams, Submit, TokenOutput


@pytest.mark.parametrize(("turns_per_read", "is_paused"), [(2, False), (500, True)])
def test_only_a_reader_that_is_far_behind_pauses_its_request(turns_per_read, is_paused):
    """The quicker reader is always a few tokens behind, and never finds its inbox empty."""
    starts = []

    async def route(request):
        starts.append(len(request.output_token_ids))
        for index in range(starts[-1], 1000):
            yield TokenOutput(request.request_id, 0, [index], finish_reason="length" if index == 999 else None)
            await asyncio.sleep(0)

    async def read():
        members, token_ids = Members(1), []
        members.routable = lambda: ["an engine"]
        request = Submit("a", [1], SamplingParams(logprobs=20))
        async for output in RoutedStream(members, request, Routing(route), [], print):
            token_ids += output.token_ids
            for _ in range(turns_per_read):
                await asyncio.sleep(0)
        return token_ids

    assert asyncio.run(read()) == list(range(1000))
    assert (len(starts) > 1) == is_paused
