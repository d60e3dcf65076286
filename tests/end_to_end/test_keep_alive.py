"""Streams that wait: each dialect keeps them alive, directly, through `ekiden router` and behind nginx."""

import contextlib
import json
import re

import pytest

from tests.support.nginx import LOCATION, needs_nginx, nginx_before
from tests.support.processes import frozen, launch, serve

MESSAGES = [{"role": "user", "content": "Hi"}]
GREEDY = {"stream": True, "temperature": 0}
# For each route: a body, and the line that marks a keep-alive.
STREAMS = {
    "/v1/chat/completions": (GREEDY | {"messages": MESSAGES, "max_tokens": 4}, b"\n"),
    "/v1/completions": (GREEDY | {"prompt": "Hi", "max_tokens": 4}, b"\n"),
    "/v1/responses": (GREEDY | {"input": "Hi", "max_output_tokens": 4}, b"event: response.in_progress\n"),
    "/v1/messages": (GREEDY | {"messages": MESSAGES, "max_tokens": 4}, b"event: ping\n"),
}
OFTEN = "--sse-keep-alive-interval", 0.02


@pytest.fixture(scope="module")
def backend(tiny_chat_folder):
    with serve(tiny_chat_folder, "--threads", 1, *OFTEN) as running:
        yield running


def send_all(server, stack):
    return {path: stack.enter_context(contextlib.closing(server.send(path, STREAMS[path][0]))) for path in STREAMS}


def text_of(stream):
    """The generated text in a stream of any dialect, which must have ended properly."""
    assert re.search(rb"(data: \[DONE]|event: (response.completed|message_stop)\n.*)\n\n$", stream), stream
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: {")]
    serials = [event["sequence_number"] for event in events if "sequence_number" in event]
    assert serials == list(range(len(serials)))
    pieces = []
    for event in events:
        match event:
            case {"choices": [{"text": text} | {"delta": {"content": text}}]}:
                pieces.append(text or "")
            case {"delta": str(text) | {"text": text}}:
                pieces.append(text)
    assert any(pieces)
    return "".join(pieces)


def assert_same_text_as_unhindered(backend, streams):
    for path, stream in streams.items():
        assert text_of(stream) == text_of(backend.ok(path, STREAMS[path][0]).encode())


@pytest.mark.parametrize("is_routed", [False, True])
def test_each_dialect_sends_keep_alives_while_it_waits(backend, tiny_chat_folder, is_routed):
    with contextlib.ExitStack() as stack:
        front = backend
        if is_routed:
            flags = "--router-mode", "round-robin", "--endpoint-ports", backend.address.rpartition(":")[2]
            front = stack.enter_context(launch("router", tiny_chat_folder, "--router-port", 0, *flags, *OFTEN))
        assert front.call("/v1/messages", GREEDY | {"messages": MESSAGES, "max_tokens": -5})[0] == 400
        with frozen(backend.engines("pid")[0]):
            replies = {path: connection.getresponse() for path, connection in send_all(front, stack).items()}
            streams = dict.fromkeys(STREAMS, b"")
            for path, (_, mark) in STREAMS.items():
                while streams[path].count(mark) < 4:
                    streams[path] += replies[path].readline() or pytest.fail("the stream has ended")
        assert streams["/v1/messages"].startswith(b"event: message_start")
        assert streams["/v1/chat/completions"].isspace()
        assert_same_text_as_unhindered(backend, {path: streams[path] + replies[path].read() for path in STREAMS})


@needs_nginx
def test_a_stream_outlasts_the_read_timeout_of_nginx(backend, tmp_path):
    location = LOCATION.replace("http://127.0.0.1:8000", backend.address).replace("600s", "2s")
    with nginx_before(backend, tmp_path, location) as proxy, contextlib.ExitStack() as stack:
        with frozen(backend.engines("pid")[0]):
            replies = {path: connection.getresponse() for path, connection in send_all(proxy, stack).items()}
            # This starts later and stays silent, so the streams have waited longer than the timeout once it fails.
            assert proxy.call("/v1/completions", {"prompt": "Hi"})[0] == 504
        assert_same_text_as_unhindered(backend, {path: reply.read() for path, reply in replies.items()})
