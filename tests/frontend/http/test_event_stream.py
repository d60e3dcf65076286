import asyncio

import pytest

from ekiden_frontend.http import replies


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
