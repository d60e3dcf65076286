import asyncio

import pytest

from ekiden_frontend.http import replies


@pytest.mark.parametrize("reads", [True, False])
def test_only_a_wait_for_the_reader_times_out(monkeypatch, reads):
    monkeypatch.setattr(replies, "_SEND_TIMEOUT_S", 0.02)
    bodies, closings = [], []

    async def slow_chunks():
        await asyncio.sleep(0.06)
        yield {"a": 1}

    async def forever():
        await asyncio.Event().wait()

    async def send(message):
        if body := message.get("body"):
            bodies.append(body)
            if not reads:
                await forever()

    stream = replies.EventStream(slow_chunks(), replies.DATA_EVENTS, {}, lambda: closings.append(1))
    asyncio.run(stream({"type": "http", "method": "POST"}, forever, send))
    assert (bodies, closings) == ([b'data: {"a":1}\n\n', *[b"data: [DONE]\n\n"] * reads], [1])


def test_a_failed_write_is_not_answered_with_an_error_event(caplog):
    bodies = []

    async def chunks():
        yield {"a": 1}

    async def send(message):
        if body := message.get("body"):
            bodies.append(body)
            raise ConnectionResetError

    stream = replies.EventStream(chunks(), replies.DATA_EVENTS, {}, lambda: None)
    with pytest.raises(ConnectionResetError):
        asyncio.run(stream({"type": "http", "method": "POST"}, asyncio.Event().wait, send))
    assert (len(bodies), caplog.records) == (1, [])
