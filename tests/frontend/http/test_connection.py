"""The HTTP server's bounds, over real sockets, with small routes in place of a model."""

import errno
import json
import logging
import socket
import threading

import pytest

from ekiden_frontend import budget
from ekiden_frontend.http import admission, connection, listener
from ekiden_frontend.monitoring import refusals
from tests.support.processes import wait_until
from tests.support.small_http_server import CHUNKED, HEALTH, MAX_CONNECTIONS, MIB, post, read_all, read_reply


def was_reset(client):
    return client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) in (errno.ECONNRESET, errno.EPIPE)


def head_of(num_bytes):
    return b"GET /health HTTP/1.1\r\nx: ".ljust(num_bytes - 4, b"a") + b"\r\n\r\n"


REFUSED = {
    "a head": (head_of((64 << 10) + 1), 431, "head is larger than 64 KiB"),
    "a head that is still being sent": (head_of(20 * MIB), 431, "head is larger than 64 KiB"),
    "headers": (b"GET /health HTTP/1.1\r\n" + b"a: b\r\n" * 257 + b"\r\n", 431, "more than 256 headers"),
    "a URL": (b"GET /" + b"a" * MIB, 414, "longer than 16 KiB"),
    "empty lines": (b"\r\n" * MIB, 431, "64 KiB"),
    "an extension": (CHUNKED + b"2;" + b"a" * MIB, 431, "extensions or the trailers"),
    "trailers": (CHUNKED + b"2\r\n{}\r\n0\r\n" + b"a: b\r\n" * MIB, 431, "extensions or the trailers"),
    "a bad chunk": (CHUNKED + b"zz\r\n", 400, "not valid HTTP"),
    "a URL with no host": (b"GET http:// HTTP/1.1\r\n\r\n", 400, "not valid HTTP"),
    "not HTTP": (b"\x00\x01", 400, "not valid HTTP"),
    "TLS": (b"\x16\x03\x01", 400, "use http://"),
    "HTTP/2": (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505, "speaks HTTP/1.1"),
    "HTTP/2 as text": (b"GET /health HTTP/2.0\r\n\r\n", 505, "speaks HTTP/1.1"),
    "HTTP/3 as text": (b"GET /health HTTP/3.0\r\n\r\n", 505, "speaks HTTP/1.1"),
    "a method": (b"BREW /health HTTP/1.1\r\n\r\n", 501, "method"),
    "a tunnel": (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n" + HEALTH, 501, "not a proxy"),
    "a transfer coding": (CHUNKED.replace(b"chunked", b"gzip, chunked"), 501, "must be chunked"),
    "an expectation": (b"GET /health HTTP/1.1\r\nexpect: 200-ok\r\n\r\n", 417, "100-continue"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_read_gets_one_reply_that_names_the_bound(running, case):
    data, status, words = REFUSED[case]
    client = running.send(data)
    replied, message = read_reply(client)
    assert (replied, words in message, client.recv(1)) == (status, True, b"")
    assert running.series("ekiden:http_refusals_total") == {("none", str(status)): 1}


def test_heads_up_to_the_bounds_are_served_on_one_connection(running):
    client = running.send()
    for head in (head_of(64 << 10), b"GET /health HTTP/1.1\r\n" + b"a: b\r\n" * 256 + b"\r\n") * 2:
        client.sendall(head)
        assert read_reply(client) == (200, {})


def test_a_slow_head_is_refused_and_silence_is_closed(running, monkeypatch):
    monkeypatch.setitem(connection._TIMEOUTS_S, "head", 0.01)
    assert running.call(HEALTH[:-2]) == (408, "the request's head took more than 0.01 s to arrive")
    monkeypatch.setitem(connection._TIMEOUTS_S, "idle", 0.01)
    assert running.send().recv(1) == b""


def test_a_body_of_tiny_chunks_is_read(running):
    body = json.dumps({"a": "x" * 50_000}).encode()
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body)
    assert running.call(CHUNKED + chunks + b"0\r\n\r\n") == (200, json.loads(body))


def test_pipelined_requests_are_all_answered_in_order(running):
    bodies = [b'{"n":%d,"a":"%b"}' % (index, b"x" * (100_000 if index % 50 == 7 else 0)) for index in range(300)]
    refused = post(b"x" * 100_000, b"/nowhere")
    client = running.send()
    sending = threading.Thread(target=client.sendall, args=[refused + b"".join(map(post, bodies)) + b"?"])
    sending.start()
    replies = read_all(client).split(b"HTTP/1.1 ")[1:]
    sending.join()
    assert [reply[:3] for reply in replies] == [b"404", *[b"200"] * 300, b"400"]
    assert [reply.partition(b"\r\n\r\n")[2] for reply in replies[1:-1]] == bodies


def test_an_offer_of_another_protocol_is_ignored_and_the_body_is_read(running):
    offer = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAMAAABk\r\n"
    bodies = [b'{"a":1}', b'{"a":"%b"}' % (b"x" * 100_000), b'{"a":3}']
    last = b"POST /echo HTTP/1.0\r\n%bcontent-length: 2\r\n\r\n{}" % offer
    client = running.send(b"".join(post(body, headers=offer) for body in bodies) + last + b"stray")
    replies = read_all(client).split(b"HTTP/1.1 ")[1:]
    assert [reply.partition(b"\r\n\r\n")[2] for reply in replies] == [*bodies, b"{}"]


def test_a_client_that_pipelines_without_reading_is_not_read_either(running):
    client = running.send(b"GET /stream HTTP/1.1\r\n\r\n")
    client.settimeout(0.2)
    with pytest.raises(TimeoutError):
        client.sendall(HEALTH * 2 * MIB)
    client.close()
    assert running.service.stream_closed.wait(60)


@pytest.mark.parametrize("headers", [b"", b"connection: close\r\n"])
def test_a_client_that_sends_all_before_it_reads_gets_its_refusal(running, headers):
    assert running.call(post(bytes(33 * MIB), headers=headers)) == (413, "the request body is larger than 32 MiB")


def test_a_refused_body_is_not_drained_without_bound(running, monkeypatch):
    monkeypatch.setattr(connection, "_MAX_DRAINED_BYTES", MIB)
    with pytest.raises(ConnectionError):
        running.send(post(bytes(64 * MIB)))
    monkeypatch.setitem(connection._TIMEOUTS_S, "draining", 0.01)
    assert b" 404 " in read_all(running.send(post(b"never whole", b"/nowhere")[:-1]))
    assert running.series("ekiden:http_connections_dropped_total") == {("still_sending",): 2}


def test_unfinished_bodies_are_charged_as_they_arrive_and_leave_room_for_small_requests(running, monkeypatch):
    monkeypatch.setattr(budget, "_SHARES", ((64 << 10, 5 / 1024), (budget.MAX_REQUEST_BYTES, 4 / 1024)))
    unfinished = CHUNKED + b"%x\r\n" % (9 * MIB) + bytes(3 * MIB)
    holder = running.send(unfinished)
    wait_until(lambda: running.budget.num_bytes >= 3 * MIB)
    status, message = running.call(unfinished)
    assert (status, "4 MiB" in message) == (503, True)
    assert running.call(post(b"{}")) == (200, {})
    holder.close()
    wait_until(lambda: not running.budget.num_bytes)


def test_a_whole_reply_is_charged_until_it_is_read(running, monkeypatch):
    monkeypatch.setattr(budget, "_SHARES", ((budget.MAX_REQUEST_BYTES, 40 / 1024),))
    request = b"GET /text/%d HTTP/1.1\r\n\r\n" % (30 * MIB)
    client = running.send(request)
    wait_until(lambda: running.budget.num_bytes > 30 * MIB)
    status, message = running.call(request)
    assert (status, "its reply" in message) == (503, True)
    assert len(read_reply(client)[1]) == 30 * MIB
    wait_until(lambda: not running.budget.num_bytes)
    client.sendall(HEALTH)
    assert read_reply(client) == (200, {})


@pytest.mark.parametrize(("path", "num_bytes_held"), [(b"/stream", 0), (b"/blocks", MIB)])
def test_a_stream_is_charged_while_it_waits_for_its_reader(running, path, num_bytes_held):
    running.send(b"GET %b HTTP/1.1\r\n\r\n" % path)
    wait_until(lambda: running.budget.num_bytes > num_bytes_held + (64 << 10))


@pytest.mark.parametrize("path", [b"/stream", b"/blocks", b"/text/30000000"])
@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
def test_a_reader_that_takes_nothing_loses_its_socket(running, monkeypatch, path, version):
    monkeypatch.setitem(connection._TIMEOUTS_S, "blocked", 0.02)
    client = running.send(b"GET %b HTTP/%b\r\n\r\n" % (path, version))
    wait_until(lambda: was_reset(client))
    wait_until(lambda: not running.budget.num_bytes and not running.listener.num_connections)
    assert running.series("ekiden:http_connections_dropped_total") == {("not_reading",): 1}
    assert path != b"/stream" or running.service.stream_closed.is_set()


def test_connections_without_a_request_give_way_oldest_first(running, caplog):
    busy = running.send(post(b"{}")[:-1])
    wait_until(lambda: running.listener.num_busy)
    used = running.send(HEALTH)
    assert read_reply(used) == (200, {})
    wait_until(lambda: running.listener.num_busy == 1)
    silent = [running.send() for _ in range(MAX_CONNECTIONS - 1)]
    assert used.recv(1) == b""
    assert running.call(HEALTH) == (200, {})
    assert silent[0].recv(1) == b""
    for client, rest in ((busy, b"}"), (silent[-1], HEALTH)):
        client.sendall(rest)
        assert read_reply(client) == (200, {})
    assert "gave way to a new one" in caplog.text


def test_a_request_that_is_sent_but_not_yet_read_does_not_give_way(running, monkeypatch):
    monkeypatch.setattr(listener, "_GRACE_S", 0)
    clients = [running.send() for _ in range(MAX_CONNECTIONS)]
    wait_until(lambda: running.listener.num_connections == MAX_CONNECTIONS)
    with running.paused():
        running.send()
        for client in clients[:8]:
            client.sendall(HEALTH)
    assert [read_reply(client) for client in clients[:8]] == [(200, {})] * 8


def test_unfinished_heads_have_a_bound_of_their_own(running, monkeypatch):
    monkeypatch.setattr(listener, "_MAX_UNFINISHED_HEADS", 2)
    for _ in range(5):
        running.send(HEALTH[:-2])
    wait_until(lambda: running.series("ekiden:http_connections_dropped_total") == {("displaced",): 3})


def test_requests_leave_connections_for_urgent_ones_and_those_for_refusals(running):
    for path, num_busy in ((b"/echo", 28), (b"/abort_requests", 30)):
        wait_until(lambda: running.listener.num_connections == running.listener.num_busy)
        for _ in range(num_busy - running.listener.num_busy):
            running.send(post(b"{}", path)[:-1])
        wait_until(lambda: running.listener.num_busy == num_busy)  # noqa: B023
        status, message = running.call(post(b"{}", path))
        assert (status, f"{num_busy} requests are open" in message) == (503, True)


def test_the_requests_in_progress_follow_the_fleets_queue(running, monkeypatch):
    monkeypatch.setattr(admission, "_SPARE_REQUESTS", 1)
    info = running.service.fleets[0].info
    info.max_num_queued_reqs = 1
    for _ in range(2):
        running.send(post(b"{}")[:-1])
    wait_until(lambda: running.budget.num_bytes > 32 << 10)
    assert [running.call(post(b"{}", path))[0] for path in (b"/echo", b"/abort_requests")] == [503, 200]
    info.max_num_queued_reqs = 2
    assert running.call(post(b"{}"))[0] == 200


def test_refusals_are_counted_by_template_and_their_lines_neither_flood_nor_forge(running, caplog):
    caplog.set_level(logging.INFO, refusals.__name__)
    for index in range(50):
        running.call(post(b"", b"/%d%%0Aforged" % index))
    for path in (b"/text/1", b"/text/2"):
        running.call(post(b"", path))
    running.call(post(b'{"a\nforged":' + b"[" * 200))
    assert running.series("ekiden:http_refusals_total") == {
        ("none", "404"): 50,
        ("/text/{length}", "405"): 2,
        ("/echo", "400"): 1,
    }
    assert all(line.isprintable() for line in caplog.messages)
    assert [sum(f"refused with {status}" in line for line in caplog.messages) for status in (405, 400)] == [2, 1]
    assert 20 <= caplog.text.count("refused with 404") < 50
