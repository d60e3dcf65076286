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


@pytest.mark.parametrize("is_reader_slow", [False, True])
def test_keep_alives_fill_a_silence_but_do_not_pile_up_behind_a_slow_reader(is_reader_slow):
    bodies, has_had_two = [], asyncio.Event()

    async def chunks():
        yield 1
        if not is_reader_slow:
            await has_had_two.wait()

    async def send(message):
        if body := message.get("body"):
            bodies.append(body)
            if len(bodies) == 3:
                has_had_two.set()
            if is_reader_slow:
                await asyncio.sleep(0.01)

    stream = replies.EventStream(chunks(), replies.DATA_EVENTS, {}, lambda: None, keep_alive_s=0.002)
    asyncio.run(stream({"type": "http", "method": "POST"}, asyncio.Event().wait, send))
    assert (bodies[0], bodies[-1]) == (b"data: 1\n\n", b"data: [DONE]\n\n")
    assert set(bodies[1:-1]) == (set() if is_reader_slow else {b"\n"})
